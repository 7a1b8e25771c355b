#include "services/membership/monitor/tally.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    RATE_WINDOW_MS = 2500,
    MAX_METRICS = 1024,
    MAX_LOADS = 2 * MAX_HOSTS,
    FORGET_HOST_MS = 60000
};

void tally_release(struct tally *tally) {
    json_decref(tally->checkpoint_error);
    json_decref(tally->metrics);
    for (size_t i = 0; i < tally->load_count; i++)
        wire_free(tally->loads[i].load);
    free(tally->loads);
}

static void note_metric(json_t *metrics, const Number *metric) {
    json_t *known = json_object_get(metrics, metric->name);
    bool is_finite = isfinite(metric->value);
    if (is_finite && json_is_real(known))
        json_real_set(known, metric->value);
    else if (known || json_object_size(metrics) < MAX_METRICS)
        json_object_set_new(metrics, metric->name,
                            is_finite ? json_real(metric->value) : json_null());
}

void tally_commit(struct tally *tally, const Prepared *prepared, uint64_t now_ms) {
    tally->last = (struct commit_mark){tally->last.commits + 1, now_ms};
    if (tally->last.commits == 1) {
        tally->older = tally->newer = tally->last;
        tally->metrics = json_object();
    } else if (now_ms - tally->newer.ms >= RATE_WINDOW_MS) {
        tally->older = tally->newer;
        tally->newer = tally->last;
    }
    for (size_t i = 0; i < prepared->n_metrics; i++)
        note_metric(tally->metrics, prepared->metrics[i]);
}

double tally_steps_per_second(const struct tally *tally, uint64_t now_ms) {
    double steps = (double)(tally->last.commits - tally->older.commits);
    double span_ms = (double)(tally->last.ms - tally->older.ms);
    if (span_ms == 0)
        return 0;
    double overdue_ms = (double)(now_ms - tally->last.ms) - span_ms / steps;
    return 1e3 * steps / (span_ms + MAX(overdue_ms, 0));
}

void tally_event(struct tally *tally, const char *event, const json_t *fields) {
    tally->swaps += strcmp(event, "swap") == 0;
    bool is_checkpoint_failure = strcmp(event, "checkpoint_failed") == 0;
    tally->checkpoint_failures += is_checkpoint_failure;
    if (is_checkpoint_failure || strcmp(event, "checkpoint") == 0) {
        json_decref(tally->checkpoint_error);
        tally->checkpoint_error = json_incref(json_object_get(fields, "reason"));
    }
    if (strcmp(event, "recovered") == 0) {
        tally->last_recovery_ms = json_integer_value(json_object_get(fields, "recovery_ms"));
        tally->recovery_ms += tally->last_recovery_ms;
        tally->recoveries++;
    }
}

const struct host_load *tally_load(const struct tally *tally, uint64_t host) {
    for (size_t i = 0; i < tally->load_count; i++)
        if (tally->loads[i].host == host)
            return &tally->loads[i];
    return NULL;
}

/* A new host takes the place of one that has long been silent. NULL if there is no room. */
static struct host_load *place_for(struct tally *tally, uint64_t host, uint64_t now_ms) {
    struct host_load *vacant = NULL;
    for (size_t i = 0; i < tally->load_count; i++) {
        if (tally->loads[i].host == host)
            return &tally->loads[i];
        if (now_ms - tally->loads[i].heard_ms > FORGET_HOST_MS)
            vacant = &tally->loads[i];
    }
    if (vacant || tally->load_count == MAX_LOADS)
        return vacant;
    tally->loads =
        reserve(tally->loads, &tally->load_capacity, tally->load_count + 1, sizeof *tally->loads);
    return &tally->loads[tally->load_count++];
}

void tally_heartbeat(struct tally *tally, const Message *message, uint64_t now_ms) {
    const Heartbeat *heartbeat = message->heartbeat;
    struct host_load *place = heartbeat->load ? place_for(tally, heartbeat->id, now_ms) : NULL;
    if (!place)
        return;
    wire_free(place->load);
    *place =
        (struct host_load){heartbeat->id, message->generation, now_ms, wire_copy(heartbeat->load)};
}
