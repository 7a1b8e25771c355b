/* Vectors of VECTOR_BYTES, and what the fold asks of an instruction set. The file that includes
 * this defines VECTOR_BYTES and TARGET first, and the functions declared here afterwards. */
#ifndef REKNIT_FOLD_VECTOR_H
#define REKNIT_FOLD_VECTOR_H

#include <stdint.h>
#include <string.h>

/* A tile stays in registers only if all that touches it is inlined. */
#define INLINE static inline __attribute__((always_inline)) TARGET

typedef uint32_t vector __attribute__((vector_size(VECTOR_BYTES))); /* the bits of any type */
typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef double doubles __attribute__((vector_size(VECTOR_BYTES)));

/* Each lane of the mask is all ones or all zeros. */
INLINE vector choose(vector mask, vector if_set, vector if_clear);
/* Half a vector's bytes, from any address, as f32. */
INLINE vector load_bf16(const void *data);
INLINE vector load_f16(const void *data);
/* Two vectors as one of 16-bit lanes: their upper halves, or their f32 values rounded. */
INLINE vector pack_upper_halves(vector low, vector high);
INLINE vector pack_f16(vector low, vector high);
/* Stores to an aligned address without fetching or caching its line. */
INLINE void stream(void *data, vector value);
/* Orders those stores before any later one. */
INLINE void end_streaming(void);

#endif
