#include "common/model/non_finite.h"

#include <criterion/criterion.h>
#include <stdint.h>
#include <string.h>

enum { BUFFER_BYTES = 4096 + 48 };

static const struct {
    enum dtype dtype;
    uint64_t infinity, sign;
} formats[] = {{DTYPE_F32, 0x7f800000, 0x80000000},
               {DTYPE_F64, 0x7ff0000000000000, 0x8000000000000000},
               {DTYPE_F16, 0x7c00, 0x8000},
               {DTYPE_BF16, 0x7f80, 0x8000}};

/* Every other element is the most negative finite value, and the data is not aligned. */
static void check_every_index(enum dtype dtype, uint64_t filler, uint64_t bits, unsigned expected) {
    char buffer[1 + BUFFER_BYTES], *data = buffer + 1;
    size_t element_bytes = dtype_bytes(dtype);
    for (size_t offset = 0; offset < BUFFER_BYTES; offset += element_bytes)
        memcpy(data + offset, &filler, element_bytes);
    for (size_t offset = 0; offset < BUFFER_BYTES; offset += element_bytes) {
        memcpy(data + offset, &bits, element_bytes);
        if (find_non_finite(dtype, data, BUFFER_BYTES) != expected ||
            find_non_finite(dtype, data, offset))
            cr_assert_fail("%s at byte %zu", dtype_name(dtype), offset);
        memcpy(data + offset, &filler, element_bytes);
    }
}

Test(non_finite, each_value_is_classified_at_every_index) {
    for (size_t i = 0; i < sizeof formats / sizeof *formats; i++) {
        uint64_t infinity = formats[i].infinity, sign = formats[i].sign;
        uint64_t filler = (infinity - 1) | sign;
        check_every_index(formats[i].dtype, filler, infinity - 1, 0);
        check_every_index(formats[i].dtype, filler, infinity, HAS_INFINITY);
        check_every_index(formats[i].dtype, filler, infinity | sign, HAS_INFINITY);
        check_every_index(formats[i].dtype, filler, infinity + 1, HAS_NAN);
        check_every_index(formats[i].dtype, filler, UINT64_MAX, HAS_NAN);
    }
}

Test(non_finite, integers_are_always_finite) {
    cr_assert_eq(find_non_finite(DTYPE_I32, &(int32_t){-1}, sizeof(int32_t)), 0);
}
