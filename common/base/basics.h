/* Limits, arithmetic and allocation that every module uses. */
#ifndef REKNIT_BASE_BASICS_H
#define REKNIT_BASE_BASICS_H

#include <stddef.h>
#include <stdint.h>
#include <sys/param.h> /* MIN, MAX */

#define REKNIT_RELEASE "0.3.0"

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)

enum {
    MAX_SHARES = 1024,
    MAX_TREE_DEPTH = 11, /* levels of a tree over MAX_SHARES leaves */
    MAX_HOSTS = 1024,
    MAX_WORKERS_PER_HOST = 256,
    MAX_TENSORS = 1 << 20,
    MAX_DIMENSIONS = 8,
    MAX_TENSOR_NAME_BYTES = 1024,
    NAME_BYTES = 64,     /* of a host or a worker, with the terminator */
    ADDRESS_BYTES = 288, /* "HOST:PORT" */
    TENSOR_ALIGNMENT = 64,
};

static inline size_t divide_up(size_t value, size_t divisor) {
    return (value + divisor - 1) / divisor;
}

static inline size_t round_up(size_t value, size_t multiple) {
    return divide_up(value, multiple) * multiple;
}

static inline int compare_numbers(uint64_t a, uint64_t b) {
    return (a > b) - (a < b);
}

/* For bookkeeping, whose size is small and bounded: these end the process rather than return NULL.
 * Memory that grows with a model or a data set comes from calls that report an error. */
void *allocate(size_t count, size_t item_bytes) __attribute__((returns_nonnull)); /* zeroed */
char *copy_text(const char *text) __attribute__((returns_nonnull));
/* Returns `items` with room for `needed` of them. It never shrinks, so steady use never allocates.
 * New room is zeroed. */
void *reserve(void *items, size_t *capacity, size_t needed, size_t item_bytes)
    __attribute__((returns_nonnull));

/* Copies into a char array, cutting what does not fit. */
#define SET_TEXT(array, text) set_text(array, sizeof(array), text)
void set_text(char *array, size_t array_bytes, const char *text);

#endif
