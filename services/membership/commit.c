/* The commit decision, and what ends a rest. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "services/membership/internal.h"

static bool has_members(const struct peer *peer) {
    return peer->planned && !peer->benched && peer->report && peer->report->n_workers;
}

void commit_await_step(struct membership *m) {
    settings_log_request_swap(m);
    m->hosts_awaited = 0;
    for (size_t i = 0; i < m->peer_count; i++) {
        m->peers[i]->awaited = m->phase == RUNNING && has_members(m->peers[i]);
        m->hosts_awaited += m->peers[i]->awaited;
    }
}

/* Most steps have the names of the one before, and then nothing is allocated. */
static void note_metrics(struct membership *m, const Prepared *prepared) {
    bool is_alike = m->metrics->n_metrics == prepared->n_metrics;
    for (size_t i = 0; is_alike && i < prepared->n_metrics; i++) {
        is_alike = strcmp(m->metrics->metrics[i]->name, prepared->metrics[i]->name) == 0;
        m->metrics->metrics[i]->value = prepared->metrics[i]->value;
    }
    if (is_alike)
        return;
    wire_free(m->metrics);
    m->metrics = wire_copy(prepared);
}

void commit_take_prepared(struct membership *m, struct peer *host, const Prepared *prepared) {
    host->awaited = false;
    if (prepared->requests_checkpoint)
        m->ranks.requested_checkpoint_step = m->position.step + 1;
    if (--m->hosts_awaited == 0)
        note_metrics(m, prepared);
    commit_if_ready(m);
}

static void note_recovery(struct membership *m) {
    uint64_t recovery_ms = m->now_ms - m->fault_ms;
    m->fault_ms = 0;
    membership_record(m, "recovered", "{sI sI}", "step", (json_int_t)m->position.step,
                      "recovery_ms", (json_int_t)recovery_ms);
    membership_notify(m, "step %" PRIu64 ": committed by %" PRIu32 " workers, %" PRIu64 " ms later",
                      m->position.step, m->members, recovery_ms);
}

static void commit(struct membership *m) {
    m->position = (struct stamp){m->generation, m->position.step + 1};
    /* The line comes first: a worker may apply only what a restarted membership would find. */
    m->ports.record_commit(m->ports.context, m->position, m->metrics);
    m->fruitless_groups = 0;
    m->joiners_await_export = false;

    /* Before a planned swap the workers rest, rather than begin a step that would be thrown away.
     */
    bool is_last = m->position.step == m->schedule.steps;
    bool ends_attempt = is_last || ranks_must_leave_attempt(m);
    bool swap_follows = m->boundary_swap.text[0] && !ends_attempt;
    bool rests = ends_attempt || (m->keeper && checkpoint_must_come_first(m, m->position));
    Order order =
        swap_follows ? *PART(Order, order, .rest = true) : safekeeping_order(m, rests, m->members);
    m->phase = order.rest ? RESTING : RUNNING;
    commit_await_step(m);
    for (size_t i = 0; i < m->peer_count; i++)
        if (m->peers[i]->planned && !m->peers[i]->card->is_buffers)
            membership_send(m, m->peers[i],
                            WIRE(COMMIT, commit, &order, m->generation, m->position.step));
    if (m->fault_ms)
        note_recovery(m);
    if (swap_follows)
        swap_request(m, URGENCY__AT_ONCE, "%s", m->boundary_swap.text);
}

void commit_finish_job(struct membership *m) {
    size_t concluded = m->last_word ? m->last_word->n_summary : 0;
    size_t evaluated = m->evaluation ? m->evaluation->n_summary : 0;
    Number **numbers = allocate(m->metrics->n_metrics + evaluated + concluded, sizeof *numbers);
    struct summary summary = {.steps = m->position.step,
                              .generations = m->plans,
                              .digest = m->digest,
                              .numbers = numbers};
    for (size_t i = 0; i < m->metrics->n_metrics; i++)
        numbers[summary.number_count++] = m->metrics->metrics[i];
    for (size_t i = 0; i < evaluated; i++)
        numbers[summary.number_count++] = m->evaluation->summary[i];
    for (size_t i = 0; i < concluded; i++)
        numbers[summary.number_count++] = m->last_word->summary[i];
    struct error error;
    bool written = m->ports.summarize(m->ports.context, &summary, &error);
    free(numbers);
    membership_end(m, written ? OUTCOME__FINISHED : OUTCOME__FAILED,
                   written ? "every step is committed" : error.text);
}

void commit_if_ready(struct membership *m) {
    if (m->audit.awaited)
        return;
    if (m->phase == RUNNING && !m->hosts_awaited) {
        /* A disk that cannot keep up slows the job, rather than have it skip checkpoints. */
        if (!checkpoint_in_progress(m) || !checkpoint_is_due(m, m->position.step + 1))
            commit(m);
    } else if (m->phase == RESTING && !checkpoint_in_progress(m) && !meetings_await_finish(m)) {
        bool is_over = m->position.step >= m->schedule.steps && m->evaluation &&
                       (checkpoint_holds(m, m->position) || !checkpoint_is_enabled(m));
        if (is_over)
            m->final_state = m->position;
        if (!is_over)
            swap_request(m, URGENCY__AT_ONCE, "the checkpoint has been attempted");
        else if (model_uses(m->model, FEATURE_EPILOGUE) && !m->last_word)
            swap_request(m, URGENCY__AT_ONCE, "training is over");
        else
            commit_finish_job(m);
    }
}
