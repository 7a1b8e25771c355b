/* All of a reducer's reduction state for one generation. A swap frees it whole, and makes another:
 * nothing is reset field by field, so nothing can be forgotten. */
#ifndef REKNIT_REDUCER_ROUND_H
#define REKNIT_REDUCER_ROUND_H

#include "services/reducer/internal.h"
#include "services/reducer/meter.h"

/* A member of the plan on this host. */
struct seat {
    struct worker *worker;
    const struct hand *hand;
    struct arena arena;
    bool joiner;
    uint32_t offered; /* buckets, in this step */
    bool reduced;     /* by NCCL, in this step */
    struct meter meter;
};

struct round {
    struct reducer *reducer;
    uint64_t generation;
    Plan *plan;
    uint32_t host; /* our index in it */
    struct layout *layout;
    struct deal *deal;
    struct seat *seats;
    size_t seat_count;
    struct queue *queue; /* NULL while the GPU is being opened */
    struct exchange *exchange;
    struct courier *courier;
    unsigned value_parts; /* a bit for each that a commit awaits */
    Number *metrics;
    Number **logged;
    struct numbers numbers;

    /* The step in progress. */
    uint64_t step, began_ms;
    struct round_step {
        bool rest, checkpoint;
        bool fetched, prepared, requests_checkpoint;
        unsigned value_parts; /* that have come */
        uint32_t launched;    /* buckets, on the NCCL path */
        size_t logged_count;
    } now;
};

/* NULL if the plan has no work for this host. */
struct round *round_new(struct reducer *reducer, const Message *plan);
/* Waits for the folds that it has begun. Accepts NULL. */
void round_free(struct round *round);

/* These are false for a message that does not belong. A parcel that belongs is taken. */
bool round_from_membership(struct round *round, const Message *message);
bool round_from_worker(struct round *round, const struct worker *worker, const Message *message,
                       struct block *image);
bool round_from_peer(struct round *round, struct parcel *parcel);

/* As reducer_work. The error is set if the device has failed. */
bool round_work(struct round *round, struct error *error);
bool round_relies_on(const struct round *round, uint64_t peer);

void round_send(const struct round *round, uint32_t host, const Message *message,
                const struct slice *payload);

#endif
