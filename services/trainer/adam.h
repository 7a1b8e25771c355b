/* The optimiser. Its only state is each parameter's two moments. */
#ifndef REKNIT_TRAINER_ADAM_H
#define REKNIT_TRAINER_ADAM_H

#include "services/trainer/network.h"

/* Moves a parameter against its `gradient`. Steps count from 1. */
void adam_apply(struct backend *backend, const struct parameter *parameter, double learning_rate,
                uint64_t step);

/* A factor for the learning rate: 1 at the first step, and 0 just after the last. */
double cosine_decay(uint64_t step, uint64_t steps);

#endif
