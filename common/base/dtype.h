#ifndef REKNIT_BASE_DTYPE_H
#define REKNIT_BASE_DTYPE_H

#include <stdbool.h>
#include <stddef.h>

/* The values are those of reknit_dtype, and travel on the wire. */
enum dtype {
    DTYPE_F32,
    DTYPE_F64,
    DTYPE_F16,
    DTYPE_BF16,
    DTYPE_I32,
    DTYPE_I64,
    DTYPE_U8,
    DTYPE_BOOL,
    /* From here on they are only copied. */
    DTYPE_I8,
    DTYPE_I16,
    DTYPE_U16,
    DTYPE_U32,
    DTYPE_U64,
    DTYPE_F8_E4M3,
    DTYPE_F8_E5M2,
    DTYPE_COUNT
};

static inline size_t dtype_bytes(enum dtype dtype) {
    static const size_t bytes[DTYPE_COUNT] = {4, 8, 2, 2, 4, 8, 1, 1, 1, 2, 2, 4, 8, 1, 1};
    return bytes[dtype];
}

/* As safetensors spells it. */
static inline const char *dtype_name(enum dtype dtype) {
    static const char *const names[DTYPE_COUNT] = {"F32", "F64", "F16",  "BF16",    "I32",
                                                   "I64", "U8",  "BOOL", "I8",      "I16",
                                                   "U16", "U32", "U64",  "F8_E4M3", "F8_E5M2"};
    return names[dtype];
}

static inline bool dtype_is_float(enum dtype dtype) {
    return dtype <= DTYPE_BF16;
}

/* The type in which a float type is summed. */
static inline enum dtype dtype_wide(enum dtype dtype) {
    return dtype == DTYPE_F64 ? DTYPE_F64 : DTYPE_F32;
}

#endif
