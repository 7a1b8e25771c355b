/* The built-in trainer's network with random examples and slots of its own, so it needs no job.
 * Anything that goes wrong here ends the process. */
#ifndef REKNIT_TESTS_TRAINER_RIG_H
#define REKNIT_TESTS_TRAINER_RIG_H

#include "services/trainer/network.h"

enum { RIG_EXAMPLES = 300, RIG_MAX_TENSORS = MAX_LAYERS * 12 };

struct rig {
    struct network network;
    struct examples examples; /* the same for every rig of an architecture */
    /* In order of layers. `tensors` has everything that a job would declare. */
    struct parameter *parameters[MAX_LAYERS * HIDDEN_PARAMETERS];
    const struct tensor *tensors[RIG_MAX_TENSORS];
    size_t parameter_count, tensor_count;
    size_t slot_offset_bytes;
};

/* Rehearses, then initializes. Slots lie `slot_offset_bytes` into their allocations. */
struct rig *rig_new(struct backend *backend, const struct architecture *architecture, uint64_t seed,
                    size_t slot_offset_bytes);
void rig_free(struct rig *rig);

/* Forward and backward over `rows` examples from `first` on, into slots that held NaN. */
struct score rig_pass(struct rig *rig, size_t first, size_t rows, float dropout, uint64_t seed);
void rig_update(struct rig *rig, double learning_rate, uint64_t step);
struct score rig_evaluate(struct rig *rig);

size_t rig_tensor_bytes(const struct tensor *tensor);
/* A copy in host memory, which the caller frees. */
void *rig_read(const struct rig *rig, const void *data, size_t bytes);
/* Bit for bit. */
bool rig_tensors_equal(const struct rig *one, const struct rig *other);
bool rig_gradients_equal(const struct rig *one, const struct rig *other);

#endif
