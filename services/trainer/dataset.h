/* Labelled examples, from a folder of IDX files or made up from a seed. */
#ifndef REKNIT_TRAINER_DATASET_H
#define REKNIT_TRAINER_DATASET_H

#include <stddef.h>
#include <stdint.h>

#include "services/trainer/problem.h"

struct examples {
    size_t count, features;
    uint8_t *inputs; /* count x features */
    uint8_t *labels;
};

struct dataset {
    struct examples train, test;
    size_t classes;
};

/* Call dataset_free after either of these, even if it failed. */

/* Reads train-images-idx3-ubyte, train-labels-idx1-ubyte and their t10k- twins, plain or .gz. */
bool dataset_load(struct dataset *dataset, const char *folder, struct problem *problem);
/* Each class is a random pattern, and each example its class's pattern under noise. */
bool dataset_synthesize(struct dataset *dataset, uint64_t seed, struct problem *problem);

void dataset_free(struct dataset *dataset);

/* Tells apart two hosts' copies that are not the same. */
uint32_t dataset_checksum(const struct dataset *dataset);

#endif
