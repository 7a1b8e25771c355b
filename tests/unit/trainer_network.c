#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

#include "services/trainer/adam.h"
#include "services/trainer/formulas.h"
#include "tests/support/trainer_rig.h"

enum { SEED = 7, ROWS = 9, WIDEST = 19 };

/* Widths that leave a remainder for every size of vector. */
static const struct architecture SMALL = {
    .layer_count = 3, .widths = {7, WIDEST, 5, 3}, .max_rows = ROWS};
static const struct architecture LINEAR = {.layer_count = 1, .widths = {7, 3}, .max_rows = ROWS};
static const struct architecture LARGE = {
    .layer_count = 3, .widths = {100, 131, 67, 10}, .max_rows = 200};

static struct backend *cpu;
static struct problem problem;

static void open_cpu(void) {
    cpu = backend_open_cpu(1, &problem);
    cr_assert_not_null(cpu);
}

static void close_cpu(void) {
    cpu->close(cpu);
}

TestSuite(trainer_network, .init = open_cpu, .fini = close_cpu, .timeout = 60);

static float *floats(const struct tensor *tensor) {
    return tensor->view.data;
}

/* The network from its definition, in doubles, over the first ROWS examples. */

typedef double matrix[ROWS][WIDEST];

static void reference_linear(matrix values, const struct layer *layer) {
    const float *weight = floats(&layer->parameters[WEIGHT].value);
    matrix result = {0};
    for (size_t row = 0; row < ROWS; row++)
        for (size_t out = 0; out < layer->outputs; out++)
            for (size_t in = 0; in < layer->inputs; in++)
                result[row][out] += values[row][in] * weight[out * layer->inputs + in];
    memcpy(values, result, sizeof result);
}

static void reference_statistics(matrix values, size_t column, double *mean, double *variance) {
    *mean = *variance = 0;
    for (size_t row = 0; row < ROWS; row++)
        *mean += values[row][column] / ROWS;
    for (size_t row = 0; row < ROWS; row++)
        *variance += pow(values[row][column] - *mean, 2) / ROWS;
}

static void reference_activation(matrix values, const struct layer *layer, bool training,
                                 double dropout, uint64_t key) {
    for (size_t i = 0; i < layer->outputs; i++) {
        double mean = floats(&layer->buffers[RUNNING_MEAN])[i];
        double variance = floats(&layer->buffers[RUNNING_VARIANCE])[i];
        if (training)
            reference_statistics(values, i, &mean, &variance);
        double weight = floats(&layer->parameters[NORM_WEIGHT].value)[i];
        double bias = floats(&layer->parameters[NORM_BIAS].value)[i];
        for (size_t row = 0; row < ROWS; row++) {
            double value = (values[row][i] - mean) / sqrt(variance + 1e-5) * weight + bias;
            bool kept = random_fraction(key, row * layer->outputs + i) >= dropout;
            values[row][i] = kept ? fmax(value, 0) / (1 - dropout) : 0;
        }
    }
}

static void reference_input(matrix values, const struct examples *examples) {
    for (size_t row = 0; row < ROWS; row++)
        for (size_t i = 0; i < examples->features; i++)
            values[row][i] = examples->inputs[row * examples->features + i] / 255.0;
}

static double reference_loss(const struct rig *rig, bool training, double dropout) {
    matrix values = {0};
    reference_input(values, &rig->examples);
    const struct layer *layer = rig->network.layers;
    for (size_t i = 0; i + 1 < rig->network.layer_count; i++, layer++) {
        reference_linear(values, layer);
        reference_activation(values, layer, training, dropout, random_key(SEED, RANDOM_DROPOUT, i));
    }
    reference_linear(values, layer);
    const float *bias = floats(&layer->parameters[OUTPUT_BIAS].value);
    double loss = 0;
    for (size_t row = 0; row < ROWS; row++) {
        double total = 0;
        for (size_t i = 0; i < layer->outputs; i++)
            total += exp(values[row][i] + bias[i]);
        size_t label = rig->examples.labels[row];
        loss += (log(total) - values[row][label] - bias[label]) / ROWS;
    }
    return loss;
}

static double finite_difference(const struct rig *rig, float *value, double dropout) {
    const float original = *value, above = original + 1e-6F, below = original - 1e-6F;
    *value = above;
    double rise = reference_loss(rig, true, dropout);
    *value = below;
    rise -= reference_loss(rig, true, dropout);
    *value = original;
    return rise / ((double)above - below);
}

/* So that no weight is 1 and no bias 0, which would hide a term that was left out. */
static struct rig *briefly_trained(const struct architecture *architecture, size_t slot_offset) {
    struct rig *rig = rig_new(cpu, architecture, SEED, slot_offset);
    for (uint64_t step = 1; step <= 5; step++) {
        rig_pass(rig, 10 * step, architecture->max_rows, 0.1F, step);
        rig_update(rig, 0.05, step);
    }
    return rig;
}

static void check_gradients(const struct architecture *architecture, float dropout) {
    struct rig *rig = briefly_trained(architecture, 0);
    cr_assert_float_eq(rig_pass(rig, 0, ROWS, dropout, SEED).loss,
                       reference_loss(rig, true, dropout), 1e-5);
    for (size_t i = 0; i < rig->parameter_count; i++) {
        const struct parameter *parameter = rig->parameters[i];
        double largest = 0;
        for (size_t j = 0; j < parameter->value.count; j++) {
            double slope = finite_difference(rig, &floats(&parameter->value)[j], dropout);
            cr_assert_float_eq(parameter->gradient[j], slope, 1e-5, "%s[%zu] is %g, not %g",
                               parameter->value.name, j, parameter->gradient[j], slope);
            largest = fmax(largest, fabs(slope));
        }
        cr_assert_gt(largest, 1e-3, "%s is too flat to check", parameter->value.name);
    }
    rig_free(rig);
}

Test(trainer_network, gradients_match_finite_differences) {
    check_gradients(&SMALL, 0);
    check_gradients(&SMALL, 0.25F);
    check_gradients(&LINEAR, 0);
}

Test(trainer_network, running_statistics_follow_the_unbiased_estimates) {
    struct rig *rig = rig_new(cpu, &SMALL, SEED, 0);
    const struct layer *layer = rig->network.layers;
    rig_pass(rig, 0, ROWS, 0, SEED);
    matrix values = {0};
    reference_input(values, &rig->examples);
    reference_linear(values, layer);
    for (size_t i = 0; i < layer->outputs; i++) {
        double mean, variance;
        reference_statistics(values, i, &mean, &variance);
        cr_assert_float_eq(floats(&layer->buffers[RUNNING_MEAN])[i], 0.1 * mean, 1e-6);
        cr_assert_float_eq(floats(&layer->buffers[RUNNING_VARIANCE])[i],
                           0.9 + 0.1 * variance * ROWS / (ROWS - 1), 1e-6);
    }
    cr_assert_eq(*(int64_t *)layer->buffers[BATCHES_TRACKED].view.data, 1);
    rig_free(rig);
}

Test(trainer_network, evaluation_uses_running_statistics_and_changes_nothing) {
    struct rig *rig = briefly_trained(&SMALL, 0), *twin = briefly_trained(&SMALL, 0);
    rig->examples.count = ROWS;
    rig->network.max_rows = 4; /* three passes, the last of one row */
    cr_assert_float_eq(rig_evaluate(rig).loss, reference_loss(rig, false, 0), 1e-5);
    cr_assert(rig_tensors_equal(rig, twin));
    rig_free(rig);
    rig_free(twin);
}

Test(trainer_network, training_fits_the_examples) {
    struct rig *rig = rig_new(cpu, &LARGE, SEED, 0);
    rig->examples.count = LARGE.max_rows;
    cr_assert_lt(rig_evaluate(rig).accuracy, 0.2);
    for (uint64_t step = 1; step <= 80; step++) {
        rig_pass(rig, 0, LARGE.max_rows, 0.1F, step);
        rig_update(rig, 0.01 * cosine_decay(step, 80), step);
    }
    cr_assert_eq(rig_evaluate(rig).accuracy, 1);
    rig_free(rig);
}

Test(trainer_network, a_share_depends_on_neither_its_slots_nor_earlier_shares) {
    struct rig *fresh = briefly_trained(&LARGE, 0), *used = briefly_trained(&LARGE, 64);
    cr_assert(rig_tensors_equal(fresh, used));
    for (size_t rows = 1; rows < LARGE.max_rows; rows += 11) {
        rig_pass(used, 50, LARGE.max_rows - rows, 0.5F, 99);
        rig_evaluate(used);
        cr_assert_eq(rig_pass(fresh, 0, rows, 0.2F, SEED).loss,
                     rig_pass(used, 0, rows, 0.2F, SEED).loss);
        cr_assert(rig_gradients_equal(fresh, used));
    }
    rig_free(fresh);
    rig_free(used);
}

Test(trainer_network, every_bit_of_a_seed_counts) {
    struct rig *rig = rig_new(cpu, &SMALL, SEED, 0), *twin = rig_new(cpu, &SMALL, SEED, 0);
    rig_pass(rig, 0, ROWS, 0.5F, SEED);
    for (int bit = 0; bit < 64; bit++) {
        rig_pass(twin, 0, ROWS, 0.5F, SEED ^ (uint64_t)1 << bit);
        cr_assert_not(rig_gradients_equal(rig, twin));
    }
    cr_assert(network_initialize(&rig->network, SEED, &problem));
    for (int bit = 0; bit < 64; bit++) {
        cr_assert(network_initialize(&twin->network, SEED ^ (uint64_t)1 << bit, &problem));
        cr_assert_not(rig_tensors_equal(rig, twin));
    }
    rig_free(rig);
    rig_free(twin);
}

Test(trainer_network, initializing_erases_all_earlier_work) {
    struct rig *used = briefly_trained(&SMALL, 0), *fresh = rig_new(cpu, &SMALL, SEED, 0);
    cr_assert_not(rig_tensors_equal(used, fresh));
    cr_assert(network_initialize(&used->network, SEED, &problem));
    cr_assert(rig_tensors_equal(used, fresh));
    rig_free(used);
    rig_free(fresh);
}

Test(trainer_network, dropout_drops_its_fraction) {
    enum { DRAWS = 100000 };
    size_t dropped = 0;
    for (uint32_t i = 0; i < DRAWS; i++)
        dropped += random_fraction(random_key(SEED, RANDOM_DROPOUT, 0), i) < 0.3F;
    cr_assert_float_eq((double)dropped / DRAWS, 0.3, 0.005);
}

Test(trainer_network, shares_of_one_sample_stay_finite) {
    struct rig *rig = briefly_trained(&SMALL, 0);
    for (uint64_t step = 6; step < 20; step++) {
        cr_assert(isfinite(rig_pass(rig, step, 1, 0.1F, step).loss));
        rig_update(rig, 0.05, step);
    }
    for (size_t i = 0; i < rig->tensor_count; i++)
        for (size_t j = 0; j < rig->tensors[i]->count; j++)
            cr_assert(isfinite(floats(rig->tensors[i])[j]), "%s", rig->tensors[i]->name);
    rig_free(rig);
}

Test(trainer_network, adam_matches_its_definition) {
    struct rig *rig = rig_new(cpu, &LINEAR, SEED, 0);
    const struct parameter *parameter = rig->parameters[WEIGHT];
    double value = *floats(&parameter->value), first = 0, second = 0;
    for (int step = 1; step <= 50; step++) {
        double gradient = *parameter->gradient = sinf((float)step);
        rig_update(rig, 0.01, step);
        first = 0.9 * first + 0.1 * gradient;
        second = 0.999 * second + 0.001 * gradient * gradient;
        value -=
            0.01 * first / (1 - pow(0.9, step)) / (sqrt(second / (1 - pow(0.999, step))) + 1e-8);
        cr_assert_float_eq(*floats(&parameter->value), value, 1e-6);
    }
    rig_free(rig);
}

Test(trainer_network, adam_moments_are_never_denormal) {
    struct rig *rig = rig_new(cpu, &SMALL, SEED, 0);
    const struct parameter *parameter = rig->parameters[WEIGHT];
    size_t denormals = 0;
    for (uint64_t step = 1; step <= 2000; step++) {
        for (size_t i = 0; i < parameter->value.count; i++)
            parameter->gradient[i] = step == 1 ? ldexpf(1, -(int)i) : 0;
        rig_update(rig, 0.01, step);
        for (size_t i = 0; i < parameter->value.count; i++)
            denormals += fpclassify(floats(&parameter->first_moment)[i]) == FP_SUBNORMAL ||
                         fpclassify(floats(&parameter->second_moment)[i]) == FP_SUBNORMAL;
    }
    cr_assert_eq(denormals, 0);
    cr_assert_eq(*floats(&parameter->first_moment), 0);
    rig_free(rig);
}

Test(trainer_network, cosine_decay_runs_from_one_to_zero) {
    cr_assert_eq(cosine_decay(1, 100), 1);
    cr_assert_float_eq(cosine_decay(51, 100), 0.5, 1e-12);
    cr_assert_float_eq(cosine_decay(100, 100), (1 + cos(0.99 * M_PI)) / 2, 1e-12);
}

Test(trainer_network, a_missing_cuda_module_is_named) {
    cr_assert_null(backend_open_cuda("no-such-folder", 0, &problem));
    cr_assert_not_null(strstr(problem.text, "no-such-folder/libreknit-trainer-cuda.so"));
}
