/* The order of meetings. */
#ifndef REKNIT_MODEL_OCCASION_H
#define REKNIT_MODEL_OCCASION_H

#include "common/wire/wire.h"

/* A meeting's minutes hold one part of everybody's data, and pass through membership's loop. */
extern const size_t meeting_part_bytes;

static inline int occasion_compare(const Occasion *a, const Occasion *b) {
    if (a->step != b->step)
        return compare_numbers(a->step, b->step);
    if (a->stage != b->stage)
        return compare_numbers(a->stage, b->stage);
    return a->number != b->number ? compare_numbers(a->number, b->number)
                                  : compare_numbers(a->part, b->part);
}

/* Without what a received one may point to. */
static inline Occasion occasion_copy(const Occasion *of) {
    return *PART(Occasion, occasion, .step = of->step, .stage = of->stage, .number = of->number,
                 .part = of->part);
}

/* Whether only the members of a plan attend. */
static inline bool occasion_needs_plan(const Occasion *occasion) {
    return occasion->stage != STAGE__PROLOGUE && occasion->stage != STAGE__EPILOGUE;
}

#endif
