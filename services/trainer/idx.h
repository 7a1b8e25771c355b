/* The IDX format of MNIST and its relatives: a big-endian header, then an array of bytes. */
#ifndef REKNIT_TRAINER_IDX_H
#define REKNIT_TRAINER_IDX_H

#include <stddef.h>
#include <stdint.h>

#include "services/trainer/problem.h"

enum { IDX_SHAPE_BYTES = 48 };

struct idx {
    uint8_t *bytes;    /* the caller frees them */
    size_t items;      /* the first dimension; never 0 */
    size_t item_bytes; /* the product of the others; never 0 */
    /* The others as text, such as "28x28". Dimensions of 1 do not affect the layout, and are
     * omitted. */
    char item_shape[IDX_SHAPE_BYTES];
};

/* Reads a plain or gzipped file and closes `fd`. `name` is for messages. Memory grows with what the
 * file holds, not with what its header claims. On failure there is nothing to free. */
bool idx_read(struct idx *idx, int fd, const char *name, struct problem *problem);

#endif
