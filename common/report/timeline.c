#include "common/report/timeline.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/basics.h"
#include "common/io/history_parts.h"
#include "common/report/text.h"

static enum event_kind kind_named(const char *name) {
    static const char *const names[] = {
        [EVENT_COMMIT] = "commit",
        [EVENT_RESUME] = "resume",
        [EVENT_SWAP] = "swap",
        [EVENT_PLAN] = "plan",
        [EVENT_TRANSFERRED] = "transferred",
        [EVENT_LOST] = "lost",
        [EVENT_LEFT] = "left",
        [EVENT_PAUSE] = "pause",
        [EVENT_CHECKPOINT] = "checkpoint",
        [EVENT_DIVERGED] = "diverged",
        [EVENT_DONE] = "done",
        [EVENT_STOPPED] = "stopped",
        [EVENT_FAILED] = "failed",
    };
    for (size_t kind = EVENT_COMMIT; kind < COUNT_OF(names); kind++)
        if (strcmp(name, names[kind]) == 0)
            return kind;
    return EVENT_OTHER;
}

static double read_metric(struct timeline *timeline, json_t *metrics) {
    if (!json_object_size(metrics))
        return NAN;
    if (!timeline->metric_name)
        timeline->metric_name = copy_text(json_object_get(metrics, "loss")
                                              ? "loss"
                                              : json_object_iter_key(json_object_iter(metrics)));
    const json_t *value = json_object_get(metrics, timeline->metric_name);
    return json_is_number(value) ? json_number_value(value) : NAN;
}

static uint64_t read_count(const json_t *line, const char *field) {
    return MAX(json_integer_value(json_object_get(line, field)), 0);
}

static void add_event(struct timeline *timeline, json_t *line) {
    const char *name = NULL;
    double time = 0;
    if (json_unpack(line, "{ss sF}", "event", &name, "time", &time) != 0) {
        timeline->damaged_lines++;
        return;
    }
    double latest = timeline->count ? timeline->events[timeline->count - 1].time : 0;
    struct event event = {
        .kind = kind_named(name),
        .time = MAX(time, latest),
        .step = read_count(line, "step"),
        .generation = read_count(line, "generation"),
        .tag = read_count(line, "tag"),
        .metric = read_metric(timeline, json_object_get(line, "metrics")),
    };
    if (event.kind != EVENT_COMMIT)
        event.line = json_incref(line);
    timeline->events =
        reserve(timeline->events, &timeline->capacity, timeline->count + 1, sizeof event);
    timeline->events[timeline->count++] = event;
}

/* A commit must not be lost to a metric whose name is not UTF-8. */
static json_t *parse_line(const char *text, size_t bytes) {
    json_t *line = json_loadb(text, bytes, 0, NULL);
    if (line)
        return line;
    json_t *mended = report_text(text, bytes);
    line = json_loads(json_string_value(mended), 0, NULL);
    json_decref(mended);
    return line;
}

static void take_line(void *timeline, const char *text, size_t bytes) {
    json_t *line = parse_line(text, bytes);
    add_event(timeline, line);
    json_decref(line);
}

bool timeline_load_thinned(struct timeline *timeline, const char *run_directory, uint64_t stride,
                           struct error *error) {
    *timeline = (struct timeline){0};
    return history_read(run_directory, stride, take_line, timeline, error);
}

bool timeline_load(struct timeline *timeline, const char *run_directory, struct error *error) {
    return timeline_load_thinned(timeline, run_directory, 1, error);
}

void timeline_release(struct timeline *timeline) {
    for (size_t i = 0; i < timeline->count; i++)
        json_decref(timeline->events[i].line);
    free(timeline->events);
    free(timeline->metric_name);
    *timeline = (struct timeline){0};
}

size_t timeline_after(const struct timeline *timeline, double time) {
    size_t low = 0, high = timeline->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (timeline->events[middle].time > time)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

const char *event_text(const struct event *event, const char *field) {
    const char *text = json_string_value(json_object_get(event->line, field));
    return text ? text : "";
}
