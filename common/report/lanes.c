/* What each process was doing when, as far as membership's history tells. */
#include <stdlib.h>
#include <string.h>

#include "common/base/basics.h"
#include "common/report/parts.h"

#define HOST_PREFIX "host-"
#define WORKER_PREFIX "worker-"

enum { MAX_PROCESSES = 300, MAX_CHANGES = 48000 };

/* Where changes are too close to keep them all, the last in this order is shown. */
enum state { ABSENT, MEMBER, LEFT, UNKNOWN, JOINING, SWAPPING, BENCHED, PAUSED, GONE };
static const char *const state_names[] = {"absent",   "member",  "left",   "unknown", "joining",
                                          "swapping", "benched", "paused", "gone"};

struct change {
    double time;
    enum state state;
};

struct lane {
    const char *name; /* lent by the timeline */
    struct change *changes;
    size_t count, capacity;
    const struct event *plan; /* the last that listed it */
};

struct lanes {
    const struct timeline *run;
    struct lane job, membership, buffers;
    struct lane *processes; /* hosts and workers */
    size_t count, capacity;
    json_t *index_by_name;
    const struct event *plan, *last_swap, *last_commit;
    size_t joiners;
    /* Since the last commit: */
    const struct event *first_swap;
    bool membership_is_new;
};

static enum state state_of(const struct lane *lane) {
    return lane->count ? lane->changes[lane->count - 1].state : ABSENT;
}

static bool is_present(const struct lane *lane) {
    enum state state = state_of(lane);
    return state != ABSENT && state != LEFT && state != GONE;
}

static void enter(struct lane *lane, enum state state, const struct event *event) {
    if (state == state_of(lane))
        return;
    lane->changes = reserve(lane->changes, &lane->capacity, lane->count + 1, sizeof *lane->changes);
    lane->changes[lane->count++] = (struct change){event->time, state};
}

/* Valid until the next call. */
static struct lane *lane_named(struct lanes *lanes, const char *name) {
    if (strcmp(name, lanes->buffers.name) == 0)
        return &lanes->buffers;
    const json_t *index = json_object_get(lanes->index_by_name, name);
    if (index)
        return &lanes->processes[json_integer_value(index)];
    json_object_set_new(lanes->index_by_name, name, json_integer(lanes->count));
    lanes->processes =
        reserve(lanes->processes, &lanes->capacity, lanes->count + 1, sizeof *lanes->processes);
    lanes->processes[lanes->count].name = name;
    return &lanes->processes[lanes->count++];
}

/* NULL beyond the end of the plan's list. */
static struct lane *listed(struct lanes *lanes, const struct event *plan, const char *list,
                           size_t index) {
    const char *name = json_string_value(json_array_get(json_object_get(plan->line, list), index));
    return name ? lane_named(lanes, name) : NULL;
}

static const char *after_prefix(const char *name, const char *prefix) {
    return strncmp(name, prefix, strlen(prefix)) == 0 ? name + strlen(prefix) : NULL;
}

/* A plan does not list the workers of a benched host, but worker-H-I belongs to host-H. */
static bool sits_out(const struct lanes *lanes, const struct lane *worker) {
    const char *label = after_prefix(worker->name, WORKER_PREFIX);
    const char *dash = label ? strrchr(label, '-') : NULL;
    if (!dash)
        return false;
    char host[NAME_BYTES];
    snprintf(host, sizeof host, HOST_PREFIX "%.*s", (int)(dash - label), label);
    const json_t *index = json_object_get(lanes->index_by_name, host);
    return index && state_of(&lanes->processes[json_integer_value(index)]) == BENCHED;
}

static void take_plan(struct lanes *lanes, const struct event *plan) {
    static const struct {
        const char *list;
        enum state state;
    } lists[] = {
        {"joiners", JOINING}, {"workers", MEMBER}, {"hosts", MEMBER}, {"benched", BENCHED}};
    struct lane *lane;
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        for (size_t j = 0; (lane = listed(lanes, plan, lists[i].list, j)); j++) {
            if (lane->plan != plan)
                enter(lane, lists[i].state, plan);
            lane->plan = plan;
        }
    for (size_t i = 0; i < lanes->count; i++) {
        lane = &lanes->processes[i];
        if (lane->plan != plan && is_present(lane))
            enter(lane, sits_out(lanes, lane) ? BENCHED : GONE, plan);
    }
    lanes->plan = plan;
    lanes->joiners = json_array_size(json_object_get(plan->line, "joiners"));
    enter(&lanes->job, MEMBER, plan);
    enter(&lanes->buffers, MEMBER, plan);
}

static void end_joining(struct lanes *lanes, const struct event *event) {
    struct lane *lane;
    for (size_t i = 0; (lane = listed(lanes, lanes->plan, "joiners", i)); i++)
        if (state_of(lane) == JOINING)
            enter(lane, MEMBER, event);
    lanes->joiners = 0;
}

/* Its death leaves no line, so it counts as gone from its last until its successor's first. */
static void restart_membership(struct lanes *lanes, const struct event *first_swap) {
    enter(&lanes->membership, GONE, first_swap - 1);
    enter(&lanes->membership, MEMBER, first_swap);
    lanes->membership_is_new = true;
}

/* Whatever killed membership may have killed the others too, and nobody was there to say. */
static void lose_track(struct lanes *lanes, const struct event *last_line) {
    if (is_present(&lanes->buffers))
        enter(&lanes->buffers, UNKNOWN, last_line);
    for (size_t i = 0; i < lanes->count; i++)
        if (is_present(&lanes->processes[i]))
            enter(&lanes->processes[i], UNKNOWN, last_line);
}

/* A jump in the numbers shows even a membership that died before it could commit under its tag. */
static void take_swap(struct lanes *lanes, const struct event *swap) {
    if (state_of(&lanes->membership) == MEMBER &&
        swap->generation != lanes->last_swap->generation + 1) {
        restart_membership(lanes, swap);
        lose_track(lanes, swap - 1);
    }
    enter(&lanes->membership, MEMBER, swap);
    enter(&lanes->job, SWAPPING, swap);
    lanes->last_swap = swap;
    lanes->first_swap = lanes->first_swap ? lanes->first_swap : swap;
}

static void take_commit(struct lanes *lanes, const struct event *commit) {
    if (lanes->last_commit && commit->tag != lanes->last_commit->tag && lanes->first_swap &&
        !lanes->membership_is_new)
        restart_membership(lanes, lanes->first_swap);
    if (lanes->joiners)
        end_joining(lanes, commit);
    lanes->last_commit = commit;
    lanes->first_swap = NULL;
    lanes->membership_is_new = false;
}

static void take_end(struct lanes *lanes, const struct event *end) {
    enter(&lanes->job, ABSENT, end);
    enter(&lanes->membership, ABSENT, end);
    enter(&lanes->buffers, ABSENT, end);
    for (size_t i = 0; i < lanes->count; i++)
        enter(&lanes->processes[i], ABSENT, end);
    lanes->membership_is_new = true;
}

static void take_event(struct lanes *lanes, const struct event *event) {
    if (event->kind == EVENT_COMMIT)
        take_commit(lanes, event);
    else if (event->kind == EVENT_SWAP)
        take_swap(lanes, event);
    else if (event->kind == EVENT_PLAN)
        take_plan(lanes, event);
    else if (event->kind == EVENT_PAUSE)
        enter(&lanes->job, PAUSED, event);
    else if ((event->kind == EVENT_LOST || event->kind == EVENT_LEFT) && *event_text(event, "name"))
        enter(lane_named(lanes, event_text(event, "name")), event->kind == EVENT_LOST ? GONE : LEFT,
              event);
    else if (event->kind == EVENT_TRANSFERRED && lanes->joiners &&
             event->generation == lanes->plan->generation && --lanes->joiners == 0)
        end_joining(lanes, event);
    else if (event_ends_job(event))
        take_end(lanes, event);
}

/* ---- For the page */

static void append_change(json_t *changes, const struct timeline *run, struct change change) {
    json_array_append_new(changes, json_pack("[fi]", page_time(run, change.time), change.state));
}

/* Of too many changes, each slice of time keeps its worst state and its last. */
static json_t *changes_as_json(const struct lane *lane, const struct timeline *run, size_t limit) {
    json_t *changes = json_array();
    const struct change *all = lane->changes;
    double slice_seconds =
        lane->count > limit ? 2 * (all[lane->count - 1].time - all[0].time) / limit : -1;
    for (size_t first = 0, last = 0; first < lane->count; first = ++last) {
        struct change worst = all[first];
        while (last + 1 < lane->count && all[last + 1].time - worst.time <= slice_seconds) {
            last++;
            worst.state = MAX(worst.state, all[last].state);
        }
        append_change(changes, run, worst);
        if (all[last].state != worst.state)
            append_change(changes, run, all[last]);
    }
    return changes;
}

static int busiest_first(const void *a, const void *b) {
    const struct lane *left = a, *right = b;
    if (left->count == right->count)
        return strverscmp(left->name, right->name);
    return left->count > right->count ? -1 : 1;
}

static const char *label_of(const struct lane *lane) {
    const char *label = after_prefix(lane->name, HOST_PREFIX);
    label = label ? label : after_prefix(lane->name, WORKER_PREFIX);
    return label ? label : lane->name;
}

static int workers_after_their_host(const void *a, const void *b) {
    return strverscmp(label_of(a), label_of(b));
}

static json_t *lanes_as_json(struct lanes *lanes) {
    size_t shown = MIN(lanes->count, MAX_PROCESSES);
    if (shown) {
        qsort(lanes->processes, lanes->count, sizeof *lanes->processes, busiest_first);
        qsort(lanes->processes, shown, sizeof *lanes->processes, workers_after_their_host);
    }
    const struct lane *services[] = {&lanes->membership, &lanes->buffers};
    size_t total = COUNT_OF(services) + shown;
    json_t *processes = json_array(), *states = json_array();
    for (size_t i = 0; i < total; i++) {
        const struct lane *lane =
            i < COUNT_OF(services) ? services[i] : &lanes->processes[i - COUNT_OF(services)];
        json_array_append_new(processes,
                              json_pack("{ss so}", "name", lane->name, "changes",
                                        changes_as_json(lane, lanes->run, MAX_CHANGES / total)));
    }
    for (size_t i = 0; i < COUNT_OF(state_names); i++)
        json_array_append_new(states, json_string(state_names[i]));
    return json_pack("{so so so sI}", "states", states, "job",
                     changes_as_json(&lanes->job, lanes->run, MAX_CHANGES / 4), "processes",
                     processes, "count", (json_int_t)(COUNT_OF(services) + lanes->count));
}

json_t *report_lanes(const struct timeline *run) {
    struct lanes lanes = {.run = run,
                          .membership.name = "membership",
                          .buffers.name = "buffers",
                          .index_by_name = json_object()};
    for (size_t i = 0; i < run->count; i++)
        take_event(&lanes, &run->events[i]);
    json_t *result = lanes_as_json(&lanes);

    for (size_t i = 0; i < lanes.count; i++)
        free(lanes.processes[i].changes);
    free(lanes.processes);
    free(lanes.job.changes);
    free(lanes.membership.changes);
    free(lanes.buffers.changes);
    json_decref(lanes.index_by_name);
    return result;
}
