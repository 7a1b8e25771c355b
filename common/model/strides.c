#include "common/model/strides.h"

#include <string.h>

void strides_expand(const Tensor *tensor, const int64_t *strides, int64_t full[MAX_DIMENSIONS]) {
    int64_t row_major = 1;
    for (size_t i = tensor->n_shape; i-- > 0;) {
        full[i] = strides && tensor->shape[i] > 1 ? strides[i] : row_major;
        row_major *= (int64_t)MAX(tensor->shape[i], 1);
    }
}

bool strides_equal(const Tensor *tensor, const int64_t *a, const int64_t *b) {
    if (a == b)
        return true;
    int64_t full_a[MAX_DIMENSIONS];
    int64_t full_b[MAX_DIMENSIONS];
    strides_expand(tensor, a, full_a);
    strides_expand(tensor, b, full_b);
    return !tensor_elements(tensor) || !memcmp(full_a, full_b, tensor->n_shape * sizeof *a);
}

int64_t *strides_canonical(const Tensor *tensor, const int64_t *strides,
                           int64_t canonical[MAX_DIMENSIONS]) {
    if (strides_equal(tensor, strides, NULL))
        return NULL;
    for (size_t i = 0; i < tensor->n_shape; i++)
        canonical[i] = tensor->shape[i] > 1 ? strides[i] : 0;
    return canonical;
}

/* The elements from the first to the last, or 0 if some dimension steps inside a smaller one. */
static uint64_t extent(const Tensor *tensor) {
    uint64_t covered = 1;
    for (unsigned visited = 0;;) {
        size_t next = tensor->n_shape;
        for (size_t i = 0; i < tensor->n_shape; i++)
            if (tensor->shape[i] > 1 && !(visited >> i & 1) &&
                (next == tensor->n_shape || tensor->strides[i] < tensor->strides[next]))
                next = i;
        if (next == tensor->n_shape)
            return covered;
        visited |= 1U << next;
        uint64_t reach = 0;
        if (tensor->strides[next] < (int64_t)covered ||
            __builtin_mul_overflow(tensor->strides[next], tensor->shape[next] - 1, &reach) ||
            reach > INT64_MAX / 16)
            return 0;
        covered += reach;
    }
}

bool strides_are_distinct(const Tensor *tensor) {
    return !tensor->n_strides || extent(tensor);
}

const int64_t *slot_strides(const Tensor *parameter) {
    return parameter->n_strides && extent(parameter) == tensor_elements(parameter)
               ? parameter->strides
               : NULL;
}

/* Neighbouring axes that are one run on both sides become one, which saves a division an element.
 */
static void add_axis(struct view_copy *copy, struct view_axis axis) {
    struct view_axis *outer = copy->axis_count ? &copy->axes[copy->axis_count - 1] : NULL;
    if (outer && outer->to_stride == axis.to_stride * (int64_t)axis.length &&
        outer->from_stride == axis.from_stride * (int64_t)axis.length) {
        axis.length *= outer->length;
        *outer = axis;
    } else if (axis.length > 1) {
        copy->axes[copy->axis_count++] = axis;
    }
}

static void copy_range(struct queue *queue, const Tensor *tensor, struct view_copy copy,
                       const int64_t *to_strides, const int64_t *from_strides, size_t offset,
                       size_t bytes) {
    int64_t element_bytes = (int64_t)dtype_bytes(tensor->dtype);
    int64_t to[MAX_DIMENSIONS];
    int64_t from[MAX_DIMENSIONS];
    strides_expand(tensor, to_strides, to);
    strides_expand(tensor, from_strides, from);
    for (size_t i = 0; i < tensor->n_shape; i++)
        add_axis(&copy, (struct view_axis){tensor->shape[i], to[i] * element_bytes,
                                           from[i] * element_bytes});

    /* A range of the state's bytes may begin or end inside an element. */
    bool is_whole =
        ((uintptr_t)copy.to | (uintptr_t)copy.from | offset | bytes) % element_bytes == 0;
    copy.unit_bytes = is_whole ? (uint32_t)element_bytes : 1;
    if (!is_whole)
        add_axis(&copy, (struct view_axis){(uint64_t)element_bytes, 1, 1});
    copy.first = offset / copy.unit_bytes;
    copy.count = bytes / copy.unit_bytes;
    queue->ops->copy_view(queue, &copy);
}

void copy_tensor(struct queue *queue, const Tensor *tensor, void *to, const int64_t *to_strides,
                 const void *from, const int64_t *from_strides) {
    size_t bytes = tensor_bytes(tensor);
    if (bytes && strides_equal(tensor, to_strides, from_strides))
        queue->ops->copy(queue, to, from, bytes);
    else if (bytes)
        copy_range(queue, tensor, (struct view_copy){.to = to, .from = from}, to_strides,
                   from_strides, 0, bytes);
}

void pack_tensor(struct queue *queue, const Tensor *tensor, void *packed, const void *data,
                 size_t offset, size_t bytes) {
    if (tensor->n_strides)
        copy_range(queue, tensor,
                   (struct view_copy){.to = packed, .from = data, .to_origin = -(int64_t)offset},
                   NULL, tensor->strides, offset, bytes);
    else
        queue->ops->copy(queue, packed, (const char *)data + offset, bytes);
}

void unpack_tensor(struct queue *queue, const Tensor *tensor, void *data, const void *packed,
                   size_t offset, size_t bytes) {
    if (tensor->n_strides)
        copy_range(queue, tensor,
                   (struct view_copy){.to = data, .from = packed, .from_origin = -(int64_t)offset},
                   tensor->strides, NULL, offset, bytes);
    else
        queue->ops->copy(queue, (char *)data + offset, packed, bytes);
}
