/* One part of one step's values: collected from the shares, then merged. It keeps its memory from
 * step to step. Zeroed, it is ready. */
#ifndef REKNIT_BUFFERS_TALLY_H
#define REKNIT_BUFFERS_TALLY_H

#include "common/model/numbers.h"
#include "services/buffers/poll.h"

struct tally {
    struct parcel *parcels[MAX_SHARES];
    struct poll poll;
    uint32_t arrived;
    enum { TALLY_COLLECTING, TALLY_MERGING, TALLY_MERGED } stage;
    unsigned plugins_due; /* a bit for each that has yet to answer */

    Values merged;
    Value *values;
    uint8_t *bytes;
    size_t value_capacity, pointer_capacity, byte_capacity;
    struct numbers numbers;
    struct number_list number_list;
};

/* Lets go of the step. */
void tally_reset(struct tally *tally);
void tally_release(struct tally *tally);

/* Keeps the parcel, unless it does not belong. */
bool tally_collect(struct tally *tally, struct parcel *parcel);
bool tally_is_complete(const struct tally *tally);
/* Once it is complete: applies every policy that is not a plug-in. */
bool tally_merge(struct tally *tally, struct error *error);
/* An answer has each of the plug-in's values that changed, in order. */
bool tally_take_answer(struct tally *tally, uint32_t plugin, const Values *answer,
                       struct error *error);

#endif
