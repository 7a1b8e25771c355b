/* The arithmetic of every built-in policy, on every type. */
#include <criterion/criterion.h>

#include "services/buffers/policy.h"
#include "tests/support/random.h"
#include "tests/support/reference_fold.h"

TestSuite(policy, .timeout = 60);

enum { SHARES = 9, ELEMENTS = 1100, BYTES = ELEMENTS * 8, MEAN = 0, OWN = 1 };

/* Two buffers: OWN, which is under test, and the running mean that batch_norm looks at. */
static struct {
    struct poll poll;
    enum dtype dtype;
    size_t elements;
    double weights[SHARES];
    uint8_t committed[2][BYTES], bytes[SHARES][2][BYTES], merged[BYTES];
    ValueRule rules[2];
    Value values[SHARES][2], *pointers[SHARES][2];
    ShareValues shares[SHARES];
} step;

/* As workers would tell it. False if the committed value stands. */
static bool merge(enum policy policy, uint32_t shares, double momentum) {
    size_t bytes = step.elements * dtype_bytes(step.dtype);
    step.poll.share_count = shares;
    for (uint32_t share = 0; share < shares; share++) {
        ShareValues *given = &step.shares[share];
        *given = *PART(ShareValues, share_values, .share = share, .shares = shares,
                       .weight = step.weights[share], .values = step.pointers[share]);
        for (uint32_t i = policy == POLICY_BATCH_NORM ? MEAN : OWN; i <= OWN; i++) {
            bool changed = memcmp(step.bytes[share][i], step.committed[i], bytes) != 0;
            step.rules[i] = *PART(ValueRule, value_rule, .dtype = step.dtype,
                                  .policy = i == OWN ? policy : POLICY_MEAN, .momentum = momentum,
                                  .committed = {bytes, step.committed[i]}, .running_mean = MEAN);
            step.values[share][i] = *PART(
                Value, value, .tensor = i, .data = {changed ? bytes : 0, step.bytes[share][i]},
                .rule = share || policy == POLICY_FIRST ? NULL : &step.rules[i]);
            if (!share || (changed && policy != POLICY_FIRST))
                given->values[given->n_values++] = &step.values[share][i];
        }
        step.poll.shares[share] = given;
    }
    struct error error;
    cr_assert(poll_check(&step.poll, &error), "%s", error.text);
    if (!poll_is_changed(&step.poll, &step.values[0][OWN]))
        return false;
    policy_apply(&step.poll, &step.values[0][OWN], step.merged);
    return true;
}

static __int128 load_whole(const uint8_t *data, size_t element) {
    int64_t wide;
    int32_t narrow;
    memcpy(&wide, data + element * sizeof wide, sizeof wide);
    memcpy(&narrow, data + element * sizeof narrow, sizeof narrow);
    return step.dtype == DTYPE_I64 ? wide : step.dtype == DTYPE_I32 ? narrow : data[element];
}

static void store_whole(uint8_t *data, size_t element, __int128 value) {
    memcpy(data + element * dtype_bytes(step.dtype), &value, dtype_bytes(step.dtype));
}

static double share_float(uint32_t share, int buffer, size_t element) {
    return reference_load(step.bytes[share][buffer], element, step.dtype);
}

static void fill_randomly(uint64_t *random, uint8_t *data) {
    for (size_t i = 0; i < step.elements; i++)
        if (dtype_is_float(step.dtype))
            reference_store(data, i, step.dtype, (double)(int32_t)random_next(random) / 3e8);
        else
            store_whole(data, i,
                        step.dtype == DTYPE_BOOL ? random_below(random, 2) : random_next(random));
}

/* The last share always counts and always differs, so that the policy runs. */
static void deal_randomly(uint64_t *random, enum dtype dtype, uint32_t shares) {
    step.dtype = dtype;
    step.elements = 64 + random_below(random, ELEMENTS - 64);
    for (int buffer = MEAN; buffer <= OWN; buffer++) {
        fill_randomly(random, step.committed[buffer]);
        for (uint32_t share = 0; share < shares; share++)
            if (share + 1 == shares || random_below(random, 3))
                fill_randomly(random, step.bytes[share][buffer]);
            else
                memcpy(step.bytes[share][buffer], step.committed[buffer], BYTES);
    }
    for (uint32_t share = 0; share < shares; share++)
        step.weights[share] = 0.3 * (double)(random_below(random, 4) + (share + 1 == shares));
}

static __int128 expected_whole(enum policy policy, uint32_t shares, size_t element) {
    __int128 committed = load_whole(step.committed[OWN], element), sum = 0;
    __int128 least = INT64_MAX, most = INT64_MIN;
    for (uint32_t share = 0; share < shares; share++) {
        __int128 value = load_whole(step.bytes[share][OWN], element);
        sum += policy == POLICY_DELTA ? value - committed : value;
        least = MIN(least, value);
        most = MAX(most, value);
    }
    return policy == POLICY_MIN     ? least
           : policy == POLICY_MAX   ? most
           : policy == POLICY_DELTA ? committed + sum
                                    : sum;
}

static double expected_pooled(uint32_t shares, size_t element, double momentum) {
    double weight = 0, mean = 0, variance = 0, spread = 0;
    for (uint32_t share = 0; share < shares; share++) {
        weight += step.weights[share];
        mean += step.weights[share] * share_float(share, MEAN, element);
        variance += step.weights[share] * share_float(share, OWN, element);
    }
    for (uint32_t share = 0; share < shares; share++) {
        double distance = share_float(share, MEAN, element) - mean / weight;
        spread += step.weights[share] * (distance * distance);
    }
    return variance / weight + spread / weight / momentum;
}

static double expected_float(enum policy policy, uint32_t shares, size_t element) {
    double committed = reference_load(step.committed[OWN], element, step.dtype);
    double changes = 0, least = INFINITY, most = -INFINITY;
    for (uint32_t share = 0; share < shares; share++) {
        changes += share_float(share, OWN, element) - committed;
        least = fmin(least, share_float(share, OWN, element));
        most = fmax(most, share_float(share, OWN, element));
    }
    double result = policy == POLICY_MIN     ? least
                    : policy == POLICY_MAX   ? most
                    : policy == POLICY_DELTA ? committed + changes
                                             : expected_pooled(shares, element, 0.1);
    return step.dtype == DTYPE_F64 ? result : (float)result;
}

static void expected_fold(enum policy policy, uint32_t shares, void *expected) {
    struct fold_input inputs[SHARES];
    struct fold_task task = {.elements = step.elements,
                             .inputs = inputs,
                             .outputs = &expected,
                             .output_count = 1,
                             .output_dtype = step.dtype,
                             .divisor = policy == POLICY_SUM};
    for (uint32_t share = 0; share < shares; share++) {
        double weight = policy == POLICY_SUM ? 1 : step.weights[share];
        task.divisor += policy == POLICY_SUM ? 0 : weight;
        if (weight > 0)
            inputs[task.input_count++] =
                (struct fold_input){step.bytes[share][OWN], step.dtype, share, weight};
    }
    reference_fold(&task);
}

static void expect_as_defined(enum policy policy, uint32_t shares) {
    static uint8_t expected[BYTES];
    if (policy == POLICY_FIRST)
        memcpy(expected, step.bytes[0][OWN], BYTES);
    else if (dtype_is_float(step.dtype) && (policy == POLICY_MEAN || policy == POLICY_SUM))
        expected_fold(policy, shares, expected);
    else
        for (size_t i = 0; i < step.elements; i++)
            if (dtype_is_float(step.dtype))
                reference_store(expected, i, step.dtype, expected_float(policy, shares, i));
            else
                store_whole(expected, i, expected_whole(policy, shares, i));
    const uint8_t *result = merge(policy, shares, 0.1) ? step.merged : step.committed[OWN];
    cr_assert(memcmp(result, expected, step.elements * dtype_bytes(step.dtype)) == 0,
              "%s on %s with %u shares", policy_name(policy), dtype_name(step.dtype), shares);
}

Test(policy, each_has_the_bits_of_its_definition_on_each_type) {
    const enum policy policies[] = {POLICY_FIRST, POLICY_MEAN, POLICY_SUM,       POLICY_DELTA,
                                    POLICY_MIN,   POLICY_MAX,  POLICY_BATCH_NORM};
    uint64_t random = 1;
    for (uint32_t shares = 1; shares <= SHARES; shares++)
        for (enum dtype dtype = 0; dtype < DTYPE_COUNT; dtype++) {
            deal_randomly(&random, dtype, shares);
            for (size_t i = 0; i < COUNT_OF(policies); i++)
                if (policy_suits(policies[i], dtype))
                    expect_as_defined(policies[i], shares);
        }
}

/* One element, and two shares of weight 1. */
static void set_floats(enum dtype dtype, double committed, double first, double second) {
    step.dtype = dtype;
    step.elements = 1;
    step.weights[0] = step.weights[1] = 1;
    reference_store(step.committed[OWN], 0, dtype, committed);
    reference_store(step.bytes[0][OWN], 0, dtype, first);
    reference_store(step.bytes[1][OWN], 0, dtype, second);
}

static void expect_float(enum policy policy, double expected) {
    uint8_t bytes[8];
    reference_store(bytes, 0, step.dtype, expected);
    cr_assert(merge(policy, 2, 0));
    cr_expect(memcmp(bytes, step.merged, dtype_bytes(step.dtype)) == 0, "%s on %s: %g, not %g",
              policy_name(policy), dtype_name(step.dtype),
              reference_load(step.merged, 0, step.dtype), expected);
}

Test(policy, a_nan_wins_and_minus_zero_is_below_zero) {
    const double cases[][4] = {
        {0.0, -0.0, -0.0, 0.0}, {NAN, 1, NAN, NAN}, {-INFINITY, 2, -INFINITY, 2}};
    for (enum dtype dtype = 0; dtype_is_float(dtype); dtype++)
        for (size_t i = 0; i < 2 * COUNT_OF(cases); i++) {
            const double *values = cases[i / 2];
            set_floats(dtype, 5, values[i % 2], values[1 - i % 2]);
            expect_float(POLICY_MIN, values[2]);
            expect_float(POLICY_MAX, values[3]);
        }
}

Test(policy, delta_keeps_an_element_that_nobody_changed) {
    const double kept[] = {INFINITY, -0.0};
    for (size_t i = 0; i < COUNT_OF(kept); i++) {
        set_floats(DTYPE_F32, kept[i], kept[i], kept[i]);
        step.elements = 2;
        reference_store(step.bytes[1][OWN], 1, DTYPE_F32, 1);
        expect_float(POLICY_DELTA, kept[i]);
    }
}

Test(policy, a_counter_is_exact_beyond_a_double_and_wraps_beyond_its_type) {
    const struct {
        enum dtype dtype;
        int64_t committed, each, expected;
    } cases[] = {{DTYPE_I64, INT64_MAX - 2, INT64_MAX - 1, INT64_MAX},
                 {DTYPE_I64, INT64_MAX - 1, INT64_MAX, INT64_MIN},
                 {DTYPE_I32, INT32_MIN + 1, INT32_MIN, INT32_MAX},
                 {DTYPE_U8, 250, 255, 4}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        step.dtype = cases[i].dtype;
        step.elements = 1;
        store_whole(step.committed[OWN], 0, cases[i].committed);
        store_whole(step.bytes[0][OWN], 0, cases[i].each);
        store_whole(step.bytes[1][OWN], 0, cases[i].each);
        cr_assert(merge(POLICY_DELTA, 2, 0));
        cr_expect(load_whole(step.merged, 0) == cases[i].expected, "case %zu", i);
    }
}

Test(policy, a_buffer_that_no_share_changed_bypasses_its_policy) {
    set_floats(DTYPE_F32, 0.1, 0.1, 0.1);
    for (enum policy policy = POLICY_FIRST; policy <= POLICY_MAX; policy++)
        cr_expect_not(merge(policy, 2, 0), "%s", policy_name(policy));
}

Test(policy, a_share_of_weight_0_counts_only_where_weights_do_not) {
    set_floats(DTYPE_F32, 1, 3, NAN);
    step.weights[1] = 0;
    expect_float(POLICY_MEAN, 3);
    expect_float(POLICY_MAX, NAN);
    set_floats(DTYPE_F32, 1, 1, 7);
    step.weights[1] = 0;
    cr_expect_not(merge(POLICY_MEAN, 2, 0));
    expect_float(POLICY_SUM, 8);
}

/* Rounding differs between the two ways, hence a tolerance. */
Test(policy, batch_norm_gives_the_statistics_of_the_whole_batch) {
    const double samples[] = {1, 2, 6, 10, 14, -3, 5}, momentum = 0.25;
    const size_t starts[] = {0, 3, 5, 7, 0, 7}; /* three shares, then the whole batch */
    double running_var[5];
    set_floats(DTYPE_F64, 2, 0, 0);
    for (size_t i = 0; i < 5; i += 1 + (i == 2)) {
        double count = (double)(starts[i + 1] - starts[i]), mean = 0, variance = 0;
        for (size_t j = starts[i]; j < starts[i + 1]; j++)
            mean += samples[j] / count;
        for (size_t j = starts[i]; j < starts[i + 1]; j++)
            variance += (samples[j] - mean) * (samples[j] - mean) / count;
        running_var[i] = (1 - momentum) * 2 + momentum * variance;
        step.weights[i] = count;
        reference_store(step.bytes[i][MEAN], 0, DTYPE_F64, momentum * mean);
        reference_store(step.bytes[i][OWN], 0, DTYPE_F64, running_var[i]);
    }
    cr_assert(merge(POLICY_BATCH_NORM, 3, momentum));
    cr_expect_float_eq(reference_load(step.merged, 0, DTYPE_F64), running_var[4], 1e-12);
}
