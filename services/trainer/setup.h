/* From a job's settings to a data set, and a network on the job's device that is ready to train. */
#ifndef REKNIT_TRAINER_SETUP_H
#define REKNIT_TRAINER_SETUP_H

#include "services/trainer/network.h"

struct setup {
    struct dataset dataset;
    struct backend *backend;
    struct network network;
};

/* Call setup_free even on failure. */
bool setup_create(struct setup *setup, reknit *job, struct problem *problem);
/* Accepts a setup of zeros. */
void setup_free(struct setup *setup);

#endif
