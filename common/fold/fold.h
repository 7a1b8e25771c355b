/* The fold: output = tree_sum(weight[i] * input[i]) / divisor, element by element.
 *
 * The tree is the fixed binary tree over share numbers. Inputs are disjoint nodes of it, in
 * ascending order of first share. Two neighbours meet at the level of the highest bit in which
 * their first shares differ, and lower levels are added first, so a missing node needs no stand-in.
 *
 * Arithmetic is f64 when the output is f64 (every input is then f64) and otherwise f32, to which
 * weights and the divisor are rounded first: round to nearest even, no fused multiply-add, a true
 * division, and denormals kept whatever mode the calling thread is in. A NaN leaves as the positive
 * quiet NaN with no payload, because processors disagree on which payload survives a sum. */
#ifndef REKNIT_FOLD_FOLD_H
#define REKNIT_FOLD_FOLD_H

#include <stdint.h>

#include "common/base/dtype.h"

struct fold_input {
    const void *data; /* at any address: a received frame is not aligned */
    enum dtype dtype;
    uint32_t share; /* the first that the node covers */
    double weight;  /* 1 for a node that is already a sum */
};

struct fold_task {
    size_t elements;
    const struct fold_input *inputs; /* up to MAX_SHARES; with none, the sum is -0.0 */
    size_t input_count;
    void *const *outputs; /* each gets the same values; one may be exactly an input of its type */
    size_t output_count;  /* 1 to MAX_WORKERS_PER_HOST + 1 */
    enum dtype output_dtype;
    double divisor;
    bool compress;     /* round every weighted input, every sum and the quotient to bf16 */
    bool bypass_cache; /* a hint: the outputs are part of something too large to stay cached */
};

/* On the calling thread, with the widest vectors that this processor has. Allocates nothing. */
void fold_run(const struct fold_task *task);

#endif
