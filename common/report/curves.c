/* What the commits say: progress, the metric and the pace. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/basics.h"
#include "common/report/parts.h"

enum { CURVE_SLICES = 1500 };

struct point {
    double x, y;
};

struct curve {
    struct point *points;
    size_t count;
};

static struct curve curve_with_room_for(const struct timeline *timeline) {
    return (struct curve){.points = allocate(timeline->count + 1, sizeof(struct point))};
}

static void append_point(json_t *points, struct point point) {
    if (isfinite(point.y))
        json_array_append_new(points, json_pack("[ff]", point.x, point.y));
}

/* Keeps the lowest and highest points and those around the widest gap, so that neither a spike
 * nor a stall is lost. */
static void append_slice(json_t *kept, struct curve curve, size_t first, size_t end) {
    const struct point *all = curve.points;
    size_t lowest = first, highest = first, before_gap = first;
    for (size_t i = first; i < end; i++) {
        if (all[i].y < all[lowest].y || isnan(all[lowest].y))
            lowest = i;
        if (all[i].y >= all[highest].y || isnan(all[highest].y))
            highest = i;
        if (i + 1 < end && all[i + 1].x - all[i].x > all[before_gap + 1].x - all[before_gap].x)
            before_gap = i;
    }
    for (size_t i = first; i < end; i++)
        if (i == lowest || i == highest || i == before_gap || i == before_gap + 1 || i == 0 ||
            i + 1 == curve.count)
            append_point(kept, all[i]);
}

static json_t *curve_as_json(struct curve curve) {
    json_t *kept = json_array();
    size_t slice = divide_up(curve.count, CURVE_SLICES);
    for (size_t first = 0; first < curve.count; first += slice)
        append_slice(kept, curve, first, MIN(first + slice, curve.count));
    return kept;
}

json_t *report_progress(const struct timeline *run) {
    struct curve curve = curve_with_room_for(run);
    for (const struct event *event = run->events; event != run->events + run->count; event++)
        if (event->kind == EVENT_COMMIT || event->kind == EVENT_RESUME)
            curve.points[curve.count++] = (struct point){page_time(run, event->time), event->step};
    json_t *points = curve_as_json(curve);
    free(curve.points);
    return points;
}

/* In order of step, without the commits that a fall back to a checkpoint has undone. */
static struct curve metric_by_step(const struct timeline *timeline) {
    struct curve curve = curve_with_room_for(timeline);
    for (size_t i = 0; i < timeline->count; i++) {
        const struct event *event = &timeline->events[i];
        if (event->kind != EVENT_COMMIT)
            continue;
        while (curve.count && curve.points[curve.count - 1].x >= event->step)
            curve.count--;
        curve.points[curve.count++] = (struct point){event->step, event->metric};
    }
    return curve;
}

/* Among the steps that both have. 0 if there is none. */
static json_int_t first_difference(struct curve ours, struct curve theirs) {
    for (size_t i = 0, j = 0; i < ours.count && j < theirs.count;) {
        struct point a = ours.points[i], b = theirs.points[j];
        if (a.x == b.x && a.y != b.y && !(isnan(a.y) && isnan(b.y)))
            return a.x;
        i += a.x <= b.x;
        j += b.x <= a.x;
    }
    return 0;
}

json_t *report_metric(const struct timeline *run, const struct timeline *reference) {
    if (!run->metric_name)
        return NULL;
    bool is_comparable =
        reference->metric_name && strcmp(run->metric_name, reference->metric_name) == 0;
    struct curve ours = metric_by_step(run);
    struct curve theirs = is_comparable ? metric_by_step(reference) : (struct curve){0};
    json_int_t not_finite = 0;
    for (size_t i = 0; i < ours.count; i++)
        not_finite += !isfinite(ours.points[i].y);
    json_t *metric =
        json_pack("{ss so so sI sI}", "name", run->metric_name, "run", curve_as_json(ours),
                  "reference", curve_as_json(theirs), "first_difference",
                  first_difference(ours, theirs), "not_finite", not_finite);
    free(ours.points);
    free(theirs.points);
    return metric;
}

json_t *report_pace(const struct timeline *run) {
    double seconds = 0, steps_gained = 0, usual_seconds = 0, usual_steps = 0, usual_lines = 0;
    const struct event *previous = NULL;
    for (size_t i = 0; i < run->count; i++) {
        const struct event *event = &run->events[i];
        if (event_ends_job(event))
            previous = NULL;
        if (event->kind != EVENT_COMMIT)
            continue;
        if (previous) {
            seconds += event->time - previous->time;
            steps_gained += (double)event->step - (double)previous->step;
        }
        if (previous && previous->generation == event->generation) {
            usual_seconds += event->time - previous->time;
            usual_steps += (double)event->step - (double)previous->step;
            usual_lines++;
        }
        previous = event;
    }
    if (usual_seconds <= 0 || usual_steps <= 0)
        return json_pack("{sn sn}", "usual_step_ms", "goodput");
    double step_seconds = usual_seconds / usual_steps;
    return json_pack("{sf sf sf}", "thinned_commits", MAX(usual_steps - usual_lines, 0),
                     "usual_step_ms", 1e3 * step_seconds, "goodput",
                     MIN(MAX(steps_gained, 0) * step_seconds / seconds, 1));
}
