#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "services/membership/internal.h"

/* ---- Attempts */

/* The next attempt runs the script again, and may declare another model. */
static void begin_attempt(struct membership *m, uint64_t attempt, const char *reason) {
    m->ranks.attempt = attempt;
    m->ranks.world_size = 0;
    m->ranks.waiting_since_ms = 0;
    m->ranks.requested_checkpoint_step = 0;
    m->ranks.is_complete = false;
    /* Without a model, a restarted membership may only be learning the current attempt. */
    if (m->model) {
        membership_record(m, "restart", "{sI sI ss}", "attempt", (json_int_t)attempt, "step",
                          (json_int_t)m->position.step, "reason", reason);
        absent_hosts_forget_all(m);
    }
    membership_forget_model(m);
    m->phase = SWAPPING;
    swap_request(m, URGENCY__AT_ONCE, "%s", reason);
    m->ranks.resize_reason.text[0] = '\0';
}

void ranks_restart(struct membership *m, const char *reason) {
    if (!m->stopping)
        membership_notify(m, "restarting all ranks: %s", reason);
    begin_attempt(m, m->ranks.attempt + 1, reason);
}

/* ---- The reports */

/* A trainer in batch.mode fixed has a fixed rank until reknit_start, so models decide first. */
static void detect_mode(struct membership *m) {
    const Report *example = NULL;
    for (struct worker_cursor at = {.with_guests = true}; roster_next_worker(m, &at);)
        if (!example || (example->is_guest && !at.worker->is_guest))
            example = at.worker;
    if (!example || m->model)
        return;
    m->ranks.is_fixed = example->fixed_rank;
    if (example->fixed_rank && !example->is_guest)
        m->ranks.has_extras = example->fixed_rank->has_extras;
}

static void reject_other_mode(struct membership *m) {
    for (struct worker_cursor at = {.with_guests = m->ranks.is_fixed}; roster_next_worker(m, &at);)
        if ((at.worker->fixed_rank != NULL) != m->ranks.is_fixed)
            roster_dismiss_worker(m, &at, OUTCOME__REFUSED,
                                  "its workers.on_failure differs from the job's");
}

static uint64_t find_highest_attempt(const struct membership *m) {
    uint64_t attempt = m->ranks.attempt;
    for (struct worker_cursor at = {.with_guests = true}; roster_next_worker(m, &at);)
        attempt = MAX(attempt, at.worker->fixed_rank->attempt);
    return attempt;
}

static void find_world_size(struct membership *m) {
    bool was_known = m->ranks.world_size;
    m->ranks.world_size = 0;
    for (struct worker_cursor at = {.with_guests = true}; roster_next_worker(m, &at);)
        m->ranks.world_size =
            MAX(m->ranks.world_size, MIN(at.worker->fixed_rank->world_size, MAX_SHARES));
    if (!was_known)
        m->ranks.worker_count = m->settings.workers.count;
}

struct host_counts {
    uint32_t worker_count, host_count;
    bool are_hosts_complete; /* each host that has a worker has all those of its supervisor */
};

/* Leaves out the hosts that are draining, since no worker is restarted there. */
static struct host_counts count_hosts(const struct membership *m) {
    struct host_counts counts = {.are_hosts_complete = true};
    const struct peer *previous_host = NULL;
    for (struct worker_cursor at = {.with_guests = true}; roster_next_worker(m, &at);) {
        const HostReport *report = at.host->report;
        if (report->leaving)
            continue;
        counts.worker_count++;
        counts.host_count += at.host != previous_host;
        counts.are_hosts_complete &=
            report->n_workers + report->n_guests >= at.worker->fixed_rank->host_worker_count;
        previous_host = at.host;
    }
    return counts;
}

static bool has_waited_for(const struct membership *m, uint64_t duration_ms) {
    return m->ranks.waiting_since_ms && m->now_ms >= m->ranks.waiting_since_ms + duration_ms;
}

/* Another world size gives other bits, so only the user's own workers.min allows it. */
static bool may_shrink(const struct membership *m, uint32_t worker_count) {
    return m->is_minimum_explicit && worker_count >= m->settings.workers.min &&
           has_waited_for(
               m, MAX(m->settings.workers.start_timeout_ms, m->settings.membership.lease_ms));
}

static bool can_assign_ranks(const struct membership *m) {
    /* Their workers may have ranks already. */
    if (absent_hosts_may_reconnect(m))
        return false;
    struct host_counts counts = count_hosts(m);
    if (!counts.are_hosts_complete || counts.worker_count < m->settings.workers.min)
        return false;
    bool has_all_hosts = m->ranks.required_host_count
                             ? counts.host_count >= m->ranks.required_host_count
                             : gathering_is_complete(m);
    return has_all_hosts || may_shrink(m, counts.worker_count);
}

static void request_resize(struct membership *m, const char *name, const char *event) {
    if (!m->ranks.resize_reason.text[0] && !m->last_word)
        error_set(&m->ranks.resize_reason, "%s %s", name, event);
}

/* Marks the ranks of the workers with, or of those without, a model. */
static void mark_present_ranks(struct membership *m, bool of_guests, bool is_present[MAX_SHARES]) {
    for (struct worker_cursor at = {.with_guests = true}; roster_next_worker(m, &at);) {
        const FixedRank *fixed = at.worker->fixed_rank;
        /* A worker reports again when it has the result of the first all-gather. */
        if (at.worker->is_guest != of_guests || !fixed->world_size)
            continue;
        if (!fixed->has_rank || fixed->rank >= m->ranks.world_size) {
            request_resize(m, at.worker->name, "has joined");
            roster_omit_worker(&at);
        } else if (is_present[fixed->rank]) {
            roster_dismiss_worker(m, &at, OUTCOME__REFUSED, "another worker has its name and rank");
        } else {
            is_present[fixed->rank] = true;
            m->ranks.has_all_models &= !of_guests;
            if (at.worker->leaving && m->ranks.has_extras)
                request_resize(m, at.worker->name, "is leaving");
        }
    }
}

/* Returns the lowest rank that is missing, or the world size. */
static uint32_t find_missing_rank(struct membership *m) {
    bool is_present[MAX_SHARES] = {0};
    m->ranks.has_all_models = m->ranks.world_size > 0;
    mark_present_ranks(m, false, is_present);
    mark_present_ranks(m, true, is_present);
    uint32_t rank = 0;
    while (rank < m->ranks.world_size && is_present[rank])
        rank++;
    return rank;
}

/* Such a plan has no step. It only saves the state. */
static bool may_plan_without_all_ranks(const struct membership *m) {
    return m->last_word || ranks_must_leave_attempt(m);
}

static void wait_for_ranks(struct membership *m, const struct error *missing) {
    struct host_counts counts = count_hosts(m);
    if (!m->ranks.waiting_since_ms || !meetings_turnout(m).workers)
        m->ranks.waiting_since_ms = MAX(m->now_ms, 1);
    /* A silent rank is killed after workers.start_timeout, and its replacement gets as long. */
    uint64_t timeout_ms =
        MAX(m->settings.membership.stall_ms, 2 * m->settings.workers.start_timeout_ms);
    if (m->ranks.world_size && may_shrink(m, counts.worker_count)) {
        m->ranks.required_host_count = counts.host_count;
        request_resize(m, missing->text, "and workers.min allows fewer");
    } else if (has_waited_for(m, timeout_ms)) {
        struct error reason;
        error_set(&reason, "%s after %g s", missing->text, timeout_ms / 1e3);
        membership_wind_up(m, OUTCOME__FAILED, reason.text);
    } else if (m->ranks.world_size && has_waited_for(m, m->settings.membership.lease_ms) &&
               !may_plan_without_all_ranks(m)) {
        pause_job(m, "%s", missing->text);
    }
}

static void check_ranks(struct membership *m, const struct winner *winner) {
    struct ranks *ranks = &m->ranks;
    /* Before the surplus workers are omitted: the next attempt has their hosts too. */
    uint32_t host_count = count_hosts(m).host_count;
    bool was_resizing = ranks->resize_reason.text[0];
    uint32_t missing_rank = find_missing_rank(m);
    if (ranks->world_size && ranks->worker_count != m->settings.workers.count)
        request_resize(m, "workers.count", "has changed");
    ranks->is_complete =
        ranks->world_size ? missing_rank == ranks->world_size : can_assign_ranks(m);
    if ((!ranks->world_size || !ranks->is_complete) && absent_hosts_await_state(m, winner)) {
        ranks->is_complete = false;
        ranks->waiting_since_ms = 0; /* that wait has its own timeout */
        return;
    }
    if (ranks->is_complete) {
        ranks->waiting_since_ms = 0;
        if (ranks->world_size && !was_resizing)
            ranks->required_host_count = host_count;
        return;
    }
    struct error missing = {"some workers have not joined"};
    if (ranks->world_size)
        error_set(&missing, "rank %" PRIu32 " of %" PRIu32 " is missing", missing_rank,
                  ranks->world_size);
    wait_for_ranks(m, &missing);
}

/* Before the ranks are assigned, a host's workers have nothing to hand over. */
static void release_drained_hosts(struct membership *m) {
    for (size_t i = m->peer_count; i-- > 0;) {
        const HostReport *report = m->peers[i]->report;
        if (report && report->leaving &&
            (!m->ranks.world_size || (!report->n_workers && !report->n_guests)))
            roster_dismiss_host(m, m->peers[i], OUTCOME__STOPPED, "has drained");
    }
}

bool ranks_survey(struct membership *m) {
    detect_mode(m);
    reject_other_mode(m);
    if (!m->ranks.is_fixed)
        return true;
    uint64_t attempt = find_highest_attempt(m);
    if (attempt > m->ranks.attempt) {
        begin_attempt(m, attempt, "all ranks have been restarted");
        return false;
    }
    /* The ranks are assigned again if all who have them are absent, and those may return. */
    struct winner winner = strays_dismiss_all(m);
    find_world_size(m);
    release_drained_hosts(m);
    check_ranks(m, &winner);
    return (m->ranks.is_complete && m->ranks.has_all_models) || may_plan_without_all_ranks(m);
}

bool ranks_may_reconnect(const struct membership *m) {
    return !m->ranks.is_complete && !has_waited_for(m, m->settings.membership.lease_ms);
}

/* A trainer without extras saves its own state on SIGTERM, and may need more steps for that. It can
 * take none once a rank has exited, since a supervisor that is stopping replaces no rank. */
static bool is_stopping(const struct membership *m) {
    return m->stopping &&
           (m->outcome != OUTCOME__STOPPED || m->ranks.has_extras || !meetings_turnout(m).workers ||
            has_waited_for(m, m->settings.membership.lease_ms));
}

bool ranks_must_leave_attempt(const struct membership *m) {
    return m->ranks.is_fixed &&
           (is_stopping(m) || (m->ranks.resize_reason.text[0] && !m->stopping));
}

bool ranks_is_checkpoint_requested(const struct membership *m, uint64_t step) {
    return m->ranks.requested_checkpoint_step && step >= m->ranks.requested_checkpoint_step;
}

bool ranks_can_allgather(const struct membership *m) {
    return !m->ranks.is_fixed || m->members >= m->ranks.world_size || m->last_word;
}

bool ranks_can_step(const struct membership *m) {
    return m->ranks.is_complete && m->ranks.has_all_models &&
           !(m->stopping && m->outcome != OUTCOME__STOPPED);
}
