/* What a fuzz target and the engine that feeds it give each other. A target states its invariants
 * as assertions, since an abort is what makes libFuzzer keep an input. */
#ifndef REKNIT_FUZZ_FUZZ_H
#define REKNIT_FUZZ_FUZZ_H

#undef NDEBUG
#include <assert.h>

#include "common/model/model.h"

/* By the target. The second calls add_seed for each valid input that it knows. */
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t byte_count);
void make_seeds(void);
/* By a target whose inputs have a structure that changes to single bytes would break. */
size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t byte_count, size_t capacity, unsigned seed);

/* By the engine. */
void add_seed(const void *bytes, size_t byte_count);
size_t LLVMFuzzerMutate(uint8_t *bytes, size_t byte_count, size_t capacity);

/* A file in memory, to be read from its start and closed by the caller. */
int file_holding(const void *bytes, size_t byte_count);
void assert_one_line(const char *text);

/* Two parameters, a buffer and a metric. */
enum { TOY_WEIGHT, TOY_BIAS, TOY_MEAN, TOY_LOSS };
Model *toy_model(void);
#define TOY_READY_ORDER                                                                            \
    PART(ReadyOrder, ready_order, .tensors = (uint32_t[]){TOY_BIAS, TOY_WEIGHT}, .n_tensors = 2)
#define TOY_SETTINGS                                                                               \
    "{steps: 2, hosts: 2, workers: {count: 1}, batch: {shares: 4}, checkpoint: {every: 1},"        \
    " reducer: {chunk_size: 128}, buffers: [{match: mean, policy: mean}]}"
const struct settings *toy_settings(void);

#endif
