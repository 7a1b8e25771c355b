/* What a reducer measures for operators. It rides on heartbeats and uses the times that events
 * bring anyway, so a step pays for no message and no clock. */
#ifndef REKNIT_REDUCER_METER_H
#define REKNIT_REDUCER_METER_H

#include "common/wire/wire.h"

struct reducer;

/* How long a worker takes from the start of a step to its last bucket. Zeroed, it is ready. */
struct meter {
    double mean_ms;
    unsigned steps; /* that the mean is of */
};

void meter_add_step(struct meter *meter, uint64_t took_ms);

struct load_storage {
    Load load;
    Timing timings[MAX_WORKERS_PER_HOST], *listed[MAX_WORKERS_PER_HOST];
};

Load *meter_report(const struct reducer *reducer, struct load_storage *storage);

#endif
