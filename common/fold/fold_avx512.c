#include "common/fold/variants.h"

#ifdef __x86_64__

#include <immintrin.h>

#define VECTOR_BYTES 64
#define TARGET __attribute__((target("avx512f")))
#include "common/fold/kernel.h"

INLINE vector join(__m256i low, __m256i high) {
    return (vector)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

INLINE vector choose(vector mask, vector if_set, vector if_clear) {
    return (mask & if_set) | (~mask & if_clear);
}

INLINE vector load_bf16(const void *data) {
    return (vector)_mm512_cvtepu16_epi32(_mm256_loadu_si256(data)) << 16;
}

INLINE vector load_f16(const void *data) {
    return (vector)_mm512_cvtph_ps(_mm256_loadu_si256(data));
}

INLINE vector pack_upper_halves(vector low, vector high) {
    return join(_mm512_cvtepi32_epi16((__m512i)(low >> 16)),
                _mm512_cvtepi32_epi16((__m512i)(high >> 16)));
}

INLINE vector pack_f16(vector low, vector high) {
    return join(_mm512_cvtps_ph((__m512)low, _MM_FROUND_TO_NEAREST_INT),
                _mm512_cvtps_ph((__m512)high, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void stream(void *data, vector value) {
    _mm512_stream_si512(data, (__m512i)value);
}

INLINE void end_streaming(void) {
    _mm_sfence();
}

TARGET void fold_avx512(const struct fold_task *task, size_t first, size_t end) {
    fold_elements(task, first, end);
}

#endif
