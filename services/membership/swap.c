/* A swap: announce a generation, gather every host's report, and decide whether and from what state
 * the job goes on. Nothing is decided on part of the reports, and a fault meanwhile starts afresh.
 */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "services/membership/internal.h"

static void begin(struct membership *m, const char *reason) {
    const struct image_label *checkpoint = m->ports.best_checkpoint(m->ports.context);
    if (checkpoint)
        m->highest_number = MAX(m->highest_number, generation_number(checkpoint->stamp.generation));
    struct error error;
    if (!m->ports.claim_generation(m->ports.context, m->highest_number + 1, &error)) {
        membership_end(m, OUTCOME__FAILED, error.text);
        return;
    }
    m->generation = generation_make(++m->highest_number, m->tag);
    m->phase = SWAPPING;
    m->audit.awaited = 0;
    m->is_adjourned = m->ranks.is_complete = false;
    meetings_forget(m);
    if (!m->draft.audited)
        checkpoint_drop_draft(m);
    membership_record(m, "swap", "{sI ss}", "generation", (json_int_t)m->highest_number, "reason",
                      reason);
    m->boundary_swap.text[0] = '\0';

    Swap *swap = PART(Swap, swap, .model_digest = m->model_digest, .has_attempt = true,
                      .attempt = m->ranks.attempt, .has_is_resize = true,
                      .is_resize = m->ranks.resize_reason.text[0] != 0);
    for (size_t i = 0; i < m->peer_count; i++) {
        struct peer *peer = m->peers[i];
        wire_free(peer->report);
        peer->report = NULL;
        peer->planned = peer->benched = peer->awaited = false;
        peer->asked = !peer->card->is_buffers;
        if (peer->asked)
            membership_send(m, peer, WIRE(SWAP, swap, swap, m->generation, 0));
    }
}

void swap_request(struct membership *m, Urgency urgency, const char *format, ...) {
    char reason[ERROR_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);

    if (m->phase == ENDED)
        return;
    /* In a swap the boundary is when its reports are in, so a crowd shares one more. */
    if (urgency == URGENCY__AT_BOUNDARY) {
        SET_TEXT(m->boundary_swap.text, reason);
        return;
    }
    if (m->phase == RUNNING && !m->stopping) {
        m->fault_ms = m->fault_ms ? m->fault_ms : m->now_ms;
        membership_notify(m, "step %" PRIu64 ": %s", m->position.step + 1, reason);
    }
    begin(m, reason);
}

/* Names the first few, and the rest by their number. */
static void describe_samples(const struct schedule *schedule, const Crash *crash, char *text,
                             size_t text_bytes) {
    enum { SHOWN = 32 };
    size_t count = schedule_share_size(schedule, crash->step, crash->share);
    uint64_t *samples = allocate(count, sizeof *samples);
    schedule_share_samples(schedule, crash->step, crash->share, samples);
    size_t used = 0;
    for (size_t i = 0; i < MIN(count, SHOWN) && used < text_bytes; i++)
        used += snprintf(text + used, text_bytes - used, "%s%" PRIu64, i ? ", " : "", samples[i]);
    if (count > SHOWN && used < text_bytes)
        snprintf(text + used, text_bytes - used, " and %zu more", count - SHOWN);
    free(samples);
}

/* A share that kills whoever computes it would otherwise work its way through every replica. */
static void count_crash(struct membership *m, const Crash *crash) {
    membership_record(m, "lost", "{ss ss}", "name", crash->name, "reason", crash->reason);
    m->loss_step = m->position.step + 1;
    if (m->has_begun_epilogue && crash->was_unfinished)
        error_set(&m->epilogue_loss, "%s %s", crash->name, crash->reason);
    if (!m->model || m->stopping || m->schedule.is_per_worker ||
        crash->share >= m->schedule.shares || !crash->step || crash->step > m->schedule.steps)
        return;
    if (crash->step != m->crashes.step) {
        memset(&m->crashes, 0, sizeof m->crashes);
        m->crashes.step = crash->step;
    }
    uint64_t deaths = ++m->crashes.deaths[crash->share];
    m->crashes.repeated |= deaths > 1;
    if (deaths < m->settings.workers.crash_limit)
        return;
    char samples[ERROR_TEXT_BYTES / 2] = "";
    describe_samples(&m->schedule, crash, samples, sizeof samples);
    struct error verdict;
    error_set(&verdict,
              "share %" PRIu32 " of step %" PRIu64 " has killed %" PRIu64
              " workers (workers.crash_limit); its samples are %s",
              crash->share, crash->step, deaths, samples);
    membership_wind_up(m, OUTCOME__FAILED, verdict.text);
}

static void discard_if_checkpoint(struct membership *m, const Stamp *image, const char *cause) {
    if (image && m->image_was_checkpoint && checkpoint_holds(m, stamp_of(image)))
        m->ports.discard_checkpoint(m->ports.context, stamp_of(image), cause);
}

static bool host_fits(const struct membership *m, struct peer *host, const HostReport *report,
                      struct error *error) {
    struct settings theirs;
    if (report->n_workers > MAX_WORKERS_PER_HOST)
        return fail(error, "it has more than %d workers", MAX_WORKERS_PER_HOST);
    if (!settings_parse(&theirs, report->settings, error))
        return false;
    host->worker_count = theirs.workers.count;
    return settings_agree(&m->settings, &theirs, SCOPE_FIXED, error);
}

static int compare_workers(const void *a, const void *b) {
    const Report *left = *(Report *const *)a, *right = *(Report *const *)b;
    return compare_seniority(left->since, left->name, right->since, right->name);
}

/* Workers that meet have ranks, and share 0 should be rank 0's. */
static void order_by_rank(HostReport *report) {
    bool has_ranks = false;
    for (size_t i = 0; i < report->n_workers; i++)
        has_ranks |= report->workers[i]->since != 0;
    if (has_ranks)
        qsort(report->workers, report->n_workers, sizeof(Report *), compare_workers);
}

/* The highest step among the workers whose state is later than the best checkpoint, or 0. */
static uint64_t find_unsaved_step(const struct membership *m, const HostReport *report) {
    const struct image_label *best = checkpoint_get_best(m);
    uint64_t step = 0;
    for (size_t i = 0; i < report->n_workers; i++) {
        struct stamp stamp = stamp_of(report->workers[i]->stamp);
        if (!best || stamp_before(best->stamp, stamp))
            step = MAX(step, stamp.step);
    }
    return step;
}

/* If a host of the last plan disagrees with a restarted membership, it is the job's settings that
 * have changed. Continuing without that host could roll its steps back. */
static void reject_host(struct membership *m, struct peer *host, const HostReport *report,
                        struct error *error) {
    uint64_t unsaved_step = host->had_members && !m->has_planned ? find_unsaved_step(m, report) : 0;
    if (!unsaved_step) {
        roster_dismiss_host(m, host, OUTCOME__REFUSED, error->text);
        return;
    }
    error_prefix(error,
                 "%s holds step %" PRIu64 " under other settings; copy its emergency checkpoint "
                 "into the first machine's run directory, and resume",
                 host->card->name, unsaved_step);
    membership_end(m, OUTCOME__REFUSED, error->text);
}

void swap_take_report(struct membership *m, struct peer *host, const HostReport *report) {
    struct error error;
    if (!host->fits && !host_fits(m, host, report, &error)) {
        reject_host(m, host, report, &error);
        return;
    }
    host->fits = true;
    host->report = wire_copy(report);
    order_by_rank(host->report);
    host->saving = report->saving;
    m->plans = MAX(m->plans, report->plans);
    for (size_t i = 0; i < report->n_crashes; i++)
        count_crash(m, report->crashes[i]);
    discard_if_checkpoint(m, report->bad_image, report->bad_image_cause);
    for (size_t i = 0; i < report->n_workers; i++)
        discard_if_checkpoint(m, report->workers[i]->bad_image,
                              report->workers[i]->bad_image_cause);
}

/* Of the workers on hosts that are not benched. */
struct census {
    uint32_t workers, holders, staying_holders;
    bool has_keeper;
};

static struct census take_census(const struct membership *m, const struct winner *winner) {
    struct census census = {0};
    for (struct worker_cursor at = {0}; roster_next_worker(m, &at);) {
        if (at.host->benched)
            continue;
        bool holds = winner_held_by(winner, at.worker);
        census.workers++;
        census.holders += holds;
        census.staying_holders += holds && !at.worker->leaving;
    }
    for (size_t i = 0; i < m->peer_count; i++)
        census.has_keeper |= m->peers[i]->card->keeps_checkpoints && !m->peers[i]->benched;
    return census;
}

void pause_job(struct membership *m, const char *format, ...) {
    char reason[ERROR_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    if (strcmp(reason, m->pause.text) == 0)
        return;
    SET_TEXT(m->pause.text, reason);
    membership_record(m, "pause", "{sI ss}", "step", (json_int_t)m->position.step, "reason",
                      reason);
    membership_notify(m, "paused after step %" PRIu64 ": %s", m->position.step, reason);
}

/* Whether a process that has made no plan yet should wait for more workers to come. */
static bool is_gathering(const struct membership *m, const struct winner *winner) {
    if (m->has_planned || m->stopping || m->ranks.is_fixed)
        return false;
    bool job_was_running = winner->holder && winner->stamp.step;
    struct turnout turnout = meetings_turnout(m);
    if (turnout.guests && !job_was_running)
        return true;
    if (gathering_is_complete(m))
        return false;
    if (job_was_running)
        return !stamp_equal(winner->stamp, m->position) && m->doubt_until_ms;
    if (turnout.has_met)
        return m->doubt_until_ms;
    return !gathering_may_start_incomplete(m);
}

static void stop_job(struct membership *m, const struct winner *winner) {
    struct error reason;
    if (winner->stamp.step)
        error_set(&reason, "stopped with step %" PRIu64 " in a checkpoint", winner->stamp.step);
    else
        error_set(&reason, "stopped with no step to keep");
    if (m->outcome == OUTCOME__FAILED)
        error_prefix(&reason, "%s", m->verdict.text);
    membership_end(m, m->outcome, reason.text);
}

static const Report *first_worker(const struct membership *m) {
    struct worker_cursor at = {0};
    return roster_next_worker(m, &at) ? at.worker : NULL;
}

/* Sets the winner aside from who does not belong. False if there is nothing more to decide now. */
static bool settle_roster(struct membership *m, struct winner *winner) {
    *winner = strays_dismiss_all(m);
    membership_apply_reload(m, winner->stamp.step + 1);
    if (absent_hosts_await_state(m, winner) || is_gathering(m, winner))
        return false;
    /* Going back costs steps, so first give those who may hold them a lease to return, and a
     * checkpoint the time to be written. */
    if (stamp_before(winner->stamp, m->position) &&
        ((m->doubt_until_ms && !m->ranks.is_complete) || checkpoint_in_progress(m)))
        return false;
    const Report *example = winner->holder ? winner->holder : first_worker(m);
    if (example && !m->model && !admission_adopt_model(m, example))
        return false;
    if (absent_hosts_await_members(m, winner))
        return false;
    if (admission_screen(m, winner))
        return settle_roster(m, winner);
    return true;
}

/* A plan with no step: audit the state, and put it in a checkpoint. */
static void try_to_rest(struct membership *m, const struct winner *winner,
                        const struct census *census) {
    if (!census->workers)
        pause_job(m, "no worker is left to finish the job");
    else if (!census->has_keeper)
        pause_job(m, "no host that holds the run directory can be reached");
    else if (!checkpoint_in_progress(m) && m->now_ms >= m->retry_checkpoint_ms)
        planner_announce(m, winner, true);
}

static void try_to_run(struct membership *m, const struct winner *winner,
                       const struct census *census) {
    if (census->workers < m->settings.workers.min)
        pause_job(m, "%" PRIu32 " of the %" PRIu64 " workers that workers.min asks for are here",
                  census->workers, m->settings.workers.min);
    else if (!census->holders && !census->has_keeper)
        pause_job(m, "no host that holds the run directory can be reached");
    else if (!model_has_values(m->model) || roster_buffers(m))
        planner_announce(m, winner, false);
}

/* Ends the job or the attempt if the state is saved, or cannot be. False if a plan can save it. */
static bool try_to_leave_attempt(struct membership *m, const struct winner *winner) {
    bool is_saved = winner->in_checkpoint || !winner->stamp.step;
    bool can_be_saved = checkpoint_is_enabled(m) &&
                        (ranks_can_step(m) || !stamp_equal(m->ranks.declined_state, winner->stamp));
    if (!is_saved && can_be_saved)
        return false;
    if (!is_saved && checkpoint_is_enabled(m) && ranks_may_reconnect(m))
        return true;
    struct error reason = m->verdict;
    if (!m->stopping) {
        if (checkpoint_is_enabled(m))
            admission_release_leavers(m);
        ranks_restart(m, m->ranks.resize_reason.text);
    } else if (!checkpoint_is_enabled(m)) {
        membership_end(m, OUTCOME__FAILED, reason.text);
    } else if (is_saved) {
        stop_job(m, winner);
    } else {
        const struct image_label *best = checkpoint_get_best(m);
        error_set(&reason,
                  "%s: %" PRIu64 " steps are lost, since the job cannot finish its iteration",
                  m->verdict.text, winner->stamp.step - (best ? best->stamp.step : 0));
        membership_end(m, OUTCOME__FAILED, reason.text);
    }
    return true;
}

/* A further step would not repair the storage, and would reset the count of failed writes. */
static bool should_retry_checkpoint(const struct membership *m, const struct winner *winner) {
    return m->stopping && m->failed_checkpoint_step == winner->stamp.step &&
           !stamp_equal(m->ranks.declined_state, winner->stamp);
}

static void try_to_plan_fixed_ranks(struct membership *m, const struct winner *winner) {
    bool must_leave = ranks_must_leave_attempt(m);
    if (must_leave && try_to_leave_attempt(m, winner))
        return;
    closing_reconsider(m, winner);
    partition_bench(m, winner);
    struct census census = take_census(m, winner);
    m->members = census.workers;
    if (!m->model)
        return;
    if (winner->stamp.step >= m->schedule.steps ||
        (must_leave && (!ranks_can_step(m) || should_retry_checkpoint(m, winner))))
        try_to_rest(m, winner, &census);
    else if (census.workers < m->ranks.world_size)
        pause_job(m, "%" PRIu32 " of %" PRIu32 " ranks can reach each other", census.workers,
                  m->ranks.world_size);
    else
        try_to_run(m, winner, &census);
}

void swap_try_to_finish(struct membership *m) {
    if (!roster_has_reported(m))
        return;
    if (m->boundary_swap.text[0]) {
        begin(m, m->boundary_swap.text);
        return;
    }
    if (!checkpoint_in_progress(m))
        checkpoint_drop_draft(m);
    for (size_t i = 0; i < m->peer_count; i++)
        m->peers[i]->benched = false;
    struct winner winner;
    if (!ranks_survey(m) || !settle_roster(m, &winner))
        return;
    if (m->ranks.is_fixed) {
        try_to_plan_fixed_ranks(m, &winner);
        return;
    }

    bool needs_no_holder = winner.in_checkpoint || !winner.stamp.step;
    if (m->stopping && needs_no_holder) {
        stop_job(m, &winner);
        return;
    }
    closing_reconsider(m, &winner);
    if (closing_adjourn(m, &winner))
        return;
    partition_bench(m, &winner);
    struct census census = take_census(m, &winner);
    bool is_safe = needs_no_holder || census.staying_holders;
    if (is_safe && admission_release_leavers(m)) {
        swap_try_to_finish(m);
        return;
    }

    m->members = census.workers;
    if (!m->model)
        pause_job(m, "no worker has come");
    else if (winner.holder && !census.holders && !winner.in_checkpoint)
        pause_job(m, "the workers that hold the latest state are cut off");
    else if (!is_safe || m->stopping || winner.stamp.step >= m->schedule.steps ||
             (census.has_keeper && checkpoint_must_come_first(m, winner.stamp)))
        try_to_rest(m, &winner, &census);
    else
        try_to_run(m, &winner, &census);
}
