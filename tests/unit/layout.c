#include <criterion/criterion.h>

#include "common/model/layout.h"
#include "tests/support/model_cases.h"

TestSuite(layout, .timeout = 60);

static void for_many_layouts(void (*check)(const Model *, const struct layout *, uint64_t *)) {
    static const size_t bucket_sizes[] = {0, 100, 1000, GIB};
    for (uint64_t seed = 0; seed < 400; seed++) {
        uint64_t random = seed;
        struct sample_model sample;
        const Model *model = random_model(&sample, &random);
        struct layout *layout = layout_new(model, bucket_sizes[seed % COUNT_OF(bucket_sizes)]);
        check(model, layout, &random);
        layout_free(layout);
    }
}

static size_t wide_offset(const struct layout *layout, uint32_t entry) {
    const struct bucket *bucket = &layout->buckets[layout->entries[entry].bucket];
    return bucket->wide_offset +
           layout->entries[entry].start * dtype_bytes(dtype_wide(bucket->dtype));
}

static void occupy(char *taken, size_t limit, size_t offset, size_t bytes) {
    cr_assert(offset % TENSOR_ALIGNMENT == 0 && offset + bytes <= limit);
    cr_assert_null(memchr(taken + offset, 1, bytes));
    memset(taken + offset, 1, bytes);
}

static void check_places(const Model *model, const struct layout *layout, uint64_t *random) {
    (void)random;
    char *taken = allocate(layout->slot_bytes, 1);
    uint32_t parameters = 0;
    for (size_t i = 0; i < model->n_tensors; i++) {
        const Tensor *tensor = model->tensors[i];
        if (tensor->kind != KIND__PARAM)
            continue;
        parameters++;
        uint32_t index = layout->entry_of[i];
        const struct entry *entry = &layout->entries[index];
        const struct bucket *bucket = &layout->buckets[entry->bucket];
        cr_assert(entry->tensor == i && entry->elements == tensor_elements(tensor));
        cr_assert(bucket->dtype == tensor->dtype &&
                  index - bucket->first_entry < bucket->entry_count);
        cr_assert(entry->start < bucket->elements &&
                  entry->start + entry->elements <= bucket->elements);
        occupy(taken, layout->leaf_bytes, layout_offset(layout, index), tensor_bytes(tensor));
        if (dtype_wide(bucket->dtype) == bucket->dtype)
            cr_assert_eq(wide_offset(layout, index), layout_offset(layout, index));
        else
            occupy(taken, layout->slot_bytes, wide_offset(layout, index), 2 * tensor_bytes(tensor));
    }
    cr_assert_eq(layout->entry_count, parameters);
    free(taken);
}

Test(layout, every_gradient_and_sum_has_an_aligned_place_of_its_own) {
    for_many_layouts(check_places);
}

static void check_nothing_moves(const Model *model, const struct layout *layout, uint64_t *random) {
    struct layout *other = layout_new(model, random_below(random, 2000));
    cr_assert(other->leaf_bytes == layout->leaf_bytes && other->slot_bytes == layout->slot_bytes);
    for (uint32_t i = 0; i < layout->entry_count; i++)
        cr_assert(other->entries[i].tensor == layout->entries[i].tensor &&
                  layout_offset(other, i) == layout_offset(layout, i) &&
                  wide_offset(other, i) == wide_offset(layout, i));
    layout_free(other);
}

Test(layout, the_bucket_size_moves_nothing) {
    for_many_layouts(check_nothing_moves);
}

static void check_launch_order(const Model *model, const struct layout *layout, uint64_t *random) {
    (void)random;
    size_t backward_reached = model->n_tensors;
    for (uint32_t i = 0; i < layout->bucket_count; i++) {
        const struct bucket *bucket = &layout->buckets[i];
        size_t last = layout->entries[bucket->first_entry + bucket->entry_count - 1].tensor;
        cr_assert_lt(last, backward_reached);
        backward_reached = last;
    }
}

Test(layout, buckets_launch_as_backward_would_fill_them) {
    for_many_layouts(check_launch_order);
}

static void check_spans(const Model *model, const struct layout *layout, uint64_t *random) {
    (void)model;
    uint32_t number = random_below(random, layout->bucket_count);
    const struct bucket *bucket = &layout->buckets[number];
    size_t start = random_below(random, bucket->elements);
    size_t wanted = 1 + random_below(random, bucket->elements);
    size_t end = MIN(start + wanted, bucket->elements);
    struct span span = layout_span(layout, number, start, wanted);
    cr_assert_eq(span.elements, end - start);
    for (uint32_t i = 0; i < layout->entry_count; i++) {
        const struct entry *entry = &layout->entries[i];
        size_t entry_end = entry->start + round_up(MAX(entry->elements, 1), LAYOUT_GRAIN);
        bool touched = entry->bucket == number && entry->start < end && start < entry_end;
        cr_assert_eq(i - span.first_entry < span.entry_count, touched);
    }
    cr_assert_eq(layout_span(layout, number, 0, SIZE_MAX).entry_count, bucket->entry_count);
    cr_assert_eq(layout_span(layout, number, bucket->elements, 1).entry_count, 0);
}

Test(layout, a_span_names_exactly_the_entries_that_it_touches) {
    for_many_layouts(check_spans);
}

Test(layout, the_first_bucket_is_small_and_size_zero_gives_one_for_each_gradient) {
    Tensor *tensors[9];
    Tensor *one_mib = PART(Tensor, tensor, .shape = (uint64_t[]){MIB / 4}, .n_shape = 1);
    for (size_t i = 0; i < COUNT_OF(tensors); i++)
        tensors[i] = one_mib;
    const Model *model = PART(Model, model, .tensors = tensors, .n_tensors = COUNT_OF(tensors));

    struct layout *layout = layout_new(model, 4 * MIB);
    cr_assert_eq(layout->bucket_count, 3);
    cr_assert(layout->buckets[0].entry_count == 1 && layout->buckets[1].entry_count == 4);
    layout_free(layout);
    layout = layout_new(model, 0);
    cr_assert_eq(layout->bucket_count, COUNT_OF(tensors));
    layout_free(layout);
}
