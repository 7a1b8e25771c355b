/* Splits the time from a fault until the job gains a step, by what the history says it was doing.
 */
#include <math.h>

#include "common/report/report.h"

enum part { DETECT, SWAP, TRANSFER, REDO, PART_COUNT };

struct stopwatch {
    enum part part;
    double since, seconds[PART_COUNT];
    uint64_t generation; /* of the last plan */
    size_t joiners;      /* of that plan, that have yet to be handed the state */
};

static void switch_to(struct stopwatch *watch, enum part part, double time) {
    watch->seconds[watch->part] += time - watch->since;
    watch->since = time;
    watch->part = part;
}

static void follow(struct stopwatch *watch, const struct event *event) {
    if (event->kind == EVENT_SWAP) {
        switch_to(watch, SWAP, event->time);
    } else if (event->kind == EVENT_PLAN) {
        watch->generation = event->generation;
        watch->joiners = json_array_size(json_object_get(event->line, "joiners"));
        switch_to(watch, watch->joiners ? TRANSFER : REDO, event->time);
    } else if (event->kind == EVENT_COMMIT ||
               (event->kind == EVENT_TRANSFERRED && watch->part == TRANSFER &&
                event->generation == watch->generation && --watch->joiners == 0)) {
        switch_to(watch, REDO, event->time);
    }
}

/* The parts are whole microseconds, as the history's times are, so they add up to the total. */
static json_t *read_off(const struct stopwatch *watch) {
    double us[PART_COUNT], total_us = 0;
    for (int part = 0; part < PART_COUNT; part++)
        total_us += us[part] = round(watch->seconds[part] * 1e6);
    return json_pack("{sf sf sf sf sf}", "total_ms", total_us / 1e3, "detect_ms", us[DETECT] / 1e3,
                     "swap_ms", us[SWAP] / 1e3, "transfer_ms", us[TRANSFER] / 1e3, "redo_ms",
                     us[REDO] / 1e3);
}

/* Where the job stood before the event at `index`. */
static uint64_t look_back(const struct timeline *timeline, size_t index, bool *is_swapping) {
    bool is_known = false;
    *is_swapping = false;
    while (index--) {
        const struct event *event = &timeline->events[index];
        if (event->kind == EVENT_COMMIT)
            return event->step;
        if (!is_known && (event->kind == EVENT_SWAP || event->kind == EVENT_PLAN)) {
            is_known = true;
            *is_swapping = event->kind == EVENT_SWAP;
        }
    }
    return 0;
}

json_t *recovery_without_swap(const struct timeline *timeline, double fault_time, double end_time) {
    struct stopwatch watch = {.part = DETECT};
    double since = fault_time;
    for (size_t i = timeline_after(timeline, fault_time); i < timeline->count && since < end_time;
         i++)
        if (timeline->events[i].kind == EVENT_COMMIT) {
            watch.seconds[DETECT] = fmax(watch.seconds[DETECT], timeline->events[i].time - since);
            since = timeline->events[i].time;
        }
    return watch.seconds[DETECT] > 0 ? read_off(&watch) : NULL;
}

json_t *recovery_split(const struct timeline *timeline, double fault_time, double next_fault_time) {
    size_t first = timeline_after(timeline, fault_time);
    bool is_swapping, went_on = false;
    uint64_t step = look_back(timeline, first, &is_swapping);
    /* A swap in progress takes in a further loss without a line of its own. */
    struct stopwatch watch = {.part = is_swapping ? SWAP : DETECT, .since = fault_time};

    for (size_t i = first; i < timeline->count; i++) {
        const struct event *event = &timeline->events[i];
        bool is_noticed = watch.part != DETECT;
        if (!is_noticed && went_on && event->time >= next_fault_time)
            return NULL;
        if (!is_noticed && event->kind == EVENT_COMMIT) {
            /* Time in which the job still trained is not lost. */
            went_on = true;
            watch.since = event->time;
            step = event->step;
        } else if ((event->kind == EVENT_COMMIT && event->step > step) ||
                   (event->kind == EVENT_DONE && is_noticed)) {
            switch_to(&watch, REDO, event->time);
            return read_off(&watch);
        } else if (event_ends_job(event)) {
            return NULL;
        } else {
            follow(&watch, event);
        }
    }
    return NULL;
}
