#include "common/model/non_finite.h"

#include <stdint.h>
#include <string.h>

#include "common/base/basics.h"

enum { BLOCK_BYTES = 4096 };

typedef uint64_t word_vector __attribute__((vector_size(16)));

/* Each field is repeated for every element in 64 bits. */
struct float_format {
    uint64_t exponent_mask, exponent_one, sign_mask;
};

static const struct float_format formats[] = {
    [DTYPE_F32] = {0x7f8000007f800000, 0x0080000000800000, 0x8000000080000000},
    [DTYPE_F64] = {0x7ff0000000000000, 0x0010000000000000, 0x8000000000000000},
    [DTYPE_F16] = {0x7c007c007c007c00, 0x0400040004000400, 0x8000800080008000},
    [DTYPE_BF16] = {0x7f807f807f807f80, 0x0080008000800080, 0x8000800080008000},
};

/* Adding 1 to an exponent carries into the sign bit only if the exponent is all ones. */
static bool is_block_finite(const struct float_format *format, const char *data) {
    word_vector carries = {0};
#pragma GCC unroll 8
    for (size_t offset = 0; offset < BLOCK_BYTES; offset += sizeof carries) {
        word_vector words;
        memcpy(&words, data + offset, sizeof words);
        carries |= (words & format->exponent_mask) + format->exponent_one;
    }
    return !((carries[0] | carries[1]) & format->sign_mask);
}

static unsigned classify_block(enum dtype dtype, const char *data) {
    size_t element_bytes = dtype_bytes(dtype);
    uint64_t magnitude_mask = UINT64_MAX >> (64 - 8 * element_bytes + 1);
    uint64_t infinity = formats[dtype].exponent_mask & magnitude_mask;
    unsigned found = 0;
    for (size_t offset = 0; offset < BLOCK_BYTES; offset += element_bytes) {
        uint64_t bits = 0;
        memcpy(&bits, data + offset, element_bytes); /* little-endian, as all of the state is */
        bits &= magnitude_mask;
        found |= bits > infinity ? HAS_NAN : bits == infinity ? HAS_INFINITY : 0;
    }
    return found;
}

unsigned find_non_finite(enum dtype dtype, const void *data, size_t bytes) {
    unsigned found = 0;
    for (size_t offset = 0; dtype_is_float(dtype) && offset < bytes; offset += BLOCK_BYTES) {
        const char *block = (const char *)data + offset;
        char padded[BLOCK_BYTES];
        if (bytes - offset < BLOCK_BYTES)
            block = memcpy(memset(padded, 0, sizeof padded), block, bytes - offset);
        if (!is_block_finite(&formats[dtype], block))
            found |= classify_block(dtype, block);
    }
    return found;
}
