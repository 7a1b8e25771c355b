/* A copy by logical index between two strided tensors of one shape. Every device finds its elements
 * with view_locate, so a layout means the same thing on all of them. */
#ifndef REKNIT_BASE_VIEW_H
#define REKNIT_BASE_VIEW_H

#include <stddef.h>
#include <stdint.h>

#ifdef __CUDACC__
#define ON_ANY_DEVICE __host__ __device__
#else
#define ON_ANY_DEVICE
#endif

enum { MAX_VIEW_AXES = 9 }; /* a tensor's dimensions, and the bytes of an element */

struct view_copy {
    char *to;
    const char *from;
    uint64_t first, count; /* of the units to copy, in row-major order */
    uint32_t unit_bytes;   /* 1, 2, 4 or 8; every address is a multiple of it */
    uint32_t axis_count;   /* at least 1 */
    struct view_axis {
        uint64_t length;
        int64_t to_stride, from_stride; /* in bytes */
    } axes[MAX_VIEW_AXES];
    int64_t to_origin, from_origin; /* offsets of unit 0, which may lie outside the memory */
};

struct view_offsets {
    int64_t to, from;
};

ON_ANY_DEVICE static inline struct view_offsets view_locate(const struct view_copy *copy,
                                                            uint64_t index) {
    struct view_offsets offsets = {copy->to_origin, copy->from_origin};
    for (uint32_t axis = copy->axis_count; axis-- > 0;) {
        int64_t position = (int64_t)(index % copy->axes[axis].length);
        index /= copy->axes[axis].length;
        offsets.to += position * copy->axes[axis].to_stride;
        offsets.from += position * copy->axes[axis].from_stride;
    }
    return offsets;
}

#endif
