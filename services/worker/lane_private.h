/* What the lane's caller (lane.c) and its thread (lane_thread.c) share.
 *
 * The thread never holds the lock while it is inside NCCL or CUDA, so the caller never waits for
 * them. It sets `busy` before it issues anything, under the lock and only if it is not halted; so
 * a halt finds either a communicator that every rank can go on with, or one that it must condemn.
 */
#ifndef REKNIT_WORKER_LANE_PRIVATE_H
#define REKNIT_WORKER_LANE_PRIVATE_H

#include <pthread.h>

#include "services/worker/lane_schedule.h"

/* All that belongs to one generation: a halt zeroes it. */
struct lane_generation {
    struct schedule *schedule; /* until the thread takes it */
    bool id_given;
    uint8_t id[LANE_ID_BYTES];
    struct lane_launch {
        uint64_t step;
        uint32_t buckets;
        double divisor;
    } launch;
    /* By kind, of which these are the first. */
    struct lane_event events[LANE_FAILED + 1];
    bool posted[LANE_FAILED + 1];
};

struct lane {
    /* Fixed by lane_new. */
    struct lane_setup setup;
    const struct collective_ops *collectives;
    struct queue *queue;
    struct block *scratch;
    uint64_t *machines; /* pinned; by rank, and 0 for one whose memory is not pooled */
    pthread_t thread;

    pthread_mutex_t lock; /* for all that follows */
    pthread_cond_t changed;
    struct lane_generation generation;
    uint64_t halts;
    struct lane_standing standing; /* a communicator that it does not name is to be aborted */
    bool busy;                     /* work is in flight, or has not been aborted yet */
    bool draining;                 /* that work is a halted generation's */
    bool became_quiet;
    uint64_t abort_deadline_ms; /* 0 if there is nothing to abort */
    bool stuck, closing, ended;
};

void *lane_thread(void *lane);

/* These need the lock. */
void lane_post(struct lane *lane, const struct lane_event *event);
void lane_expect_abort(struct lane *lane);

/* A time on the monotonic clock. */
struct timespec lane_time_after(uint64_t delay_ns);

#endif
