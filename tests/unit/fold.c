#include <criterion/criterion.h>

#include "tests/support/fold_trials.h"
#include "tests/support/process_probes.h"

TestSuite(fold, .timeout = 60);

static void check_variant(enum fold_variant variant) {
    if (!fold_variant_supported(variant))
        cr_skip_test("this processor has no %s", fold_variant_name(variant));
    cr_assert(fold_variant_passes(variant));
}

Test(fold, avx512_equals_the_reference) {
    check_variant(FOLD_AVX512);
}

Test(fold, avx2_equals_the_reference) {
    check_variant(FOLD_AVX2);
}

Test(fold, neon_equals_the_reference) {
    check_variant(FOLD_NEON);
}

Test(fold, plain_c_equals_the_reference) {
    check_variant(FOLD_PLAIN);
}

Test(fold, uses_the_widest_variant) {
    cr_assert(fold_variant_supported(fold_variant_best()));
    for (enum fold_variant wider = 0; wider < fold_variant_best(); wider++)
        cr_assert_not(fold_variant_supported(wider));
}

/* Answers worked out by hand, for the reference as much as for the fold. */
static void assert_folds_to(float expected, size_t count, const float *values,
                            const uint32_t *shares, bool compress) {
    struct fold_input inputs[4];
    for (size_t i = 0; i < count; i++)
        inputs[i] = (struct fold_input){&values[i], DTYPE_F32, shares[i], 1};
    void (*const folds[])(const struct fold_task *) = {fold_run, reference_fold};
    for (size_t i = 0; i < COUNT_OF(folds); i++) {
        float sum = 42;
        folds[i](&(struct fold_task){1, inputs, count, (void *[]){&sum}, 1, DTYPE_F32, 1, compress,
                                     false});
        cr_assert_arr_eq(&sum, &expected, sizeof sum, "%a is not %a", sum, expected);
    }
}

Test(fold, share_numbers_decide_the_order) {
    const float values[] = {0x1p24F, 1, 1, 1};
    assert_folds_to(0x1p24F + 2, 4, values, (uint32_t[]){0, 1, 2, 3}, false);
    assert_folds_to(0x1p24F, 4, values, (uint32_t[]){0, 1, 2, 4}, false);
    assert_folds_to(0x1p24F + 4, 4, values, (uint32_t[]){511, 512, 513, 1023}, false);
}

Test(fold, compression_rounds_every_node) {
    const float values[] = {256.5F, 1, 1};
    assert_folds_to(256, 3, values, (uint32_t[]){0, 1, 2}, true);
    assert_folds_to(258, 3, values, (uint32_t[]){0, 2, 3}, true);
}

Test(fold, keeps_signed_zeros_and_has_one_nan) {
    const uint32_t shares[] = {0, 5};
    assert_folds_to(-0.0F, 0, NULL, NULL, false);
    assert_folds_to(-0.0F, 2, (float[]){-0.0F, -0.0F}, shares, false);
    assert_folds_to(0.0F, 2, (float[]){0.0F, -0.0F}, shares, false);
    assert_folds_to(NAN, 2, (float[]){INFINITY, -INFINITY}, shares, false);
}

/* Sums the inputs in each aligned run of `width` shares, as workers do, and then folds the sums. */
static void fold_subtrees_first(const void *width_pointer, const struct fold_task *task) {
    uint32_t width = *(const uint32_t *)width_pointer;
    enum dtype wide = dtype_wide(task->output_dtype);
    size_t sum_bytes = task->elements * dtype_bytes(wide);
    char *memory = allocate(task->input_count, sum_bytes);
    struct fold_input sums[MAX_SHARES];
    struct fold_task top = *task;
    top.inputs = sums;
    top.input_count = 0;
    for (size_t first = 0, end = 0; first < task->input_count; first = end) {
        uint32_t node = task->inputs[first].share / width;
        while (end < task->input_count && task->inputs[end].share / width == node)
            end++;
        void *sum = memory + top.input_count * sum_bytes;
        fold_run(&(struct fold_task){task->elements, task->inputs + first, end - first, &sum, 1,
                                     wide, 1, task->compress, false});
        sums[top.input_count++] = (struct fold_input){sum, wide, node * width, 1};
    }
    fold_run(&top);
    free(memory);
}

Test(fold, summing_subtrees_first_gives_the_same_bits) {
    for (uint64_t seed = 1000; seed < 1330; seed++) {
        uint32_t width = 1U << seed % MAX_TREE_DEPTH;
        cr_assert(fold_case_passes(fold_case_random(seed, 200), fold_subtrees_first, &width));
    }
}

static void fold_left_to_right(const void *unused, const struct fold_task *task) {
    (void)unused;
    struct fold_input inputs[MAX_SHARES];
    struct fold_task chain = *task;
    chain.inputs = inputs;
    for (size_t i = 0; i < task->input_count; i++) {
        inputs[i] = task->inputs[i];
        if (task->input_count <= MAX_TREE_DEPTH)
            inputs[i].share = (1U << i) / 2;
    }
    fold_run(&chain);
}

Test(fold, the_cases_notice_another_order) {
    capture_log();
    int failures = 0;
    for (uint64_t seed = 0; seed < 100; seed++)
        failures += !fold_case_passes(fold_case_random(seed, 200), fold_left_to_right, NULL);
    cr_assert_gt(failures, 30);
    cr_assert_eq(times_logged("fold case"), failures);
}
