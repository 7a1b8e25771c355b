#include "common/model/layout.h"

#include <stdlib.h>

/* A small first bucket lets the reduction begin early in backward. */
#define FIRST_BUCKET_BYTES MIB

struct bucketing bucketing_of(const struct settings *settings, const ReadyOrder *order) {
    return (struct bucketing){.first_caps = settings->reducer.first_caps,
                              .first_cap_count = settings->reducer.first_cap_count,
                              .cap = settings->reducer.bucket_bytes,
                              .ready_order = order ? order->tensors : NULL,
                              .ready_order_length = order ? order->n_tensors : 0};
}

static uint64_t cap_of(const struct bucketing *bucketing, size_t bucket_of_its_type) {
    if (bucket_of_its_type < bucketing->first_cap_count)
        return bucketing->first_caps[bucket_of_its_type];
    return bucket_of_its_type ? bucketing->cap : MIN(bucketing->cap, FIRST_BUCKET_BYTES);
}

/* A cap is a threshold: a bucket closes once it has reached it, and no tensor is ever split. */
static void add_buckets(struct layout *layout, const Model *model, enum dtype dtype,
                        const struct bucketing *bucketing, const uint32_t *order, size_t count) {
    struct bucket *open = NULL;
    size_t closed = 0;
    size_t open_bytes = 0;
    for (uint32_t turn = 0; turn < count; turn++) {
        const Tensor *tensor = model->tensors[order[turn]];
        if (tensor->dtype != dtype)
            continue;
        if (!open) {
            open = &layout->buckets[layout->bucket_count++];
            *open = (struct bucket){.dtype = dtype, .first_entry = layout->entry_count};
            open_bytes = 0;
        }
        size_t elements = tensor_elements(tensor);
        layout->entry_of[order[turn]] = layout->entry_count;
        layout->entries[layout->entry_count++] =
            (struct entry){.tensor = order[turn], .start = open->elements, .elements = elements};
        open->entry_count++;
        open->last_turn = turn;
        /* An empty tensor takes room too, so that every entry lies in some span. */
        open->elements += round_up(MAX(elements, 1), LAYOUT_GRAIN);
        open_bytes += tensor_bytes(tensor);
        if (open_bytes >= cap_of(bucketing, closed)) {
            open = NULL;
            closed++;
        }
    }
}

/* A 16-bit bucket's sums get room of their own, because widening in place would overrun the input.
 */
static void place_buckets(struct layout *layout) {
    for (uint32_t i = 0; i < layout->bucket_count; i++) {
        struct bucket *bucket = &layout->buckets[i];
        bucket->offset = bucket->wide_offset = layout->leaf_bytes;
        layout->leaf_bytes += bucket->elements * dtype_bytes(bucket->dtype);
    }
    layout->slot_bytes = layout->leaf_bytes;
    for (uint32_t i = 0; i < layout->bucket_count; i++) {
        struct bucket *bucket = &layout->buckets[i];
        if (dtype_wide(bucket->dtype) != bucket->dtype) {
            bucket->wide_offset = layout->slot_bytes;
            layout->slot_bytes += bucket->elements * dtype_bytes(DTYPE_F32);
        }
    }
}

static int compare_turns(const void *a, const void *b) {
    return (int)((const struct bucket *)a)->last_turn - (int)((const struct bucket *)b)->last_turn;
}

struct layout *layout_arrange(const Model *model, const struct bucketing *bucketing) {
    /* Until it has been seen, backward is taken to go against the declared order. */
    uint32_t *reversed = allocate(model->n_tensors, sizeof *reversed);
    size_t count = 0;
    for (size_t i = model->n_tensors; i-- > 0;)
        if (model->tensors[i]->kind == KIND__PARAM)
            reversed[count++] = (uint32_t)i;
    const uint32_t *order = bucketing->ready_order ? bucketing->ready_order : reversed;
    count = MAX(count, bucketing->ready_order_length);

    struct layout *layout = allocate(1, sizeof *layout);
    layout->entries = allocate(count, sizeof *layout->entries);
    layout->buckets = allocate(count, sizeof *layout->buckets);
    layout->entry_of = allocate(model->n_tensors, sizeof *layout->entry_of);
    for (enum dtype dtype = 0; dtype_is_float(dtype); dtype++)
        add_buckets(layout, model, dtype, bucketing, order, count);
    free(reversed);
    place_buckets(layout);
    qsort(layout->buckets, layout->bucket_count, sizeof *layout->buckets, compare_turns);
    for (uint32_t i = 0; i < layout->bucket_count; i++)
        for (uint32_t j = 0; j < layout->buckets[i].entry_count; j++)
            layout->entries[layout->buckets[i].first_entry + j].bucket = i;
    return layout;
}

struct layout *layout_new(const Model *model, size_t bucket_bytes) {
    return layout_arrange(model, &(struct bucketing){.cap = bucket_bytes});
}

bool ready_order_fits(const Model *model, const uint32_t *order, size_t count) {
    bool *listed = allocate(model->n_tensors, sizeof *listed);
    bool fits = true;
    for (size_t i = 0; fits && i < count; i++) {
        fits = order[i] < model->n_tensors && !listed[order[i]];
        if (fits)
            listed[order[i]] = true;
    }
    for (size_t i = 0; fits && i < model->n_tensors; i++)
        fits = listed[i] ? tensor_can_have_gradient(model->tensors[i])
                         : model->tensors[i]->kind != KIND__PARAM;
    free(listed);
    return fits;
}

void layout_free(struct layout *layout) {
    if (!layout)
        return;
    free(layout->entries);
    free(layout->buckets);
    free(layout->entry_of);
    free(layout);
}

size_t layout_offset(const struct layout *layout, uint32_t entry) {
    const struct bucket *bucket = &layout->buckets[layout->entries[entry].bucket];
    return bucket->offset + layout->entries[entry].start * dtype_bytes(bucket->dtype);
}

static uint32_t entry_holding(const struct layout *layout, const struct bucket *bucket,
                              size_t element) {
    uint32_t low = bucket->first_entry;
    uint32_t high = low + bucket->entry_count;
    while (high - low > 1) {
        uint32_t middle = low + (high - low) / 2;
        if (layout->entries[middle].start <= element)
            low = middle;
        else
            high = middle;
    }
    return low;
}

struct span layout_span(const struct layout *layout, uint32_t bucket, size_t start,
                        size_t elements) {
    struct span span = {.layout = layout, .bucket = &layout->buckets[bucket], .start = start};
    if (start >= span.bucket->elements || !elements)
        return span;
    span.elements = MIN(elements, span.bucket->elements - start);
    span.first_entry = entry_holding(layout, span.bucket, start);
    span.entry_count =
        entry_holding(layout, span.bucket, start + span.elements - 1) - span.first_entry + 1;
    return span;
}
