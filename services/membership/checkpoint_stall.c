/* Reports that the job is waiting for a checkpoint, and fails a job whose last one keeps failing.
 */
#include <inttypes.h>

#include "services/membership/internal.h"

enum { MIN_WRITE_ATTEMPTS = 3 };

/* Whether the job cannot end until the state at `position` is in a checkpoint. */
static bool checkpoint_is_required(const struct membership *m) {
    return m->model && m->position.step && (m->stopping || m->position.step >= m->schedule.steps) &&
           !checkpoint_holds(m, m->position);
}

static bool is_waiting_for_checkpoint(const struct membership *m) {
    if (m->phase == ENDED)
        return false;
    if (m->failed_checkpoint_step == m->position.step && checkpoint_is_required(m))
        return true;
    return checkpoint_in_progress(m) &&
           (m->phase == SWAPPING || (!m->hosts_awaited && !m->audit.awaited));
}

void checkpoint_stall_record_failure(struct membership *m, const char *cause) {
    m->checkpoint_stall.failure_count++;
    SET_TEXT(m->checkpoint_stall.last_failure.text, cause);
}

/* Each host then writes an emergency checkpoint. A stop is soon followed by SIGKILL, so it does not
 * wait for an operator to repair the storage. */
static bool should_give_up(const struct membership *m) {
    const struct checkpoint_stall *stall = &m->checkpoint_stall;
    return stall->failure_count >= MIN_WRITE_ATTEMPTS && checkpoint_is_required(m) &&
           (m->stopping || m->now_ms >= stall->start_ms + m->settings.membership.stall_ms);
}

static void give_up(struct membership *m) {
    struct error reason;
    error_set(&reason, "the checkpoint of step %" PRIu64 " failed %" PRIu32 " times: %s",
              m->position.step, m->checkpoint_stall.failure_count,
              m->checkpoint_stall.last_failure.text);
    if (m->stopping && m->outcome == OUTCOME__FAILED)
        error_prefix(&reason, "%s", m->verdict.text);
    membership_end(m, OUTCOME__FAILED, reason.text);
}

void checkpoint_stall_update(struct membership *m) {
    struct checkpoint_stall *stall = &m->checkpoint_stall;
    if (!is_waiting_for_checkpoint(m)) {
        stall->start_ms = stall->failure_count = 0;
        stall->reason.text[0] = '\0';
        return;
    }
    if (!stall->start_ms)
        stall->start_ms = m->now_ms;
    if (should_give_up(m)) {
        give_up(m);
        return;
    }
    if (stall->reason.text[0] ||
        m->now_ms < stall->start_ms + MIN(STORAGE_STALL_MS, m->settings.membership.stall_ms / 2))
        return;
    /* A restarted membership has no draft for the write that it is waiting for. */
    uint64_t step = m->draft.label.stamp.step;
    if (step)
        error_set(&stall->reason, "waiting for the checkpoint of step %" PRIu64 " to be written",
                  step);
    else
        error_set(&stall->reason, "waiting for a checkpoint to be written");
    membership_notify(m, "stalled after step %" PRIu64 ": %s", m->position.step,
                      stall->reason.text);
}
