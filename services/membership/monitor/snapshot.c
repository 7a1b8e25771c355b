#include "services/membership/monitor/snapshot.h"

#include <math.h>
#include <string.h>

#include "common/io/status_file.h"
#include "common/model/model.h"
#include "common/report/text.h"
#include "services/membership/internal.h"

static json_t *text(const char *bytes) {
    return report_text(bytes, strlen(bytes));
}

static json_t *count(uint64_t number) {
    return json_integer((json_int_t)MIN(number, INT64_MAX));
}

static const char *state_name(const struct membership *m) {
    if (m->phase == ENDED)
        return m->outcome == OUTCOME__FINISHED  ? "finished"
               : m->outcome == OUTCOME__STOPPED ? "stopped"
                                                : "failed";
    if (m->checkpoint_stall.reason.text[0])
        return "stalled";
    if (m->is_adjourned)
        return "finishing";
    if (m->phase != SWAPPING)
        return "training";
    return m->pause.text[0] ? "paused" : m->has_planned ? "swapping" : "starting";
}

static json_t *describe_hosts(const struct membership *m, const struct tally *tally) {
    json_t *hosts = json_array();
    for (size_t i = 0; i < m->peer_count; i++) {
        const struct peer *peer = m->peers[i];
        const struct host_load *measured = tally_load(tally, peer->card->id);
        if (!peer->card->is_buffers)
            json_array_append_new(
                hosts,
                json_pack("{so sb so so}", "name", text(peer->card->name), "benched", peer->benched,
                          "sent_bytes", count(measured ? measured->load->sent_bytes : 0),
                          "received_bytes", count(measured ? measured->load->received_bytes : 0)));
    }
    return hosts;
}

/* NULL until its host has measured it in this generation. */
static const Timing *timing_of(const struct membership *m, const struct tally *tally,
                               const struct worker_cursor *at) {
    const struct host_load *measured = tally_load(tally, at->host->card->id);
    if (!measured || measured->generation != m->generation)
        return NULL;
    for (size_t i = 0; i < measured->load->n_timings; i++) {
        const Timing *timing = measured->load->timings[i];
        if (timing->worker == at->worker->id && isfinite(timing->step_ms) && timing->step_ms >= 0)
            return timing;
    }
    return NULL;
}

/* A spare computes nothing, so it sets no pace. */
static double fastest_step_ms(const struct membership *m, const struct tally *tally) {
    double fastest_ms = INFINITY;
    for (struct worker_cursor at = {0}; roster_next_worker(m, &at);) {
        const Timing *timing = timing_of(m, tally, &at);
        if (timing && timing->shares)
            fastest_ms = MIN(fastest_ms, timing->step_ms);
    }
    return fastest_ms;
}

static json_t *describe_workers(const struct membership *m, const struct tally *tally) {
    double fastest_ms = fastest_step_ms(m, tally);
    json_t *workers = json_array();
    for (struct worker_cursor at = {0}; roster_next_worker(m, &at);) {
        const Timing *timing = timing_of(m, tally, &at);
        json_t *worker =
            json_pack("{so so}", "name", text(at.worker->name), "host", text(at.host->card->name));
        if (timing)
            json_object_update_new(worker, json_pack("{so sf sf}", "shares", count(timing->shares),
                                                     "step_ms", timing->step_ms, "lag_ms",
                                                     MAX(timing->step_ms - fastest_ms, 0)));
        json_array_append_new(workers, worker);
    }
    return workers;
}

static json_t *describe_totals(const struct tally *tally, uint64_t step_bytes) {
    return json_pack("{so so so so so so sf}", "commits", count(tally->last.commits), "swaps",
                     count(tally->swaps), "recoveries", count(tally->recoveries), "recovery_ms",
                     count(tally->recovery_ms), "steps_lost", count(tally->steps_lost),
                     "checkpoint_failures", count(tally->checkpoint_failures), "reduced_bytes",
                     (double)tally->last.commits * (double)step_bytes);
}

json_t *snapshot_take(const struct membership *m, const struct tally *tally, const char *url,
                      uint64_t now_ms, double unix_seconds) {
    const struct image_label *checkpoint = m->ports.best_checkpoint(m->ports.context);
    const char *stall_reason = m->checkpoint_stall.reason.text;
    const char *reason = m->phase == ENDED ? m->verdict.text
                         : *stall_reason   ? stall_reason
                                           : m->pause.text;
    double last_commit_time = unix_seconds - (double)(now_ms - tally->last.ms) / 1e3;
    uint64_t step_bytes = m->model ? model_gradient_bytes(m->model) : 0;
    const struct {
        const char *key;
        json_t *value; /* NULL for null */
    } fields[] = {
        {"format", count(STATUS_FORMAT)},
        {"release", text(REKNIT_RELEASE)},
        {"name", text(m->settings.name)},
        {"time", json_real(unix_seconds)},
        {"url", *url ? text(url) : NULL},
        {"state", text(state_name(m))},
        {"reason", *reason ? text(reason) : NULL},
        {"step", count(m->position.step)},
        {"steps", tally->steps ? count(tally->steps) : NULL},
        {"steps_per_second", json_real(tally_steps_per_second(tally, now_ms))},
        {"last_commit_time", tally->last.commits ? json_real(last_commit_time) : NULL},
        {"generation", count(generation_number(m->generation))},
        {"members", count(m->members)},
        {"checkpoint_step", checkpoint ? count(checkpoint->stamp.step) : NULL},
        {"checkpoint_error", json_incref(tally->checkpoint_error)},
        {"last_recovery_ms", tally->recoveries ? count(tally->last_recovery_ms) : NULL},
        {"gradient_bytes", count(step_bytes)},
        {"metrics",
         tally->metrics ? report_clean(tally->metrics, MAX_TENSOR_NAME_BYTES) : json_object()},
        {"totals", describe_totals(tally, step_bytes)},
        {"hosts", describe_hosts(m, tally)},
        {"workers", describe_workers(m, tally)},
    };
    json_t *status = json_object();
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        json_object_set_new(status, fields[i].key, fields[i].value ? fields[i].value : json_null());
    return status;
}
