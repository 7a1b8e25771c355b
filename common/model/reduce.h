/* Folds a span of gradients some of which are absent, as few fold tasks as possible. */
#ifndef REKNIT_MODEL_REDUCE_H
#define REKNIT_MODEL_REDUCE_H

#include "common/device/device.h"
#include "common/model/layout.h"

/* A node of the tree, over one span. */
struct operand {
    struct fold_input input; /* its data begins at the span's start */
    const uint8_t *present;  /* from the span's first entry; NULL if all are */
    double total_weight;     /* of the node's shares */
};

struct reduction {
    struct span span;
    const struct operand *operands; /* in ascending order of share */
    size_t operand_count;
    void *const *outputs; /* they begin at the span's start */
    size_t output_count;
    enum dtype output_dtype;
    double divisor;
    bool compress;     /* honoured for f32 buckets only */
    bool fill_absent;  /* write -0.0 where no operand is present, rather than nothing */
    bool into_results; /* the outputs are not read again before the commit */
};

void reduce(struct queue *queue, const struct reduction *reduction);

/* Writes a byte for each entry of the span: whether any operand has it. Returns whether any is set.
 * `present` may be the first operand's own. */
bool reduce_presence(const struct span *span, const struct operand *operands, size_t count,
                     uint8_t *present);

/* The operands' total weight, added along the tree so that it too is independent of placement. */
double reduce_weight(const struct operand *operands, size_t count);

void operands_sort(struct operand *operands, size_t count);

#endif
