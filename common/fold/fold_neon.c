#include "common/fold/variants.h"

#ifdef __aarch64__

#include <arm_neon.h>

#define VECTOR_BYTES 16
#define TARGET
#include "common/fold/kernel.h"

INLINE vector choose(vector mask, vector if_set, vector if_clear) {
    return vbslq_u32(mask, if_set, if_clear);
}

INLINE vector load_bf16(const void *data) {
    return (vector)vshll_n_u16((uint16x4_t)vld1_u8(data), 16);
}

INLINE vector load_f16(const void *data) {
    return (vector)vcvt_f32_f16((float16x4_t)vld1_u8(data));
}

INLINE vector pack_upper_halves(vector low, vector high) {
    return (vector)vuzp2q_u16((uint16x8_t)low, (uint16x8_t)high);
}

INLINE vector pack_f16(vector low, vector high) {
    return (vector)vcvt_high_f16_f32(vcvt_f16_f32((float32x4_t)low), (float32x4_t)high);
}

/* Arm cores notice whole lines being written, and stop fetching them. */
INLINE void stream(void *data, vector value) {
    memcpy(data, &value, sizeof value);
}

INLINE void end_streaming(void) {}

void fold_neon(const struct fold_task *task, size_t first, size_t end) {
    fold_elements(task, first, end);
}

#endif
