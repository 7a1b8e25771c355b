/* The NCCL path: one communicator, owned by one thread, that reduces the buckets of a worker's
 * arena on a side stream. Its caller never waits for NCCL: every call here returns at once. */
#ifndef REKNIT_WORKER_LANE_H
#define REKNIT_WORKER_LANE_H

#include "common/model/arena.h"

enum { LANE_ID_BYTES = 128 };

struct lane_setup {
    struct device *device;
    const Model *model;
    struct arena arena;    /* with its tensors on the device */
    struct block *tensors; /* the block that they lie in */
    bool pooled;           /* it came from NCCL's allocator, and is to be registered */
    uint64_t timeout_ms;   /* for forming a group, and for an abort */
    /* Called from any thread when lane_poll has something new. It must not call the lane. */
    void (*wake)(void *context);
    void *context;
};

/* Reserves all the device memory that the lane itself will need, for any group. What the setup
 * points to must outlive the lane. */
struct lane *lane_new(const struct lane_setup *setup, struct error *error);
/* False if the thread is stuck inside NCCL, in which case what the setup points to is still in use
 * and must be left to the end of the process. Accepts NULL. */
bool lane_free(struct lane *lane);

struct lane_plan {
    uint64_t generation;
    uint64_t group; /* if the lane still has this communicator, it is kept */
    uint32_t rank, ranks;
    const struct hand *hands;   /* by rank; copied */
    struct bucketing bucketing; /* used only during lane_begin */
    bool compress, any_order;
};

/* Follows lane_halt, or comes first. For a new group, rank 0 makes an id, and every rank, that one
 * too, then waits to be given it. */
void lane_begin(struct lane *lane, const struct lane_plan *plan);
void lane_give_id(struct lane *lane, const uint8_t id[LANE_ID_BYTES]);

/* The first `buckets` of this step are in the arena, on every rank. It may come before the group
 * has formed. Within a step the count only grows, and the divisor stays. The result's presence must
 * be in place for them: what no rank has is not sent. */
void lane_launch(struct lane *lane, uint64_t step, uint32_t buckets, double divisor);

/* What a halted lane can offer the next plan. A communicator can be kept if every rank has the same
 * two numbers. */
struct lane_standing {
    uint64_t group; /* 0 if it has none, or is aborting it */
    uint64_t launches;
};

/* Ends the generation: nothing more is issued, and no more of its events appear. Work in flight is
 * aborted, and its output is garbage. */
struct lane_standing lane_halt(struct lane *lane);
/* Follows lane_halt when the next plan takes another path: gives up the communicator. */
void lane_retire(struct lane *lane);

/* True when nothing from a halted generation can still write to the arena. */
bool lane_quiet(struct lane *lane);

struct lane_event {
    enum {
        LANE_ID_MADE, /* to be sent to every rank */
        LANE_REDUCED, /* every bucket of `step` is in the result */
        LANE_FAILED,  /* this generation cannot go on */
        LANE_QUIET,   /* lane_quiet has become true */
        LANE_STUCK,   /* an abort has outlasted the timeout: this lane will never work again */
    } kind;
    uint64_t step;
    uint8_t id[LANE_ID_BYTES];
    struct error error;
};

/* Takes the next event. LANE_STUCK is found by this call, so call it now and then even unwoken. */
bool lane_poll(struct lane *lane, struct lane_event *event);

#endif
