/* Measures a restart or a replacement of ranks, and prints one line for it. */
#include <inttypes.h>

#include "common/base/text.h"
#include "common/io/clock.h"
#include "common/io/history_tail.h"
#include "services/cli/supervision.h"

enum {
    /* Progress messages are too far apart to time a recovery, so the history is polled. */
    POLL_INTERVAL_MS = 10,
    POLL_DURATION_SECONDS = 10,
};

/* Steps may be numbered from 1 again in each attempt, so the generation identifies a commit too. */
static struct stamp get_last_commit(const struct supervisor *s) {
    struct stamp last = {.step = s->step};
    uint64_t generation_number;
    if (s->membership)
        history_tail_position(s->directory.path, &last, &generation_number);
    return last;
}

uint64_t recovery_get_new_step(const struct supervisor *s) {
    struct stamp last = get_last_commit(s);
    return stamp_equal(last, s->ranks.start_position) ? 0 : last.step;
}

void recovery_mark_start(struct supervisor *s) {
    s->ranks.start_position = get_last_commit(s);
}

static double get_seconds_since_failure(const struct rank_recovery *recovery, uint64_t time_ns) {
    return (double)(time_ns - recovery->failed_ns) / 1e9;
}

static void print_recovery(struct supervisor *s, bool has_committed) {
    struct rank_recovery *recovery = &s->ranks.recovery;
    const struct launch_options *options = s->launch->options;
    char line[ERROR_TEXT_BYTES];
    if (recovery->replaced_worker)
        snprintf(line, sizeof line, "Replaced %s", recovery->replaced_worker->name);
    else
        SET_TEXT(line, "Restarted all ranks");
    if (recovery->is_failure)
        text_append(line, sizeof line, " (restart %" PRIu64, s->ranks.restart_count);
    if (recovery->is_failure && options)
        text_append(line, sizeof line, " of %" PRIu64, options->max_restarts);
    if (recovery->is_failure)
        text_append(line, sizeof line, ")");
    if (recovery->step)
        text_append(line, sizeof line, " after step %" PRIu64, recovery->step);
    text_append(
        line, sizeof line, ", %.2f s to %s",
        get_seconds_since_failure(recovery, has_committed ? clock_ns() : recovery->restarted_ns),
        has_committed ? "the next step" : "start");
    display_line(&s->display, "%s: %s", line, recovery->cause.text);
    recovery->is_unreported = false;
}

void recovery_report(struct supervisor *s) {
    struct rank_recovery *recovery = &s->ranks.recovery;
    if (!recovery->is_unreported || s->ranks.is_restarting)
        return;
    if (!recovery->restarted_ns)
        recovery->restarted_ns = clock_ns();
    print_recovery(s, false);
}

void recovery_begin(struct supervisor *s, struct child *replaced_worker) {
    uint64_t failed_ns = clock_ns();
    recovery_report(s);
    s->ranks.recovery = (struct rank_recovery){
        .is_unreported = true,
        .replaced_worker = replaced_worker,
        .step = replaced_worker ? get_last_commit(s).step : recovery_get_new_step(s),
        .failed_ns = failed_ns,
    };
}

static bool is_any_worker_pending(const struct supervisor *s) {
    for (size_t i = 0; i < s->child_count; i++) {
        const struct child *child = s->children[i];
        if (child->role == ROLE_WORKER &&
            (child->state == CHILD_DUE || child->state == CHILD_EXITED))
            return true;
    }
    return false;
}

void recovery_advance(struct supervisor *s) {
    struct rank_recovery *recovery = &s->ranks.recovery;
    if (!recovery->is_unreported || s->ranks.is_restarting)
        return;
    if (!recovery->restarted_ns) {
        if (is_any_worker_pending(s))
            return;
        recovery->restarted_ns = clock_ns();
        /* A commit that was in progress at the failure is over by now. */
        recovery_mark_start(s);
    }
    if (!recovery->step)
        print_recovery(s, false);
    else if (recovery_get_new_step(s))
        print_recovery(s, true);
    else if (get_seconds_since_failure(recovery, clock_ns()) < POLL_DURATION_SECONDS)
        deadline_passed(s, s->now_ms + POLL_INTERVAL_MS);
}
