/* The fold as its definition reads: one element at a time, down the tree by recursion. It shares no
 * code with any tuned path, and expects the default floating-point mode. */
#ifndef REKNIT_TESTS_REFERENCE_FOLD_H
#define REKNIT_TESTS_REFERENCE_FOLD_H

#include <math.h>
#include <string.h>

#include "common/base/basics.h"
#include "common/fold/fold.h"

/* A 16-bit float is a sign, an exponent, and this many bits of fraction. */
static inline int reference_fraction_bits(enum dtype dtype) {
    return dtype == DTYPE_F16 ? 10 : 7;
}

static inline int reference_bias(enum dtype dtype) {
    return dtype == DTYPE_F16 ? 15 : 127;
}

static inline double reference_decode(uint16_t bits, enum dtype dtype) {
    int fraction_bits = reference_fraction_bits(dtype);
    int bias = reference_bias(dtype);
    int exponent = (bits & 0x7fff) >> fraction_bits;
    int fraction = bits & ((1 << fraction_bits) - 1);
    double size;
    if (exponent == 2 * bias + 1)
        size = fraction ? NAN : INFINITY;
    else if (exponent == 0)
        size = ldexp(fraction, 1 - bias - fraction_bits);
    else
        size = ldexp(fraction + (1 << fraction_bits), exponent - bias - fraction_bits);
    return bits >> 15 ? -size : size;
}

/* To nearest, ties to even. */
static inline uint16_t reference_encode(double value, enum dtype dtype) {
    int fraction_bits = reference_fraction_bits(dtype);
    int bias = reference_bias(dtype);
    int infinity = (2 * bias + 1) << fraction_bits;
    int sign = signbit(value) ? 0x8000 : 0;
    if (isnan(value))
        return (uint16_t)(infinity | 1 << (fraction_bits - 1));
    if (fabs(value) >= ldexp(1, bias + 1))
        return (uint16_t)(sign | infinity);
    int exponent = fabs(value) < ldexp(1, 1 - bias) ? 1 - bias : ilogb(value);
    /* This counts the hidden bit, which carries into the exponent, as rounding up may too. */
    int steps = (int)rint(ldexp(fabs(value), fraction_bits - exponent));
    return (uint16_t)(sign | (((exponent + bias - 1) << fraction_bits) + steps));
}

/* A double holds a value of any float type exactly. */
static inline double reference_load(const void *data, size_t element, enum dtype dtype) {
    union {
        double f64;
        float f32;
        uint16_t bits;
    } raw;
    memcpy(&raw, (const char *)data + element * dtype_bytes(dtype), dtype_bytes(dtype));
    if (dtype == DTYPE_F64)
        return raw.f64;
    return dtype == DTYPE_F32 ? raw.f32 : reference_decode(raw.bits, dtype);
}

static inline void reference_store(void *data, size_t element, enum dtype dtype, double value) {
    union {
        double f64;
        float f32;
        uint16_t bits;
    } raw;
    if (dtype == DTYPE_F64)
        raw.f64 = isnan(value) ? (double)NAN : value;
    else if (dtype == DTYPE_F32)
        raw.f32 = isnan(value) ? NAN : (float)value;
    else
        raw.bits = reference_encode(value, dtype);
    memcpy((char *)data + element * dtype_bytes(dtype), &raw, dtype_bytes(dtype));
}

static inline double reference_apply(const struct fold_task *task, double a, char sign, double b) {
    if (task->output_dtype == DTYPE_F64)
        return sign == '+' ? a + b : sign == '*' ? a * b : a / b;
    float x = (float)a;
    float y = (float)b;
    float result = sign == '+' ? x + y : sign == '*' ? x * y : x / y;
    return task->compress ? reference_decode(reference_encode(result, DTYPE_BF16), DTYPE_BF16)
                          : result;
}

/* The node over `shares` shares from `first`, among which lie `count` inputs from `input` on. An
 * input stands at the leaf of its first share, and every other leaf is absent. */
static inline double reference_node(const struct fold_task *task, size_t element, uint32_t first,
                                    uint32_t shares, size_t input, size_t count) {
    if (count == 0)
        return -0.0;
    if (shares == 1) {
        const struct fold_input *leaf = &task->inputs[input];
        return reference_apply(task, leaf->weight, '*',
                               reference_load(leaf->data, element, leaf->dtype));
    }
    uint32_t half = shares / 2;
    size_t left = 0;
    while (left < count && task->inputs[input + left].share < first + half)
        left++;
    return reference_apply(
        task, reference_node(task, element, first, half, input, left), '+',
        reference_node(task, element, first + half, half, input + left, count - left));
}

static inline void reference_fold(const struct fold_task *task) {
    /* Any root that covers the last input gives the same sum, and a low one is quicker. */
    uint32_t shares = 1;
    while (task->input_count && shares <= task->inputs[task->input_count - 1].share)
        shares *= 2;
    for (size_t element = 0; element < task->elements; element++) {
        double sum = reference_node(task, element, 0, shares, 0, task->input_count);
        double quotient = reference_apply(task, sum, '/', task->divisor);
        for (size_t i = 0; i < task->output_count; i++)
            reference_store(task->outputs[i], element, task->output_dtype, quotient);
    }
}

#endif
