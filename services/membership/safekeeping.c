/* Audits that replicas agree, and checkpoints only the states that have passed one. */
#include <inttypes.h>
#include <string.h>

#include "services/membership/internal.h"

enum {
    AUDIT_INTERVAL_MS = 100,
    /* Hashing runs at several GB/s, so 10 MB/s of it is about 0.2% of a worker's time. */
    AUDIT_BYTES_PER_MS = 10 * 1000,
    CHECKPOINT_RETRY_MS = 1000,
};

bool checkpoint_is_enabled(const struct membership *m) {
    return !m->ranks.is_fixed || m->ranks.has_extras;
}

const struct image_label *checkpoint_get_best(const struct membership *m) {
    return checkpoint_is_enabled(m) ? m->ports.best_checkpoint(m->ports.context) : NULL;
}

bool checkpoint_holds(const struct membership *m, struct stamp stamp) {
    const struct image_label *best = checkpoint_get_best(m);
    return best && stamp_equal(best->stamp, stamp);
}

bool checkpoint_in_progress(const struct membership *m) {
    for (size_t i = 0; i < m->peer_count; i++)
        if (m->peers[i]->saving)
            return true;
    return false;
}

static bool has_interval_elapsed(const struct membership *m) {
    uint64_t interval_ms = m->settings.checkpoint.interval_ms;
    uint64_t start_ms = m->draft.open ? m->draft.opened_ms : m->last_checkpoint_ms;
    return interval_ms && m->now_ms >= start_ms + interval_ms;
}

bool checkpoint_is_due(const struct membership *m, uint64_t step) {
    if (step == m->schedule.steps || has_interval_elapsed(m) ||
        ranks_is_checkpoint_requested(m, step) || ranks_must_leave_attempt(m))
        return true;
    const struct image_label *best = checkpoint_get_best(m);
    uint64_t covered = MAX(best ? best->stamp.step : 0, m->failed_checkpoint_step);
    if (m->draft.open)
        covered = MAX(covered, m->draft.label.stamp.step);
    uint64_t every = m->settings.checkpoint.every;
    return every && step / every > covered / every;
}

void checkpoint_drop_draft(struct membership *m) {
    if (m->draft.open)
        m->ports.abandon_checkpoint(m->ports.context, m->draft.label.stamp);
    m->draft.open = false;
}

static void report_failure(struct membership *m, struct stamp stamp, const char *cause) {
    m->failed_checkpoint_step = stamp.step;
    m->last_checkpoint_ms = m->draft.opened_ms;
    m->retry_checkpoint_ms = m->now_ms + CHECKPOINT_RETRY_MS;
    membership_record(m, "checkpoint_failed", "{sI ss}", "step", (json_int_t)stamp.step, "reason",
                      cause);
    membership_notify(m, "the checkpoint of step %" PRIu64 " failed: %s", stamp.step, cause);
    checkpoint_drop_draft(m);
}

static void adopt_if_ready(struct membership *m) {
    if (!m->draft.open || !m->draft.audited || !m->draft.saved)
        return;
    const struct image_label *label = &m->draft.label;
    struct error error;
    if (!m->ports.adopt_checkpoint(m->ports.context, label, m->settings.checkpoint.keep, &error)) {
        checkpoint_stall_record_failure(m, error.text);
        report_failure(m, label->stamp, error.text);
        return;
    }
    m->draft.open = false;
    m->last_checkpoint_ms = m->draft.opened_ms;
    membership_record(m, "checkpoint", "{sI ss}", "step", (json_int_t)label->stamp.step, "digest",
                      label->digest);
}

static bool is_draft(const struct membership *m, struct stamp stamp) {
    return m->draft.open && stamp_equal(stamp, m->draft.label.stamp);
}

void safekeeping_take_saved(struct membership *m, struct peer *host, const Saved *saved) {
    struct stamp stamp = stamp_of(saved->stamp);
    host->saving = false;
    if (!is_draft(m, stamp) || m->draft.keeper != host->card->id) {
        m->ports.abandon_checkpoint(m->ports.context, stamp);
    } else if (*saved->failure) {
        checkpoint_stall_record_failure(m, saved->failure);
        report_failure(m, stamp, saved->failure);
    } else {
        m->draft.saved = true;
        adopt_if_ready(m);
    }
}

void safekeeping_take_no_image(struct membership *m, const Saved *failed) {
    struct stamp stamp = stamp_of(failed->stamp);
    if (is_draft(m, stamp))
        report_failure(m, stamp, failed->failure);
    if (m->joiners_await_export && m->ranks.is_fixed) {
        ranks_restart(m, failed->failure);
        return;
    }
    if (m->joiners_await_export)
        error_set(&m->export_failure, "the state could not be sent to it: %s", failed->failure);
    swap_request(m, URGENCY__AT_ONCE, "an image of the state could not be made");
}

static bool is_before_a_crash(const struct membership *m, struct stamp stamp) {
    return stamp.step && m->crashes.step == stamp.step + 1 && !checkpoint_holds(m, stamp) &&
           m->failed_checkpoint_step != stamp.step;
}

bool checkpoint_must_come_first(const struct membership *m, struct stamp stamp) {
    return m->crashes.repeated && is_before_a_crash(m, stamp);
}

static bool wants_checkpoint(const struct membership *m, bool rest, uint32_t holders) {
    if (!m->keeper || !holders || !m->position.step || checkpoint_holds(m, m->position) ||
        checkpoint_in_progress(m))
        return false;
    /* Fixed ranks prepare for a checkpoint together, so they must all learn of it in a commit,
     * unless they have requested it. */
    bool is_unannounced = m->ranks.is_fixed && m->phase == SWAPPING && !rest &&
                          !ranks_is_checkpoint_requested(m, m->position.step);
    if (!checkpoint_is_enabled(m) || is_unannounced)
        return false;
    /* One death is usually chance, so the step does not wait for the disk. But the last holder
     * makes its image before it computes, and the image outlives it. */
    bool is_last_chance = holders == 1 && is_before_a_crash(m, m->position);
    return rest || is_last_chance || checkpoint_is_due(m, m->position.step);
}

static void open_draft(struct membership *m) {
    checkpoint_drop_draft(m);
    m->draft = (struct draft){.open = true,
                              .keeper = m->keeper,
                              .opened_ms = m->now_ms,
                              .label = image_label_of(m->model, &m->schedule, m->position)};
    for (size_t i = 0; i < m->peer_count; i++)
        m->peers[i]->saving |= m->peers[i]->card->id == m->keeper;
}

/* A window that moves through the state, sized by the time since the last one. */
static void choose_window(struct membership *m, Order *order) {
    uint64_t elapsed_ms = m->now_ms - m->audited_ms;
    if (m->members < 2 || m->phase != RUNNING || elapsed_ms < AUDIT_INTERVAL_MS)
        return;
    uint64_t state_bytes = model_state_bytes(m->model);
    order->audit_offset = m->audit_cursor;
    order->audit_bytes = MIN(elapsed_ms * AUDIT_BYTES_PER_MS, state_bytes - m->audit_cursor);
    m->audit_cursor = (m->audit_cursor + order->audit_bytes) % state_bytes;
}

Order safekeeping_order(struct membership *m, bool rest, uint32_t holders) {
    Order order = *PART(Order, order, .deputy = m->deputy, .rest = rest,
                        .evaluate = m->position.step >= m->schedule.steps);
    order.export = order.checkpoint = wants_checkpoint(m, rest, holders);
    if (order.checkpoint)
        open_draft(m);
    if (order.checkpoint || rest)
        order.audit_bytes = AUDIT_EVERYTHING;
    else
        choose_window(m, &order);

    if (order.audit_bytes || m->phase != RUNNING)
        m->audited_ms = m->now_ms;
    m->audit.offset = order.audit_offset;
    m->audit.bytes = order.audit_bytes;
    m->audit.for_draft = order.checkpoint;
    m->audit.evaluates = order.evaluate;
    m->audit.has_one_holder = holders == 1;
    m->audit.awaited = order.audit_bytes ? m->members : 0;
    m->audit.agreeing = m->audit.differing = 0;
    m->audit.is_declined = false;
    return order;
}

static void report_divergence(struct membership *m) {
    const struct audit *audit = &m->audit;
    struct state_range range = {.model = m->model, .offset = audit->offset, .bytes = audit->bytes};
    size_t pieces = 0;
    while (pieces <= audit->differing_piece && state_range_next(&range))
        pieces++;
    const char *tensor = pieces > audit->differing_piece
                             ? m->model->tensors[range.tensor]->name
                             : "the state beside the model, such as an optimiser's,";
    bool first_is_odd = audit->differing > audit->agreeing;
    const char *odd =
        roster_worker_name(m, first_is_odd ? audit->first_worker : audit->differing_worker);
    const char *other =
        roster_worker_name(m, first_is_odd ? audit->differing_worker : audit->first_worker);
    membership_record(m, "diverged", "{sI ss ss ss}", "step", (json_int_t)m->position.step,
                      "worker", odd, "other", other, "tensor", tensor);
    struct error error;
    error_set(&error,
              "the replicas have diverged: after step %" PRIu64 ", %s on %s differs from %s's",
              m->position.step, tensor, odd, other);
    m->is_state_invalid = true;
    membership_end(m, OUTCOME__FAILED, error.text);
}

static void compare(struct audit *audit, const Audit *theirs) {
    if (!audit->agreeing) {
        audit->hashes =
            reserve(audit->hashes, &audit->hash_capacity, theirs->n_hashes, sizeof *audit->hashes);
        for (size_t i = 0; i < theirs->n_hashes; i++)
            audit->hashes[i] = theirs->hashes[i];
        audit->hash_count = theirs->n_hashes;
        audit->first_worker = theirs->worker;
    }
    size_t piece = 0;
    while (piece < MIN(audit->hash_count, theirs->n_hashes) &&
           audit->hashes[piece] == theirs->hashes[piece])
        piece++;
    if (piece == MAX(audit->hash_count, theirs->n_hashes)) {
        audit->agreeing++;
    } else if (!audit->differing++) {
        audit->differing_worker = theirs->worker;
        audit->differing_piece = piece;
    }
}

void safekeeping_handle_decline(struct membership *m, uint64_t worker_id) {
    struct audit *audit = &m->audit;
    if (m->joiners_await_export && worker_id == m->deputy) {
        ranks_restart(m, "the other ranks have left the start of the iteration, so a replacement "
                         "cannot repeat it");
        return;
    }
    if (!audit->awaited)
        return;
    audit->awaited--;
    audit->is_declined = true;
    if (m->phase == RESTING)
        m->ranks.declined_state = m->position;
    for (size_t i = 0; audit->for_draft && worker_id == m->deputy && i < m->peer_count; i++)
        m->peers[i]->saving &= m->peers[i]->card->id != m->draft.keeper;
    if (audit->for_draft)
        checkpoint_drop_draft(m);
}

void safekeeping_take_audit(struct membership *m, const Audit *theirs) {
    struct audit *audit = &m->audit;
    /* Once its own loop is over, such a trainer often changes the model on one rank only. */
    if (!m->schedule.is_per_worker || !audit->evaluates || theirs->worker == m->deputy)
        compare(audit, theirs);
    if (audit->evaluates && theirs->worker == m->deputy) {
        wire_free(m->evaluation);
        m->evaluation = wire_copy(theirs);
    }
    if (--audit->awaited == 0 && audit->differing)
        report_divergence(m);
    /* Joiners have only copies of the deputy's state, so they add nothing to its word. */
    bool is_settled = !audit->awaited || (audit->has_one_holder && theirs->worker == m->deputy);
    if (!is_settled || audit->differing || audit->is_declined)
        return;
    if (audit->for_draft || audit->evaluates)
        state_digest(m->model, audit->hashes, audit->hash_count, m->digest);
    if (audit->for_draft) {
        audit->for_draft = false;
        m->draft.audited = true;
        if (ranks_is_checkpoint_requested(m, m->position.step))
            m->ranks.requested_checkpoint_step = 0;
        SET_TEXT(m->draft.label.digest, m->digest);
        adopt_if_ready(m);
    }
}
