/* Seeded fold tasks with the reference's answers, for every implementation of the fold to face.
 *
 * A case's inputs and outputs lie in one run of bytes, with gaps between them. Copy `before` to the
 * memory under test, fold `fold_case_task` there, and give the bytes to `fold_case_matches`, which
 * also notices a write to a gap or to an input. */
#ifndef REKNIT_TESTS_FOLD_CASES_H
#define REKNIT_TESTS_FOLD_CASES_H

#include <stdio.h>
#include <stdlib.h>

#include "common/base/block.h"
#include "tests/support/random.h"
#include "tests/support/reference_fold.h"

enum {
    FOLD_CASE_MAX_OUTPUTS = MAX_WORKERS_PER_HOST + 1,
    FOLD_CONVERSION_CASES = 6,
};

struct fold_case {
    uint64_t seed;
    size_t bytes;
    char *before, *after;
    struct fold_task task;
    struct fold_input inputs[MAX_SHARES];
    void *outputs[FOLD_CASE_MAX_OUTPUTS];
    size_t input_offsets[MAX_SHARES], output_offsets[FOLD_CASE_MAX_OUTPUTS];
};

/* The task, pointing into `memory`, which may be a device's. Valid until the next call. */
static inline const struct fold_task *fold_case_task(struct fold_case *test, void *memory) {
    for (size_t i = 0; i < test->task.input_count; i++)
        test->inputs[i].data = (char *)memory + test->input_offsets[i];
    for (size_t i = 0; i < test->task.output_count; i++)
        test->outputs[i] = (char *)memory + test->output_offsets[i];
    test->task.inputs = test->inputs;
    test->task.outputs = test->outputs;
    return &test->task;
}

/* Describes the first difference on stderr. */
static inline bool fold_case_matches(const struct fold_case *test, const void *memory) {
    if (memcmp(memory, test->after, test->bytes) == 0)
        return true;
    const char *found = memory;
    size_t at = 0;
    while (found[at] == test->after[at])
        at++;
    const struct fold_task *task = &test->task;
    fprintf(
        stderr,
        "fold case %llu (%zu elements, %zu inputs, %zu %s outputs from byte %zu, divisor %g%s): "
        "byte %zu is %02x, not %02x\n",
        (unsigned long long)test->seed, task->elements, task->input_count, task->output_count,
        dtype_name(task->output_dtype), test->output_offsets[0], task->divisor,
        task->compress ? ", compressed" : "", at, found[at] & 0xff, test->after[at] & 0xff);
    return false;
}

static inline void fold_case_free(struct fold_case *test) {
    free(test->before);
    free(test->after);
    free(test);
}

/* Folds a case in host memory, and frees it. */
static inline bool fold_case_passes(struct fold_case *test,
                                    void (*fold)(const void *context, const struct fold_task *),
                                    const void *context) {
    struct block *memory = block_new(test->bytes);
    memcpy(memory->data, test->before, test->bytes);
    fold(context, fold_case_task(test, memory->data));
    bool matches = fold_case_matches(test, memory->data);
    block_drop(memory);
    fold_case_free(test);
    return matches;
}

static inline bool one_in(uint64_t *random, uint64_t chances) {
    return random_below(random, chances) == 0;
}

/* Sums of these round differently in every other order. */
static inline double ordinary_value(uint64_t *random) {
    double fraction = (double)(int64_t)random_next(random) * 0x1p-63;
    return fraction * (double)(1 << random_below(random, 8)) / 16;
}

static inline double extreme_value(uint64_t *random, enum dtype dtype) {
    static const double specials[] = {0.0, -0.0, INFINITY, -INFINITY, NAN, 1, -1};
    static const double smallest_normal[] = {0x1p-126, 0x1p-1022, 0x1p-14, 0x1p-126};
    static const double largest_power[] = {0x1p127, 0x1p1023, 0x1p15, 0x1p127};
    if (one_in(random, 3))
        return specials[random_below(random, COUNT_OF(specials))];
    return ordinary_value(random) / 4 *
           (one_in(random, 2) ? smallest_normal : largest_power)[dtype];
}

/* What an element holds in all the inputs, so that one NaN among many inputs does not hide every
 * sum, and tiny values meet each other. */
enum fold_flavour { ORDINARY, TINY, ZEROS, EXTREME, ANY_BITS };

static inline void fold_case_fill(void *data, size_t elements, enum dtype dtype, uint64_t *random) {
    static const enum fold_flavour flavours[] = {ORDINARY, TINY,     ORDINARY, ZEROS,
                                                 EXTREME,  ANY_BITS, ORDINARY};
    static const double tiny[] = {0x1p-130, 0x1p-1026, 0x1p-17, 0x1p-128};
    for (size_t i = 0; i < elements; i++) {
        uint64_t bits = random_next(random);
        switch (flavours[i % COUNT_OF(flavours)]) {
        case ORDINARY:
            reference_store(data, i, dtype, ordinary_value(random));
            break;
        case TINY:
            reference_store(data, i, dtype, ordinary_value(random) * tiny[dtype]);
            break;
        case ZEROS:
            reference_store(data, i, dtype, bits % 4 ? -0.0 : 0.0);
            break;
        case EXTREME:
            reference_store(data, i, dtype, extreme_value(random, dtype));
            break;
        case ANY_BITS:
            bits |= one_in(random, 8) ? 0x7fff7fff7fff7ff0U : 0; /* a NaN with a payload */
            memcpy((char *)data + i * dtype_bytes(dtype), &bits, dtype_bytes(dtype));
            break;
        }
    }
}

static inline size_t fold_case_place(struct fold_case *test, enum dtype dtype, size_t skew) {
    size_t offset = round_up(test->bytes + 1, TENSOR_ALIGNMENT) + skew;
    test->bytes = offset + test->task.elements * dtype_bytes(dtype);
    return offset;
}

/* Gives room to everything in the task; `skews` is how many misalignments to choose from. The last
 * input ends the bytes, so that a sanitizer sees a read beyond it. */
static inline void fold_case_lay_out(struct fold_case *test, size_t skews, uint64_t *random) {
    for (size_t i = 0; i < test->task.output_count; i++)
        test->output_offsets[i] = fold_case_place(
            test, test->task.output_dtype, one_in(random, 4) ? 0 : random_below(random, skews));
    for (size_t i = 0; i < test->task.input_count; i++)
        test->input_offsets[i] =
            fold_case_place(test, test->inputs[i].dtype, random_below(random, skews));
    test->before = allocate(test->bytes, 1);
    memset(test->before, 0xa5, test->bytes);
}

static inline struct fold_case *fold_case_solve(struct fold_case *test) {
    test->after = allocate(test->bytes, 1);
    memcpy(test->after, test->before, test->bytes);
    reference_fold(fold_case_task(test, test->after));
    return test;
}

static inline void fold_case_choose_inputs(struct fold_case *test, uint64_t *random) {
    static const enum dtype narrow[] = {DTYPE_F32, DTYPE_BF16, DTYPE_F16};
    static const double weights[] = {1, 0.5, 0.1, 31.0 / 32, 1e-3, 4097, 0, -2.5};
    size_t count = test->task.input_count;
    bool mixed = test->task.output_dtype != DTYPE_F64 && one_in(random, 2);
    bool weighted = one_in(random, 2);
    size_t shares =
        one_in(random, 2) ? count : count + random_below(random, MAX_SHARES + 1 - count);
    for (size_t share = 0, chosen = 0; chosen < count; share++)
        if (random_below(random, shares - share) < count - chosen)
            test->inputs[chosen++] = (struct fold_input){
                .dtype = mixed ? narrow[random_below(random, 3)] : test->task.output_dtype,
                .share = (uint32_t)share,
                .weight = weighted ? weights[random_below(random, COUNT_OF(weights))] : 1,
            };
}

static inline size_t fold_case_count(uint64_t *random, size_t least, size_t usual, size_t most) {
    if (one_in(random, 16))
        return one_in(random, 3) ? most : least + random_below(random, most - least);
    return least + random_below(random, usual + 1 - least);
}

/* Any task that fold.h allows. With many inputs or outputs it has fewer elements. */
static inline struct fold_case *fold_case_random(uint64_t seed, size_t max_elements) {
    static const double divisors[] = {1, 1, 2, 8, 3, 7.3, 0.1, 1000, 0x1p127, 0x1p-130};
    uint64_t random = seed;
    struct fold_case *test = allocate(1, sizeof *test);
    struct fold_task *task = &test->task;
    test->seed = seed;
    task->input_count = fold_case_count(&random, 0, 9, MAX_SHARES);
    task->output_count = fold_case_count(&random, 1, 4, FOLD_CASE_MAX_OUTPUTS);
    task->elements = random_below(&random, max_elements + 1) /
                     (1 + (task->input_count + task->output_count) / 128);
    task->output_dtype = (enum dtype)random_below(&random, DTYPE_BF16 + 1);
    task->divisor = divisors[random_below(&random, COUNT_OF(divisors))];
    task->compress = task->output_dtype != DTYPE_F64 && one_in(&random, 4);
    task->bypass_cache = one_in(&random, 2);
    fold_case_choose_inputs(test, &random);
    fold_case_lay_out(test, one_in(&random, 2) ? 1 : TENSOR_ALIGNMENT, &random);

    for (size_t i = 0; i < task->input_count; i++)
        fold_case_fill(test->before + test->input_offsets[i], task->elements, test->inputs[i].dtype,
                       &random);
    if (task->input_count && one_in(&random, 3)) {
        size_t input = random_below(&random, task->input_count);
        if (test->inputs[input].dtype == task->output_dtype)
            test->output_offsets[random_below(&random, task->output_count)] =
                test->input_offsets[input];
    }
    return fold_case_solve(test);
}

/* Every f16 and bf16 value widened and copied, then f32 values rounded to each type: those that it
 * holds, those halfway between them, and the f32 on either side. */
static inline struct fold_case *fold_case_conversion(unsigned number) {
    enum dtype half = number % 2 ? DTYPE_F16 : DTYPE_BF16;
    enum dtype from = number < 4 ? half : DTYPE_F32;
    uint64_t random = number;
    struct fold_case *test = allocate(1, sizeof *test);
    test->seed = number;
    test->inputs[0] = (struct fold_input){.dtype = from, .weight = 1};
    test->task = (struct fold_task){.elements = from == half ? 1 << 16 : 4 << 16,
                                    .input_count = 1,
                                    .output_count = 1,
                                    .output_dtype = number < 2 ? DTYPE_F32 : half,
                                    .divisor = 1};
    fold_case_lay_out(test, 1, &random);
    char *input = test->before + test->input_offsets[0];
    for (size_t i = 0; i < 1 << 16; i++) {
        uint16_t bits = (uint16_t)i;
        if (from == half) {
            memcpy(input + i * sizeof bits, &bits, sizeof bits);
            continue;
        }
        double value = reference_decode(bits, half);
        double next = reference_decode(bits + 1, half);
        double step = isinf(next) ? value - reference_decode(bits - 1, half) : next - value;
        float tie = (float)(value + step / 2);
        float values[] = {(float)value, nextafterf(tie, 0), tie, nextafterf(tie, 4 * tie)};
        memcpy(input + i * sizeof values, values, sizeof values);
    }
    return fold_case_solve(test);
}

#endif
