/* The pieces of a report. Each result is new, and its size is bounded whatever the history's. */
#ifndef REKNIT_REPORT_PARTS_H
#define REKNIT_REPORT_PARTS_H

#include <stdio.h>

#include "common/report/timeline.h"

/* The page's times are seconds since the history's first line. */
static inline double page_time(const struct timeline *run, double unix_seconds) {
    return run->count ? unix_seconds - run->events[0].time : 0;
}

/* lanes.c: {states, job, processes: [{name, changes}], count}. Changes are [time, state]. */
json_t *report_lanes(const struct timeline *run);

/* curves.c. A curve is a list of [x, y]. */
json_t *report_progress(const struct timeline *run); /* the step, by time */
/* {name, run, reference, first_difference, not_finite} with curves by step; NULL with no metric. */
json_t *report_metric(const struct timeline *run, const struct timeline *reference);
/* {usual_step_ms, goodput}, which are null until two steps have been committed in a row; then
 * also thinned_commits, the number that lie between those on record. */
json_t *report_pace(const struct timeline *run);

/* faults.c: {shown, count}, of the verdict's faults or else of the run's interruptions. */
json_t *report_faults(const struct timeline *run, const json_t *verdict);
/* {shown, count} of the swaps, and of the other lines that are worth a mark. */
json_t *report_swaps(const struct timeline *run);
json_t *report_marks(const struct timeline *run);

/* junit.c. The verdict has been through report_clean. */
void report_print_junit(FILE *out, const json_t *verdict);

#endif
