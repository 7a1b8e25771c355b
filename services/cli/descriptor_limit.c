/* Detects a service that has run out of file descriptors. ZeroMQ retries a failed accept() or
 * socket() without reporting it, so to the job the condition looks like a network partition. */
#include <dirent.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/resource.h>

#include "services/cli/supervision.h"

enum {
    POLL_INTERVAL_MS = 500,
    /* A connection attempt needs this many descriptors, and releases them all if it fails. */
    CONNECTION_DESCRIPTOR_COUNT = 5,
};

static uint64_t count_descriptors(pid_t pid) {
    char path[NAME_BYTES];
    snprintf(path, sizeof path, "/proc/%d/fd", pid);
    DIR *listing = opendir(path);
    if (!listing)
        return 0;
    uint64_t count = 0;
    for (const struct dirent *entry; (entry = readdir(listing));)
        count += entry->d_name[0] != '.';
    closedir(listing);
    return count;
}

static bool find_exhausted_service(const struct supervisor *s, struct error *cause) {
    for (size_t i = 0; i < s->child_count; i++) {
        const struct child *child = s->children[i];
        struct rlimit limit;
        if (!is_service(child) || child->state != CHILD_RUNNING ||
            prlimit(child->life.process.pid, RLIMIT_NOFILE, NULL, &limit) != 0)
            continue;
        uint64_t count = count_descriptors(child->life.process.pid);
        if (count + CONNECTION_DESCRIPTOR_COUNT <= limit.rlim_cur)
            continue;
        error_set(cause,
                  "%s has too many open files to make a connection (%" PRIu64
                  " open, limit %" PRIu64 "): raise the hard limit, `ulimit -Hn`",
                  child->name, count, (uint64_t)limit.rlim_cur);
        return true;
    }
    return false;
}

void descriptor_limit_poll(struct supervisor *s) {
    struct descriptor_monitor *monitor = &s->descriptor_monitor;
    if (!deadline_passed(s, monitor->next_poll_ms))
        return;
    monitor->next_poll_ms = s->now_ms + POLL_INTERVAL_MS;
    struct error cause;
    if (!find_exhausted_service(s, &cause)) {
        monitor->exhausted_since_ms = 0;
        return;
    }
    if (!monitor->exhausted_since_ms) {
        monitor->exhausted_since_ms = s->now_ms;
        display_line(&s->display, "%s", cause.text);
    }
    /* A job that has committed steps may only be in a long one, and has state to lose. */
    uint64_t timeout_ms =
        s->headway.commits ? s->settings.membership.stall_ms : s->settings.membership.lease_ms;
    if (s->now_ms >= MAX(monitor->exhausted_since_ms, s->headway_ms) + timeout_ms)
        ending_give_up(s, EXIT_JOB_FAILED, &cause);
}
