/* What the test trainers have in common. Their arithmetic on shapes and strides shares no code with
 * the library's. */
#ifndef REKNIT_TESTS_TRAINERS_TRAINER_H
#define REKNIT_TESTS_TRAINERS_TRAINER_H

#include <reknit.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/dtype.h"
#include "common/base/error.h"

extern reknit *job;

static inline void must(reknit_status status) {
    if (status == REKNIT_OK)
        return;
    fprintf(stderr, "%s\n", reknit_error(job));
    _Exit(status == REKNIT_FAILED ? EXIT_JOB_FAILED : EXIT_BAD_INPUT);
}

static inline size_t count_of(const reknit_tensor *tensor) {
    size_t count = 1;
    for (int i = 0; i < tensor->ndim; i++)
        count *= (size_t)tensor->shape[i];
    return count;
}

/* Elements into its memory at which the `index`th in row-major order lies. */
static inline size_t place_of(const reknit_tensor *tensor, size_t index) {
    size_t place = 0;
    bool is_strided = false;
    for (size_t i = (size_t)tensor->ndim, rest = index; i-- > 0; rest /= (size_t)tensor->shape[i]) {
        place += rest % (size_t)tensor->shape[i] * (size_t)tensor->strides[i];
        is_strided |= tensor->strides[i] != 0;
    }
    return is_strided ? place : index;
}

/* From its first element to its last, gaps included. */
static inline size_t extent_bytes(const reknit_tensor *tensor) {
    size_t count = count_of(tensor);
    return count ? (place_of(tensor, count - 1) + 1) * dtype_bytes((enum dtype)tensor->dtype) : 0;
}

#endif
