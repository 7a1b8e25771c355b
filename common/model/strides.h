/* Tensors whose elements are not in row-major order, such as channels-last weights. */
#ifndef REKNIT_MODEL_STRIDES_H
#define REKNIT_MODEL_STRIDES_H

#include "common/device/device.h"
#include "common/model/model.h"

/* Strides are in elements, one for each dimension, and NULL means row-major. */

/* The one spelling of a layout, so that equal layouts compare equal: NULL if it is row-major, and
 * otherwise `canonical`, with 0 for each dimension of length 1. */
int64_t *strides_canonical(const Tensor *tensor, const int64_t *strides,
                           int64_t canonical[MAX_DIMENSIONS]);

bool strides_equal(const Tensor *tensor, const int64_t *a, const int64_t *b);
/* False if two of its elements may share memory, as in an expanded tensor. */
bool strides_are_distinct(const Tensor *tensor);
/* A parameter's own if its elements fill their memory, because fused optimisers take a gradient to
 * be laid out like its parameter; otherwise row-major. */
const int64_t *slot_strides(const Tensor *parameter);
/* Spelled out in full. */
void strides_expand(const Tensor *tensor, const int64_t *strides, int64_t full[MAX_DIMENSIONS]);

/* A whole tensor, by logical index, into memory that it fills. */
void copy_tensor(struct queue *queue, const Tensor *tensor, void *to, const int64_t *to_strides,
                 const void *from, const int64_t *from_strides);

/* Between a tensor's own memory and `bytes` of its row-major form, starting `offset` bytes in. */
void pack_tensor(struct queue *queue, const Tensor *tensor, void *packed, const void *data,
                 size_t offset, size_t bytes);
void unpack_tensor(struct queue *queue, const Tensor *tensor, void *data, const void *packed,
                   size_t offset, size_t bytes);

#endif
