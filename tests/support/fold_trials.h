/* What each variant of the processor's fold must pass, with or without a test framework. */
#ifndef REKNIT_TESTS_FOLD_TRIALS_H
#define REKNIT_TESTS_FOLD_TRIALS_H

#include "common/fold/variants.h"
#include "tests/support/fold_cases.h"

/* A hostile mode flushes denormals and rounds towards zero. On x86 it also traps on every
 * exception, and on Arm it swaps f16 for a format with no infinities. */
#ifdef __x86_64__
enum { HOSTILE_FLOAT_MODE = 0xe040 };

static inline uint64_t swap_float_mode(uint64_t mode) {
    uint64_t before = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr((unsigned)mode);
    return before;
}
#else
enum { HOSTILE_FLOAT_MODE = 0x07c00000 };

static inline uint64_t swap_float_mode(uint64_t mode) {
    uint64_t before;
    __asm__ volatile("mrs %0, fpcr; msr fpcr, %1" : "=&r"(before) : "r"(mode) : "memory");
    return before;
}
#endif

static inline void fold_whole(const void *variant, const struct fold_task *task) {
    fold_run_part(*(const enum fold_variant *)variant, task, 0, task->elements);
}

static inline void fold_in_two_parts(const void *variant, const struct fold_task *task) {
    fold_run_part(*(const enum fold_variant *)variant, task, task->elements / 3, task->elements);
    fold_run_part(*(const enum fold_variant *)variant, task, 0, task->elements / 3);
}

static inline void fold_in_hostile_mode(const void *variant, const struct fold_task *task) {
    uint64_t standard = swap_float_mode(HOSTILE_FLOAT_MODE);
    fold_whole(variant, task);
    if (swap_float_mode(standard) != HOSTILE_FLOAT_MODE) {
        fputs("the fold did not restore the floating-point mode\n", stderr);
        abort();
    }
}

static inline bool fold_variant_passes(enum fold_variant variant) {
    void (*const ways[])(const void *, const struct fold_task *) = {fold_whole, fold_in_two_parts,
                                                                    fold_in_hostile_mode};
    bool passes = true;
    for (uint64_t seed = 0; passes && seed < 900; seed++)
        passes =
            fold_case_passes(fold_case_random(seed, 700), ways[seed % COUNT_OF(ways)], &variant);
    for (unsigned number = 0; passes && number < FOLD_CONVERSION_CASES; number++)
        passes = fold_case_passes(fold_case_conversion(number), fold_in_hostile_mode, &variant);
    return passes;
}

#endif
