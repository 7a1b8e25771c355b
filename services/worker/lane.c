/* The caller's side of the lane. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/thread.h"
#include "common/io/clock.h"
#include "services/worker/lane_private.h"

static_assert((int)LANE_ID_BYTES == (int)COLLECTIVE_ID_BYTES, "an id travels as it is");

enum { PAGE_BYTES = 4096, NS_PER_MS = 1000000, NS_PER_SECOND = 1000000000 };

struct timespec lane_time_after(uint64_t delay_ns) {
    uint64_t time_ns = clock_ns() + delay_ns;
    return (struct timespec){(time_t)(time_ns / NS_PER_SECOND), (long)(time_ns % NS_PER_SECOND)};
}

void lane_post(struct lane *lane, const struct lane_event *event) {
    lane->generation.events[event->kind] = *event;
    lane->generation.posted[event->kind] = true;
}

void lane_expect_abort(struct lane *lane) {
    if (!lane->abort_deadline_ms)
        lane->abort_deadline_ms = clock_ms() + lane->setup.timeout_ms;
}

static void unlock_and_signal(struct lane *lane) {
    pthread_cond_signal(&lane->changed);
    pthread_mutex_unlock(&lane->lock);
}

static bool pin_machines(struct lane *lane, struct error *error) {
    struct device *device = lane->setup.device;
    size_t bytes = round_up(LANE_MAX_RANKS * sizeof *lane->machines, PAGE_BYTES);
    uint64_t *machines = aligned_alloc(PAGE_BYTES, bytes);
    if (!machines)
        return fail_errno(error, "cannot allocate %zu bytes", bytes);
    if (!device->ops->pin(device, machines, bytes, error)) {
        free(machines);
        return false;
    }
    lane->machines = machines;
    return true;
}

static bool acquire(struct lane *lane, struct error *error) {
    struct device *device = lane->setup.device;
    lane->collectives = device->ops->collectives(device, error);
    if (!lane->collectives)
        return false;
    lane->queue = device->ops->queue_new(device, error);
    if (!lane->queue)
        return false;
    lane->scratch = device->ops->allocate(device, schedule_scratch_bytes(lane->setup.arena.map),
                                          lane->setup.pooled, error);
    return lane->scratch && pin_machines(lane, error);
}

static void release(struct lane *lane) {
    if (lane->machines)
        lane->setup.device->ops->unpin(lane->setup.device, lane->machines);
    free(lane->machines);
    block_drop(lane->scratch);
    if (lane->queue)
        lane->queue->ops->free(lane->queue);
    pthread_cond_destroy(&lane->changed);
    pthread_mutex_destroy(&lane->lock);
    free(lane);
}

struct lane *lane_new(const struct lane_setup *setup, struct error *error) {
    struct lane *lane = allocate(1, sizeof *lane);
    lane->setup = *setup;
    pthread_mutex_init(&lane->lock, NULL);
    pthread_cond_init(&lane->changed, NULL);
    if (acquire(lane, error) && thread_start(&lane->thread, lane_thread, lane, error))
        return lane;
    release(lane);
    return NULL;
}

bool lane_free(struct lane *lane) {
    if (!lane)
        return true;
    lane_halt(lane);
    pthread_mutex_lock(&lane->lock);
    lane->standing = (struct lane_standing){0};
    lane->closing = true;
    pthread_cond_signal(&lane->changed);
    bool still_stuck = lane->stuck && lane->abort_deadline_ms;
    struct timespec end = lane_time_after(still_stuck ? 0 : lane->setup.timeout_ms * NS_PER_MS);
    for (int timed_out = 0; !lane->ended && !timed_out;)
        timed_out = pthread_cond_clockwait(&lane->changed, &lane->lock, CLOCK_MONOTONIC, &end);
    bool ended = lane->ended;
    pthread_mutex_unlock(&lane->lock);
    if (!ended) {
        pthread_detach(lane->thread);
        return false;
    }
    pthread_join(lane->thread, NULL);
    release(lane);
    return true;
}

static bool can_begin(const struct lane *lane, const struct lane_plan *plan, struct error *error) {
    if (lane->stuck)
        return fail(error, "NCCL has been unusable in this process since an abort hung");
    if (plan->ranks > LANE_MAX_RANKS)
        return fail(error, "an NCCL group can have %d workers, not %u", LANE_MAX_RANKS,
                    plan->ranks);
    return true;
}

void lane_begin(struct lane *lane, const struct lane_plan *plan) {
    assert(plan->group && plan->rank < plan->ranks);
    struct lane_event refusal = {.kind = LANE_FAILED};
    pthread_mutex_lock(&lane->lock);
    assert(!lane->generation.schedule);
    if (plan->group != lane->standing.group)
        lane->standing = (struct lane_standing){0};
    bool begun = can_begin(lane, plan, &refusal.error);
    if (begun)
        lane->generation.schedule =
            schedule_new(plan, lane->setup.model, schedule_scratch_bytes(lane->setup.arena.map));
    else
        lane_post(lane, &refusal);
    unlock_and_signal(lane);
    if (!begun)
        lane->setup.wake(lane->setup.context);
}

void lane_give_id(struct lane *lane, const uint8_t id[LANE_ID_BYTES]) {
    pthread_mutex_lock(&lane->lock);
    memcpy(lane->generation.id, id, LANE_ID_BYTES);
    lane->generation.id_given = true;
    unlock_and_signal(lane);
}

void lane_launch(struct lane *lane, uint64_t step, uint32_t buckets, double divisor) {
    pthread_mutex_lock(&lane->lock);
    lane->generation.launch = (struct lane_launch){step, buckets, divisor};
    unlock_and_signal(lane);
}

struct lane_standing lane_halt(struct lane *lane) {
    pthread_mutex_lock(&lane->lock);
    lane->halts++;
    schedule_free(lane->generation.schedule);
    lane->generation = (struct lane_generation){0};
    if (lane->busy) {
        lane->standing = (struct lane_standing){0};
        lane->draining = true;
        lane->became_quiet = false;
        /* From now, because the thread may be hanging in NCCL already, and never get to abort. */
        lane_expect_abort(lane);
    }
    struct lane_standing standing = lane->standing;
    unlock_and_signal(lane);
    return standing;
}

void lane_retire(struct lane *lane) {
    pthread_mutex_lock(&lane->lock);
    lane->standing = (struct lane_standing){0};
    unlock_and_signal(lane);
}

bool lane_quiet(struct lane *lane) {
    pthread_mutex_lock(&lane->lock);
    bool quiet = !lane->draining;
    pthread_mutex_unlock(&lane->lock);
    return quiet;
}

static bool take_event(struct lane *lane, struct lane_event *event) {
    if (lane->became_quiet) {
        lane->became_quiet = false;
        *event = (struct lane_event){.kind = LANE_QUIET};
        return true;
    }
    if (!lane->stuck && lane->abort_deadline_ms && clock_ms() >= lane->abort_deadline_ms) {
        lane->stuck = true;
        *event = (struct lane_event){.kind = LANE_STUCK};
        error_set(&event->error, "NCCL has not finished an abort after %llu ms",
                  (unsigned long long)lane->setup.timeout_ms);
        return true;
    }
    for (size_t kind = 0; kind < COUNT_OF(lane->generation.events); kind++)
        if (lane->generation.posted[kind]) {
            lane->generation.posted[kind] = false;
            *event = lane->generation.events[kind];
            return true;
        }
    return false;
}

bool lane_poll(struct lane *lane, struct lane_event *event) {
    pthread_mutex_lock(&lane->lock);
    bool taken = take_event(lane, event);
    pthread_mutex_unlock(&lane->lock);
    return taken;
}
