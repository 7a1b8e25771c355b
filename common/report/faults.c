/* What happened to the job: faults or interruptions, swaps, and other lines worth a mark. */
#include <math.h>
#include <stdlib.h>

#include "common/base/basics.h"
#include "common/report/parts.h"
#include "common/report/report.h"

enum { MAX_FAULTS = 2000, MAX_SWAPS = 4000, MAX_MARKS = 1000 };

/* Takes the list. */
static json_t *selection(json_t *shown, size_t count) {
    return json_pack("{so sI}", "shown", shown, "count", (json_int_t)count);
}

/* ---- Faults */

static json_t *drill_faults(const struct timeline *run, const json_t *verdict) {
    static const char *const times[] = {"time", "end_time"};
    const json_t *given = json_object_get(verdict, "faults");
    json_t *faults = json_is_array(given) ? json_deep_copy(given) : json_array();
    for (size_t i = 0; i < json_array_size(faults); i++)
        for (size_t j = 0; j < COUNT_OF(times); j++) {
            json_t *fault = json_array_get(faults, i), *time = json_object_get(fault, times[j]);
            if (json_is_number(time))
                json_object_set_new(fault, times[j],
                                    json_real(page_time(run, json_number_value(time))));
        }
    return faults;
}

/* A new membership cannot know why it was started, but its numbers jump. */
static const char *reason_for(const struct event *swap, const struct event *last_commit) {
    return swap->generation == last_commit->generation + 1 ? event_text(swap, "reason")
                                                           : "membership was replaced";
}

/* With no drill to say when a fault struck, an interruption counts from the last commit. */
static json_t *interruptions(const struct timeline *run) {
    json_t *faults = json_array();
    const struct event *commit = NULL;
    for (size_t i = 0; i < run->count; i++) {
        const struct event *event = &run->events[i];
        if (event->kind == EVENT_SWAP && commit)
            json_array_append_new(
                faults, json_pack("{sf ss sI so?}", "time", page_time(run, commit->time), "reason",
                                  reason_for(event, commit), "step", (json_int_t)commit->step + 1,
                                  "recovery", recovery_split(run, commit->time, INFINITY)));
        if (event->kind == EVENT_COMMIT)
            commit = event;
        else if (event->kind == EVENT_SWAP || event_ends_job(event))
            commit = NULL;
    }
    return faults;
}

struct rank {
    double concern;
    size_t index;
};

static double concern_of(const json_t *fault) {
    if (!json_is_number(json_object_get(fault, "time")))
        return INFINITY; /* it never fired */
    return json_number_value(json_object_get(json_object_get(fault, "recovery"), "total_ms"));
}

static int earliest_first(const void *a, const void *b) {
    const struct rank *left = a, *right = b;
    return (left->index > right->index) - (left->index < right->index);
}

static int worst_first(const void *a, const void *b) {
    const struct rank *left = a, *right = b;
    if (left->concern == right->concern)
        return earliest_first(a, b);
    return left->concern > right->concern ? -1 : 1;
}

json_t *report_faults(const struct timeline *run, const json_t *verdict) {
    json_t *faults = verdict ? drill_faults(run, verdict) : interruptions(run);
    size_t count = json_array_size(faults), kept = MIN(count, MAX_FAULTS);
    struct rank *ranks = allocate(count + 1, sizeof *ranks);
    for (size_t i = 0; i < count; i++)
        ranks[i] = (struct rank){concern_of(json_array_get(faults, i)), i};
    qsort(ranks, count, sizeof *ranks, worst_first);
    qsort(ranks, kept, sizeof *ranks, earliest_first);
    json_t *shown = json_array();
    for (size_t i = 0; i < kept; i++)
        json_array_append(shown, json_array_get(faults, ranks[i].index));
    free(ranks);
    json_decref(faults);
    return selection(shown, count);
}

/* ---- Lines of the history */

static bool is_swap(const struct event *event) {
    return event->kind == EVENT_SWAP;
}

static bool is_mark(const struct event *event) {
    return event->kind == EVENT_CHECKPOINT || event->kind == EVENT_RESUME ||
           event->kind == EVENT_DIVERGED;
}

/* Of too many, every so many counted from the last, which tells how the job ended. */
static json_t *sample_lines(const struct timeline *run, bool (*is_wanted)(const struct event *),
                            size_t limit) {
    size_t count = 0;
    for (size_t i = 0; i < run->count; i++)
        count += is_wanted(&run->events[i]);
    json_t *shown = json_array();
    for (size_t i = 0, left = count; left; i++) {
        const struct event *event = &run->events[i];
        if (!is_wanted(event) || --left % divide_up(count, limit) != 0)
            continue;
        json_t *line = json_copy(event->line);
        json_object_set_new(line, "time", json_real(page_time(run, event->time)));
        json_array_append_new(shown, line);
    }
    return selection(shown, count);
}

json_t *report_swaps(const struct timeline *run) {
    return sample_lines(run, is_swap, MAX_SWAPS);
}

json_t *report_marks(const struct timeline *run) {
    return sample_lines(run, is_mark, MAX_MARKS);
}
