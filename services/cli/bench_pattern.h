/* The values that `reknit bench allreduce` reduces. They are whole numbers, small enough for an
 * f32 sum to be exact in any order, so the result is known to the bit. */
#ifndef REKNIT_CLI_BENCH_PATTERN_H
#define REKNIT_CLI_BENCH_PATTERN_H

#include <stdint.h>

#include "common/base/dtype.h"
#include "common/base/error.h"

/* Primes, so that no chunk looks like its neighbour. With the shorter, the eight bits of a bf16
 * still tell one share from the next. */
enum { F32_PERIOD = 4093, BF16_PERIOD = 61 };

/* An endless gradient of f32 or bf16. */
struct pattern {
    enum dtype dtype;
    size_t period;
    float values[F32_PERIOD];
};

struct pattern pattern_of_share(enum dtype dtype, uint32_t share);
struct pattern pattern_of_mean(enum dtype dtype, uint32_t shares);
struct pattern pattern_of_nans(enum dtype dtype);

/* In these two, `data` holds `count` elements, from the pattern's element `first` on. */
void pattern_write(const struct pattern *pattern, void *data, size_t first, size_t count);
bool pattern_check(const struct pattern *pattern, const void *data, size_t first, size_t count,
                   double relative_tolerance, struct error *error);

#endif
