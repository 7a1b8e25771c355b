/* A run's history in memory, with its older parts. */
#ifndef REKNIT_REPORT_TIMELINE_H
#define REKNIT_REPORT_TIMELINE_H

#include <jansson.h>
#include <stdint.h>

#include "common/base/error.h"

/* docs/run-directory.md says what each means. */
enum event_kind {
    EVENT_OTHER,
    EVENT_COMMIT,
    EVENT_RESUME,
    EVENT_SWAP,
    EVENT_PLAN,
    EVENT_TRANSFERRED,
    EVENT_LOST,
    EVENT_LEFT,
    EVENT_PAUSE,
    EVENT_CHECKPOINT,
    EVENT_DIVERGED,
    EVENT_DONE,
    EVENT_STOPPED,
    EVENT_FAILED,
};

/* A number that the line lacks is 0. */
struct event {
    enum event_kind kind;
    uint32_t tag;
    double time; /* Unix seconds; never before the last event's, even if the clock was set back */
    uint64_t step, generation;
    double metric; /* of a commit; NAN if it has none, or none that is finite */
    json_t *line;  /* NULL for a commit, as nearly every line is one */
};

struct timeline {
    struct event *events;
    size_t count, capacity;
    char *metric_name;    /* "loss", or else the first that was logged; NULL if none was */
    size_t damaged_lines; /* whole, but no event */
};

/* Reads the history once, and passes over a last line that is incomplete. A directory with no
 * history gives no events. Release the timeline whether or not this succeeds. */
bool timeline_load(struct timeline *timeline, const char *run_directory, struct error *error);
/* The same, with the commits thinned as thinning.h says. */
bool timeline_load_thinned(struct timeline *timeline, const char *run_directory, uint64_t stride,
                           struct error *error);
void timeline_release(struct timeline *timeline);

/* The index of the first event after this time, or `count`. */
size_t timeline_after(const struct timeline *timeline, double time);

/* A field of the event's line, or "". */
const char *event_text(const struct event *event, const char *field);

static inline bool event_ends_job(const struct event *event) {
    return event->kind == EVENT_DONE || event->kind == EVENT_STOPPED || event->kind == EVENT_FAILED;
}

#endif
