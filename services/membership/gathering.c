/* Decides which absent hosts and workers a swap waits for, and for how long. */
#include <inttypes.h>

#include "common/base/text.h"
#include "common/settings/patience.h"
#include "services/membership/internal.h"

static uint32_t count_complete_hosts(const struct membership *m) {
    uint32_t host_count = 0;
    for (size_t i = 0; i < m->peer_count; i++) {
        const struct peer *host = m->peers[i];
        host_count += host->report && !host->card->only_keeps &&
                      host->report->n_workers + host->report->n_guests >= host->worker_count;
    }
    return host_count;
}

bool gathering_is_complete(const struct membership *m) {
    const struct settings *settings = &m->settings;
    return settings->membership.expected_hosts
               ? count_complete_hosts(m) >= settings->membership.expected_hosts
               : meetings_turnout(m).workers >= settings_count_workers(settings);
}

static bool has_start_timed_out(const struct membership *m) {
    return m->now_ms >= m->started_ms + m->settings.workers.start_timeout_ms;
}

bool gathering_may_start_incomplete(const struct membership *m) {
    bool allows_fewer =
        !m->settings.membership.expected_hosts ||
        (m->is_minimum_explicit && meetings_turnout(m).workers >= m->settings.workers.min);
    return allows_fewer && has_start_timed_out(m);
}

/* False once a plan, a commit or an all-gather shows that the workers have begun. */
static bool is_before_start(const struct membership *m) {
    if (m->has_planned || m->stopping || m->phase == ENDED || meetings_turnout(m).has_met)
        return false;
    for (struct worker_cursor at = {0}; roster_next_worker(m, &at);)
        if (at.worker->stamp->step)
            return false;
    return true;
}

void gathering_check_start(struct membership *m) {
    uint64_t expected_count = m->settings.membership.expected_hosts;
    if (!expected_count || !has_start_timed_out(m) || !roster_has_reported(m) ||
        !is_before_start(m) || gathering_is_complete(m))
        return;
    struct error reason;
    error_set(&reason,
              "only %" PRIu32 " of %" PRIu64
              " hosts (membership.expected_hosts) have joined with all their workers",
              count_complete_hosts(m), expected_count);
    uint64_t timeout_ms = membership_patience_ms(&m->settings, true);
    if (gathering_may_start_incomplete(m)) {
        if (!m->has_reported_incomplete_start)
            membership_notify(m, "%s; starting, as workers.min allows", reason.text);
        m->has_reported_incomplete_start = true;
    } else if (m->now_ms < m->started_ms + timeout_ms) {
        pause_job(m, "%s; waiting until %g s after the start", reason.text, timeout_ms / 1e3);
    } else {
        error_prefix(&reason, "cannot start within %g s", timeout_ms / 1e3);
        text_append(reason.text, sizeof reason.text,
                    "; to start with fewer, set workers.min to at most their worker count");
        membership_end(m, OUTCOME__FAILED, reason.text);
    }
}
