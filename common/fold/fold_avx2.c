#include "common/fold/variants.h"

#ifdef __x86_64__

#include <immintrin.h>

#define VECTOR_BYTES 32
#define TARGET __attribute__((target("avx2,f16c")))
#include "common/fold/kernel.h"

INLINE vector choose(vector mask, vector if_set, vector if_clear) {
    return (vector)_mm256_blendv_ps((__m256)if_clear, (__m256)if_set, (__m256)mask);
}

INLINE vector load_bf16(const void *data) {
    return (vector)_mm256_cvtepu16_epi32(_mm_loadu_si128(data)) << 16;
}

INLINE vector load_f16(const void *data) {
    return (vector)_mm256_cvtph_ps(_mm_loadu_si128(data));
}

INLINE vector pack_upper_halves(vector low, vector high) {
    __m256i interleaved = _mm256_packus_epi32((__m256i)(low >> 16), (__m256i)(high >> 16));
    return (vector)_mm256_permute4x64_epi64(interleaved, _MM_SHUFFLE(3, 1, 2, 0));
}

INLINE vector pack_f16(vector low, vector high) {
    return (vector)_mm256_set_m128i(_mm256_cvtps_ph((__m256)high, _MM_FROUND_TO_NEAREST_INT),
                                    _mm256_cvtps_ph((__m256)low, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void stream(void *data, vector value) {
    _mm256_stream_si256(data, (__m256i)value);
}

INLINE void end_streaming(void) {
    _mm_sfence();
}

TARGET void fold_avx2(const struct fold_task *task, size_t first, size_t end) {
    fold_elements(task, first, end);
}

#endif
