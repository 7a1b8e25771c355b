/* Which workers belong to the job. Turning one away never disturbs the others. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "services/membership/internal.h"

static const Model *find_model(const struct membership *m, uint64_t digest) {
    struct error ignored;
    for (size_t i = 0; i < m->peer_count; i++) {
        const HostReport *report = m->peers[i]->report;
        for (size_t j = 0; report && j < report->n_models; j++)
            if (model_check(report->models[j], &ignored) &&
                model_digest(report->models[j]) == digest)
                return report->models[j];
    }
    return NULL;
}

static bool model_fits_job(struct membership *m, const Model *model, struct error *error) {
    if (!model)
        return fail(error, "a reducer did not pass on its worker's model");
    if (!model_check_policies(model, &m->settings, error) ||
        !schedule_of_model(&m->schedule, &m->settings, model, error))
        return false;
    if (!checkpoint_is_enabled(m))
        return true;
    struct image_label ours = image_label_of(model, &m->schedule, m->position);
    if (!m->ports.checkpoints_agree(m->ports.context, &ours, error))
        return false;
    const struct image_label *best = m->ports.best_checkpoint(m->ports.context);
    if (best && best->stamp.step > m->schedule.steps)
        return fail(error,
                    "the run directory has a checkpoint of step %" PRIu64
                    ", and this job ends at step %" PRIu64,
                    best->stamp.step, m->schedule.steps);
    return true;
}

static bool is_same_data(uint64_t hash, uint64_t other_hash) {
    return !hash || !other_hash || hash == other_hash;
}

static bool adopt_checkpoint_data(struct membership *m, const Report *example,
                                  struct error *error) {
    const struct image_label *checkpoint = checkpoint_get_best(m);
    m->data_hash = checkpoint && m->settings.workers.check_data ? checkpoint->data_hash : 0;
    return !checkpoint || is_same_data(m->data_hash, example->data_hash) ||
           fail(error,
                "the checkpoint of step %" PRIu64 " was trained on other data than %s has; restore "
                "the data, use another run directory, or set workers.check_data to false",
                checkpoint->stamp.step, example->name);
}

bool admission_adopt_model(struct membership *m, const Report *example) {
    const Model *model = find_model(m, example->model_digest);
    struct error error;
    if (!model_fits_job(m, model, &error) || !adopt_checkpoint_data(m, example, &error)) {
        membership_end(m, OUTCOME__REFUSED, error.text);
        return false;
    }
    m->model = wire_copy(model);
    m->model_digest = example->model_digest;
    return true;
}

static bool worker_fits(struct membership *m, const Report *worker, struct error *error) {
    if (worker->model_digest != m->model_digest) {
        const Model *model = find_model(m, worker->model_digest);
        if (!model)
            return fail(error, "it has another model");
        model_explain_difference(m->model, model, error);
        return false;
    }
    char **compute = &m->compute[*worker->gpu != '\0'];
    if (!*compute)
        *compute = copy_text(worker->compute);
    if (strcmp(*compute, worker->compute) != 0)
        return fail(error,
                    "it computes with \"%s\" and the job with \"%s\", which gives other bits",
                    worker->compute, *compute);
    if (!m->data_hash)
        m->data_hash = worker->data_hash;
    return is_same_data(m->data_hash, worker->data_hash) ||
           fail(error, "its data set has other contents than the job's (workers.check_data)");
}

/* In per_worker mode the data and the loop are the trainer's own, and only it can bring them. */
static bool can_catch_up(const struct membership *m, const struct winner *winner,
                         const Report *worker, struct error *error) {
    bool is_at_the_start = !winner->stamp.step && !worker->is_mid_step;
    if (!m->schedule.is_per_worker || is_at_the_start || winner_held_by(winner, worker) ||
        model_uses(m->model, FEATURE_EXTRAS))
        return true;
    return fail(error,
                "the job is at step %" PRIu64 ", and its trainer cannot take over the optimiser "
                "and the loop's position. In PyTorch, add `loop = reknit.Loop(optimizer=optimizer, "
                "scheduler=scheduler)`, `for epoch in loop.epochs(n)` and `for batch in "
                "loop.batches(dataset, batch_size)`; in C, use REKNIT_EXTRAS%s",
                winner->stamp.step,
                winner->holder ? ""
                               : ". To start afresh, or from the script's own snapshot, use "
                                 "another run directory");
}

/* A trainer that loads its own data has a state that a joiner can take only between two steps. */
bool admission_defer_joiners(struct membership *m, const struct winner *winner) {
    uint32_t holders = 0;
    bool is_mid_step = false;
    for (struct worker_cursor at = {0}; m->schedule.is_per_worker && roster_next_worker(m, &at);)
        if (!at.host->benched && winner_held_by(winner, at.worker)) {
            holders++;
            is_mid_step |= at.worker->is_mid_step;
        }
    /* Even below workers.min: a trainer that waits at a meeting could never serve a joiner. */
    bool defers = (is_mid_step && !m->ranks.is_fixed) || (holders && m->last_word);
    bool any = false;
    for (struct worker_cursor at = {0}; defers && roster_next_worker(m, &at);)
        if (!at.host->benched && !winner_held_by(winner, at.worker)) {
            roster_omit_worker(&at);
            m->members--;
            any = true;
        }
    return any;
}

bool admission_screen(struct membership *m, const struct winner *winner) {
    struct error error;
    /* Those who hold the job's state set the standard, whoever reported first. */
    if (winner->holder)
        worker_fits(m, winner->holder, &error);
    bool any = false;
    for (struct worker_cursor at = {0}; roster_next_worker(m, &at);)
        if (!worker_fits(m, at.worker, &error) || !can_catch_up(m, winner, at.worker, &error)) {
            roster_dismiss_worker(m, &at, OUTCOME__REFUSED, error.text);
            any = true;
        }
    if (any || !m->export_failure.text[0])
        return any;

    /* The job could not go on while it waited for joiners that it cannot serve. */
    for (struct worker_cursor at = {0}; winner->holder && roster_next_worker(m, &at);)
        if (!winner_held_by(winner, at.worker)) {
            roster_dismiss_worker(m, &at, OUTCOME__REFUSED, m->export_failure.text);
            any = true;
        }
    m->export_failure.text[0] = '\0';
    return any;
}

bool admission_release_leavers(struct membership *m) {
    bool any = false;
    for (struct worker_cursor at = {0}; roster_next_worker(m, &at);)
        if (at.worker->leaving) {
            roster_dismiss_worker(m, &at, OUTCOME__STOPPED, "has left");
            any = true;
        }
    for (size_t i = m->peer_count; i-- > 0;)
        if (m->peers[i]->report && m->peers[i]->report->leaving) {
            roster_dismiss_host(m, m->peers[i], OUTCOME__STOPPED, "has drained");
            any = true;
        }
    return any;
}
