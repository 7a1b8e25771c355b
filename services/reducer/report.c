/* A host's answer to a swap. */
#include <stdlib.h>

#include "services/reducer/internal.h"

static bool has_reported(const struct worker *worker) {
    return worker->report && !worker->dismissed;
}

static bool is_first_with_its_model(const struct reducer *r, size_t index) {
    for (size_t i = 0; i < index; i++)
        if (has_reported(r->workers[i]) && !r->workers[i]->report->is_guest &&
            r->workers[i]->model_digest == r->workers[index]->model_digest)
            return false;
    return true;
}

void report_if_complete(struct reducer *r) {
    if (r->stage != REPORTING || r->ended)
        return;
    for (size_t i = 0; i < r->worker_count; i++)
        if (r->workers[i]->asked && !r->workers[i]->report)
            return;

    Report *workers[MAX_WORKERS_PER_HOST], *guests[MAX_WORKERS_PER_HOST];
    Model *models[MAX_WORKERS_PER_HOST];

    bool has_bad_checkpoint = r->bad_checkpoint_cause.text[0];
    HostReport *report = PART(
        HostReport, host_report, .workers = workers, .guests = guests, .models = models,
        .crashes = r->crashes, .n_crashes = r->crash_count, .model_digest = r->model_digest,
        .settings = r->own_settings, .leaving = r->draining, .saving = r->saves > 0,
        .plans = r->plans, .bad_image = has_bad_checkpoint ? STAMP_PART(r->bad_checkpoint) : NULL,
        .bad_image_cause = r->bad_checkpoint_cause.text);
    for (size_t i = 0; i < r->worker_count; i++) {
        struct worker *worker = r->workers[i];
        if (!has_reported(worker))
            continue;
        worker->report->leaving |= r->draining;
        if (worker->report->is_guest) {
            guests[report->n_guests++] = worker->report;
            continue;
        }
        workers[report->n_workers++] = worker->report;
        if (worker->model_digest != r->known_model_digest && is_first_with_its_model(r, i))
            models[report->n_models++] = worker->card->model;
    }

    reducer_send_up(r, WIRE(HOST_REPORT, host_report, report, r->generation, 0));
    r->stage = AWAITING_PLAN;
    workers_forget_crashes(r);
    r->bad_checkpoint_cause.text[0] = '\0';
}
