/* Where each gradient lies in a slot, and which gradients are reduced together.
 *
 * Entries and byte offsets follow from the model and its ready order. The caps only say where one
 * bucket ends and the next begins, so changing them moves nothing. */
#ifndef REKNIT_MODEL_LAYOUT_H
#define REKNIT_MODEL_LAYOUT_H

#include "common/model/model.h"

/* One parameter's gradient. Presence is a byte for each entry. */
struct entry {
    uint32_t tensor, bucket;
    size_t start; /* elements into its bucket; 64-byte aligned */
    size_t elements;
};

/* Consecutive entries of one type. */
struct bucket {
    enum dtype dtype;
    uint32_t first_entry, entry_count;
    uint32_t last_turn; /* where its last member comes in the ready order */
    size_t elements;    /* padding included: a multiple of LAYOUT_GRAIN */
    size_t offset;      /* bytes into a result, or into a slot that holds a leaf */
    size_t wide_offset; /* bytes into a slot that holds a sum, which is of dtype_wide */
};

/* So many elements are a multiple of 64 bytes in every float type. */
enum { LAYOUT_GRAIN = 32 };

struct layout {
    struct entry *entries;
    struct bucket *buckets; /* in launch order */
    uint32_t *entry_of;     /* by tensor, for those that have an entry */
    uint32_t entry_count, bucket_count;
    size_t leaf_bytes; /* of a result, or of a slot that never holds a sum */
    size_t slot_bytes; /* of a slot that may hold either */
};

struct bucketing {
    const uint64_t *first_caps; /* in bytes, for the first buckets of each type */
    size_t first_cap_count;
    uint64_t cap; /* for the rest; with no first caps, the first gets 1 MiB at most */
    const uint32_t *ready_order; /* NULL for the parameters, in the reverse of the declared order */
    size_t ready_order_length;
};

struct bucketing bucketing_of(const struct settings *settings, const ReadyOrder *order);
/* Whether it lists every parameter once, and besides those only distinct float state tensors. */
bool ready_order_fits(const Model *model, const uint32_t *order, size_t count);

struct layout *layout_arrange(const Model *model, const struct bucketing *bucketing);
/* With one cap, in the declared order's reverse. */
struct layout *layout_new(const Model *model, size_t bucket_bytes);
void layout_free(struct layout *layout);

static inline bool layout_has_tensor(const struct layout *layout, uint32_t tensor) {
    return layout->entries[layout->entry_of[tensor]].tensor == tensor;
}

/* Bytes into a result, or into a slot that holds a leaf. */
size_t layout_offset(const struct layout *layout, uint32_t entry);

/* A run of one bucket's elements, and the entries that it touches. */
struct span {
    const struct layout *layout;
    const struct bucket *bucket;
    size_t start, elements;
    uint32_t first_entry, entry_count;
};

/* `elements` is cut at the bucket's end. */
struct span layout_span(const struct layout *layout, uint32_t bucket, size_t start,
                        size_t elements);

#endif
