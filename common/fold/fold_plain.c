/* No intrinsics: the compiler makes what it can of the baseline instruction set. */
#include "common/fold/variants.h"

#define VECTOR_BYTES 16
#define TARGET
#include "common/fold/kernel.h"

typedef uint16_t halves __attribute__((vector_size(VECTOR_BYTES / 2)));

enum {
    F32_INFINITY = 0x7f800000,
    F16_INFINITY = 0x7c00,
    F16_QUIET_NAN = 0x7e00,
    F16_SHIFT = 13,               /* fraction bits that f32 has and f16 lacks */
    F16_REBIAS = (127 - 15) << 23 /* the difference of the exponents' biases, in place */
};

INLINE vector load_halves(const void *data) {
    halves values;
    memcpy(&values, data, sizeof values);
    return __builtin_convertvector(values, vector);
}

INLINE vector choose(vector mask, vector if_set, vector if_clear) {
    return (mask & if_set) | (~mask & if_clear);
}

INLINE vector load_bf16(const void *data) {
    return load_halves(data) << 16;
}

INLINE vector load_f16(const void *data) {
    vector bits = load_halves(data);
    vector size = bits & 0x7fff;
    /* Multiplying corrects the bias and normalises a denormal at once. */
    vector finite = (vector)((floats)(size << F16_SHIFT) * 0x1p112F);
    return finite | ((vector)(size >= F16_INFINITY) & F32_INFINITY) | (bits ^ size) << 16;
}

INLINE vector pack_lower_halves(vector low, vector high) {
    const halves both[] = {__builtin_convertvector(low, halves),
                           __builtin_convertvector(high, halves)};
    vector packed;
    memcpy(&packed, both, sizeof packed);
    return packed;
}

INLINE vector pack_upper_halves(vector low, vector high) {
    return pack_lower_halves(low >> 16, high >> 16);
}

INLINE vector round_to_f16(vector value) {
    vector size = value & 0x7fffffff;
    vector bits = (round_off(size, F16_SHIFT) - F16_REBIAS) >> F16_SHIFT;
    /* The last place of 0.5 is worth the smallest f16, so the adder rounds a denormal for us. */
    vector denormal = (vector)((floats)size + 0.5F) & 0xffff;
    bits = choose((vector)((floats)size < 0x1p-14F), denormal, bits);
    bits = choose((vector)((floats)size >= 0x1p16F), (vector){0} + F16_INFINITY, bits);
    return choose((vector)(size > F32_INFINITY), (vector){0} + F16_QUIET_NAN,
                  bits | (value ^ size) >> 16);
}

INLINE vector pack_f16(vector low, vector high) {
    return pack_lower_halves(round_to_f16(low), round_to_f16(high));
}

INLINE void stream(void *data, vector value) {
    memcpy(data, &value, sizeof value);
}

INLINE void end_streaming(void) {}

void fold_plain(const struct fold_task *task, size_t first, size_t end) {
    fold_elements(task, first, end);
}
