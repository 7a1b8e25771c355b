/* The arithmetic of one element, compiled for both the CPU and the GPU. */
#ifndef REKNIT_TRAINER_FORMULAS_H
#define REKNIT_TRAINER_FORMULAS_H

#include <math.h>

#include "services/trainer/backend.h"

#ifdef __CUDACC__
#define FORMULA static inline __host__ __device__
#else
#define FORMULA static inline __attribute__((always_inline))
#endif

/* PyTorch's defaults. */
#define NORM_MOMENTUM 0.1F
#define NORM_EPSILON 1e-5F
#define ADAM_BETA1 0.9
#define ADAM_BETA2 0.999
#define ADAM_EPSILON 1e-8F

/* Far too small to move a weight, yet its square is far above the denormal numbers. */
#define NEGLIGIBLE 1e-15F

/* Random numbers are hashes of a key and an index: there is no generator to save, and no order in
 * which they must be drawn. */

enum random_purpose { RANDOM_WEIGHTS, RANDOM_DROPOUT, RANDOM_PATTERNS, RANDOM_NOISE };

FORMULA uint64_t mix64(uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebU;
    return bits ^ bits >> 31;
}

FORMULA uint32_t mix32(uint32_t bits) {
    bits = (bits ^ bits >> 16) * 0x85ebca6bU;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35U;
    return bits ^ bits >> 16;
}

FORMULA uint64_t random_key(uint64_t seed, enum random_purpose purpose, uint32_t part) {
    return mix64(mix64(seed) + ((uint64_t)(purpose + 1) << 32 | part));
}

/* In 32-bit arithmetic, which every vector unit has. */
FORMULA uint32_t random_bits(uint64_t key, uint32_t index) {
    return mix32(mix32(index + (uint32_t)key) ^ (uint32_t)(key >> 32));
}

/* From 0 up to, but not including, 1. */
FORMULA float random_fraction(uint64_t key, uint32_t index) {
    return (float)(int32_t)(random_bits(key, index) >> 8) / (1 << 24);
}

/* Many CPUs take a hundred times longer over a denormal number. Flushing by hand, rather than by a
 * processor mode, gives the same bits everywhere. */
FORMULA float flush_below(float value, float least) {
    return fabsf(value) < least ? 0 : value;
}

FORMULA int left_stride(const struct product *op) {
    return op->left_transposed ? op->rows : op->depth;
}

FORMULA int right_stride(const struct product *op) {
    return op->right_transposed ? op->depth : op->columns;
}

FORMULA float widen_byte(uint8_t byte) {
    return (float)byte * (1.0F / 255);
}

FORMULA float inverse_deviation_of(float variance) {
    return 1 / sqrtf(variance + NORM_EPSILON);
}

/* `squares` is the sum of the column's squared distances from `mean`. A single row has no variance
 * to estimate, and leaves the statistics as they are. */
FORMULA void track_statistics(const struct activation *op, size_t column, float mean,
                              float squares) {
    if (op->rows < 2)
        return;
    float variance = squares / (float)(op->rows - 1);
    op->running_mean[column] += NORM_MOMENTUM * (mean - op->running_mean[column]);
    op->running_variance[column] += NORM_MOMENTUM * (variance - op->running_variance[column]);
}

FORMULA void recall_column(const struct activation *op, size_t column) {
    op->mean[column] = op->running_mean[column];
    op->inverse_deviation[column] = inverse_deviation_of(op->running_variance[column]);
}

FORMULA float dropout_scale(float dropout) {
    return 1 / (1 - dropout);
}

FORMULA void activate_element(const struct activation *op, size_t at, size_t column) {
    float normalized = (op->values[at] - op->mean[column]) * op->inverse_deviation[column];
    float value = normalized * op->weight[column] + op->bias[column];
    bool stopped = (value < 0) | (random_fraction(op->dropout_key, at) < op->dropout);
    op->values[at] = normalized;
    op->output[at] = stopped ? 0 : value * dropout_scale(op->dropout);
}

/* The output shows what ReLU or dropout stopped, so no mask is kept. */
FORMULA float relu_dropout_backward(float gradient, float output, float dropout) {
    return output > 0 ? gradient * dropout_scale(dropout) : 0;
}

/* From the gradient of batch norm's output, and those of its parameters, to that of its input. */
FORMULA float norm_backward(const struct activation *op, size_t at, size_t column, float gradient,
                            float weight_gradient, float bias_gradient) {
    float through_statistics =
        (bias_gradient + op->values[at] * weight_gradient) * (1 / (float)op->rows);
    return op->weight[column] * op->inverse_deviation[column] * (gradient - through_statistics);
}

/* In doubles, so that the last bit of a maths library's exp and log is rounded away. */
FORMULA void classify_row(const struct classification *op, size_t row) {
    const float *logits = op->logits + row * op->classes, *bias = op->bias;
    float *gradient = op->gradient + row * op->classes;
    size_t label = op->labels[row], best = 0;
    for (size_t i = 1; i < op->classes; i++)
        if (logits[i] + bias[i] > logits[best] + bias[best])
            best = i;

    double peak = logits[best] + bias[best], total = 0;
    for (size_t i = 0; i < op->classes; i++) {
        gradient[i] = (float)exp(logits[i] + bias[i] - peak);
        total += gradient[i];
    }
    for (size_t i = 0; i < op->classes; i++) {
        double error = gradient[i] / total - (i == label);
        gradient[i] = flush_below((float)(error / (double)op->rows), NEGLIGIBLE);
    }
    op->outcomes[row].loss = (float)(log(total) + peak - (logits[label] + bias[label]));
    op->outcomes[row].correct = best == label;
}

/* Only operations that IEEE 754 rounds exactly, so the bits are the same on any device. */
FORMULA void adam_element(const struct adam_update *op, size_t i) {
    float gradient = flush_below(op->gradients[i], NEGLIGIBLE);
    float first = (float)ADAM_BETA1 * op->first_moments[i] + (float)(1 - ADAM_BETA1) * gradient;
    float second =
        (float)ADAM_BETA2 * op->second_moments[i] + (float)(1 - ADAM_BETA2) * (gradient * gradient);
    op->first_moments[i] = flush_below(first, NEGLIGIBLE);
    op->second_moments[i] = flush_below(second, NEGLIGIBLE * NEGLIGIBLE);
    op->values[i] -= op->step_size * first / (sqrtf(second) * op->deviation_scale + ADAM_EPSILON);
}

#endif
