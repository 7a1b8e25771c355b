/* A trainer whose model and whose every gradient follow from the job's seed, so that each worker
 * can work out every result for itself and compare the bits. It runs on any device.
 *
 *   custom.kill_step  the first worker dies in this step, once
 *   custom.lie        a number from enum lie: what the last share does wrong
 *
 * A worker that finds a fault says where, and exits with status 1. */
#ifndef REKNIT_TESTS_TRAINERS_RANDOM_H
#define REKNIT_TESTS_TRAINERS_RANDOM_H

#include "common/base/basics.h"
#include "tests/support/random.h"
#include "tests/trainers/trainer.h"

enum { MAX_PARAMETERS = 24, MAX_EXTENT_BYTES = 1 << 17 };

struct parameter {
    char name[NAME_BYTES];
    int id;
    reknit_tensor tensor;
    bool is_ignored;
};

/* What is drawn for one purpose is independent of what is drawn for another. */
enum purpose { MODEL, STATE, HABIT, WEIGHT, PRESENCE, GRADIENT, ORDER, CONDUCT };

static inline uint64_t seed_for(uint64_t seed, enum purpose purpose, uint64_t a, uint64_t b,
                                uint64_t c) {
    const uint64_t parts[] = {purpose, a, b, c};
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        seed = random_next(&seed) ^ parts[i];
    return random_next(&seed);
}

static inline bool one_in(uint64_t *random, uint64_t chances) {
    return random_below(random, chances) == 0;
}

/* ---- cases.c */

void draw_order(uint64_t *random, size_t *order, size_t count);
/* With no memory. The first of a model has at least one element. */
reknit_tensor draw_tensor(uint64_t *random, bool is_first);
/* Row-major or in any order of dimensions, with or without gaps. */
void draw_strides(uint64_t *random, reknit_tensor *tensor);
/* Into host memory that is laid out like the tensor. Gaps are left alone. */
void draw_values(uint64_t seed, const reknit_tensor *tensor, void *memory);
/* Finite in every type, because any other parameter stops the job. */
void draw_state_values(uint64_t seed, const reknit_tensor *tensor, void *memory);

/* ---- memory.c: the job's device. Copies are in the order of one stream. */

void memory_open(int gpu);
void memory_close(void);
void *memory_stream(void);
/* Lasts until memory_close. */
void *memory_take(size_t bytes);
/* Does not wait, so the library meets a stream that is still busy. */
void memory_write(void *to, const void *from, size_t bytes);
void memory_read(void *to, const void *from, size_t bytes);

#endif
