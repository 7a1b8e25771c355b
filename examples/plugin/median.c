/* A buffer policy: each element becomes the median of the shares' values, so that one wild share
 * cannot drag a statistic along. The argument may name another quantile, from 0 to 1.
 *
 *     cc -shared -fPIC -Iservices/buffers -Iservices/worker examples/plugin/median.c -o median.so
 *
 * It picks one share's value and does no arithmetic, so it is exact for every type. Of two middle
 * values it takes the lower. Shares of weight 0 are left out. */
#include <stdlib.h>
#include <string.h>

#include "reknit_policy.h"

struct candidate {
    int64_t key;
    const char *bytes;
};

struct state {
    double quantile;
    struct candidate *candidates;
    size_t capacity;
};

static const char *open_median(const char *argument, void **opened) {
    char *end = "";
    double quantile = *argument ? strtod(argument, &end) : 0.5;
    if (*end || !(quantile >= 0 && quantile <= 1))
        return "the argument must be a quantile from 0 to 1";
    struct state *state = calloc(1, sizeof *state);
    if (!state)
        return "out of memory";
    state->quantile = quantile;
    *opened = state;
    return NULL;
}

/* Keys sort as their values do. A float is a sign and a size, so below zero its bits run backwards.
 */
static int64_t key_of(const void *value, reknit_dtype dtype, size_t value_bytes) {
    int64_t bits = value_bytes == 8   ? *(const int64_t *)value
                   : value_bytes == 4 ? *(const int32_t *)value
                   : value_bytes == 2 ? *(const int16_t *)value
                                      : *(const uint8_t *)value;
    bool is_float = dtype == REKNIT_F32 || dtype == REKNIT_F64 || value_bytes == 2;
    return is_float && bits < 0 ? bits ^ INT64_MAX : bits;
}

static int compare_candidates(const void *left, const void *right) {
    int64_t a = ((const struct candidate *)left)->key, b = ((const struct candidate *)right)->key;
    return (a > b) - (a < b);
}

static void merge_buffer(const struct state *state, const reknit_policy_step *step,
                         const reknit_policy_buffer *buffer) {
    size_t value_bytes = buffer->bytes / buffer->elements;
    for (size_t offset = 0; offset < buffer->bytes; offset += value_bytes) {
        size_t count = 0;
        for (uint32_t share = 0; share < step->share_count; share++) {
            const char *value = (const char *)buffer->shares[share] + offset;
            if (step->weights[share] > 0)
                state->candidates[count++] =
                    (struct candidate){key_of(value, buffer->dtype, value_bytes), value};
        }
        if (!count)
            return;
        qsort(state->candidates, count, sizeof *state->candidates, compare_candidates);
        size_t rank = (size_t)(state->quantile * (double)(count - 1));
        memcpy((char *)buffer->merged + offset, state->candidates[rank].bytes, value_bytes);
    }
}

static const char *merge_median(void *opened, const reknit_policy_step *step) {
    struct state *state = opened;
    if (state->capacity < step->share_count) {
        free(state->candidates);
        state->candidates = calloc(step->share_count, sizeof *state->candidates);
        if (!state->candidates)
            return "out of memory";
        state->capacity = step->share_count;
    }
    for (size_t i = 0; i < step->buffer_count; i++)
        if (step->buffers[i].changed)
            merge_buffer(state, step, &step->buffers[i]);
    return NULL;
}

static void close_median(void *opened) {
    struct state *state = opened;
    free(state->candidates);
    free(state);
}

const reknit_policy reknit_policy_v1 = {open_median, merge_median, close_median};
