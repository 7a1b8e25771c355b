#include "services/cli/bench_pattern.h"

#include <math.h>

enum { BF16_SHIFT = 16 };

union word {
    float value;
    uint32_t bits;
};

/* To the nearest, and a tie to the even one. */
static uint16_t narrow(float value) {
    uint32_t bits = (union word){.value = value}.bits;
    return (uint16_t)((bits + 0x7fff + (bits >> BF16_SHIFT & 1)) >> BF16_SHIFT);
}

static float widen(uint16_t bits) {
    return (union word){.bits = (uint32_t)bits << BF16_SHIFT}.value;
}

static float rounded(enum dtype dtype, float value) {
    return dtype == DTYPE_BF16 ? widen(narrow(value)) : value;
}

static struct pattern mean_of_range(enum dtype dtype, uint32_t first_share, uint32_t shares) {
    struct pattern mean = {.dtype = dtype,
                           .period = dtype == DTYPE_BF16 ? BF16_PERIOD : F32_PERIOD};
    for (size_t phase = 0; phase < mean.period; phase++) {
        float sum = 0;
        for (uint32_t share = first_share; share < first_share + shares; share++)
            sum += rounded(dtype, (float)(share + 1 + phase));
        mean.values[phase] = rounded(dtype, sum / (float)shares);
    }
    return mean;
}

struct pattern pattern_of_share(enum dtype dtype, uint32_t share) {
    return mean_of_range(dtype, share, 1);
}

struct pattern pattern_of_mean(enum dtype dtype, uint32_t shares) {
    return mean_of_range(dtype, 0, shares);
}

struct pattern pattern_of_nans(enum dtype dtype) {
    return (struct pattern){.dtype = dtype, .period = 1, .values = {NAN}};
}

static size_t next_phase(const struct pattern *pattern, size_t phase) {
    return phase + 1 < pattern->period ? phase + 1 : 0;
}

void pattern_write(const struct pattern *pattern, void *data, size_t first, size_t count) {
    size_t phase = first % pattern->period;
    for (size_t i = 0; i < count; i++, phase = next_phase(pattern, phase)) {
        if (pattern->dtype == DTYPE_BF16)
            ((uint16_t *)data)[i] = narrow(pattern->values[phase]);
        else
            ((float *)data)[i] = pattern->values[phase];
    }
}

bool pattern_check(const struct pattern *pattern, const void *data, size_t first, size_t count,
                   double relative_tolerance, struct error *error) {
    size_t phase = first % pattern->period;
    for (size_t i = 0; i < count; i++, phase = next_phase(pattern, phase)) {
        double expected = pattern->values[phase];
        double found = pattern->dtype == DTYPE_BF16 ? widen(((const uint16_t *)data)[i])
                                                    : ((const float *)data)[i];
        if (!(fabs(found - expected) <= relative_tolerance * expected))
            return fail(error, "element %zu is %.9g, not %.9g", first + i, found, expected);
    }
    return true;
}
