/* What the two halves of a worker's core share: core.c takes messages, and tasks.c gives tasks. */
#ifndef REKNIT_WORKER_CORE_PRIVATE_H
#define REKNIT_WORKER_CORE_PRIVATE_H

#include "services/worker/core.h"

/* All of a worker's reduction state for one generation. A swap frees it whole. */
struct stint {
    struct assignment *assignment; /* until the trainer takes it */
    struct hand hand;
    bool is_joiner;
    struct stamp start;
    uint64_t initial_hash;
    struct block *image;
    struct error trouble;

    struct stint_step {
        Order order;
        enum { TO_BEGIN, TO_EXPORT, TO_EVALUATE, TO_AUDIT, TO_COMPUTE, TO_COMMIT } stage;
        uint32_t values_sent, buckets_ready, buckets_offered;
    } step;
};

struct worker_core {
    struct worker_ports ports;
    struct worker_setup setup;
    struct settings settings;
    char *job_settings;

    /* What a swap asks about lives outside the stint, as does the prepared note in the arena. */
    uint64_t generation;
    struct stamp stamp;
    bool update_is_due; /* the stamp has moved, and the trainer has not been told */
    bool is_mid_step;   /* the trainer has been given a share of the step after the stamp */
    bool leaving, has_adjourned, defers_joiners;
    bool is_mid_iteration;    /* with a fixed rank: the state may not be hashed or exported */
    bool requests_checkpoint; /* of the state after the next commit */
    struct attendance *attendance;
    struct stamp bad_image;
    struct error bad_image_cause; /* or empty */

    /* The shares in the slots. They survive a swap that would only ask for them again. */
    struct {
        struct hand hand;
        uint32_t finished;
        uint64_t order_hash;
        bool is_stale; /* the state, the settings or the order have changed since they were begun */
    } stack;

    bool awaits_plan;
    struct stint *stint;

    bool ended;
    Outcome outcome;
    struct error verdict;
};

static inline bool is_current(const struct worker_core *core, uint64_t generation) {
    return core->stint && generation == core->generation;
}

static inline void move_stamp(struct worker_core *core, struct stamp stamp) {
    core->stamp = stamp;
    core->is_mid_step = core->requests_checkpoint = false;
    core->stack.is_stale = true;
}

#endif
