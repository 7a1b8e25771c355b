/* Plays whole steps in memory: workers fill and merge their stacks, and a reducer folds them. */
#include <criterion/criterion.h>

#include "common/model/arena.h"
#include "tests/support/fold_cases.h"
#include "tests/support/model_cases.h"

TestSuite(arena, .timeout = 60);

enum { WORKER_LIMIT = 6, SHARE_LIMIT = 40 };

struct step {
    uint64_t random;
    struct sample_model sample;
    struct layout *layout;
    struct deal *deal;
    struct queue *queue;
    uint32_t shares;
    bool compress;
    struct arena_map map;
    struct arena arenas[WORKER_LIMIT];
    /* By share: what the trainer computed. */
    char *gradients[SHARE_LIMIT];
    uint8_t present[SHARE_LIMIT][SAMPLE_MODEL_TENSORS];
    double weights[SHARE_LIMIT];
};

static void compute_shares(struct step *step) {
    const struct layout *layout = step->layout;
    uint64_t absent_in_four = random_below(&step->random, 4);
    for (uint32_t share = 0; share < step->shares; share++) {
        step->gradients[share] = allocate(layout->leaf_bytes, 1);
        step->weights[share] = 1 / (double)(1 + random_below(&step->random, 7));
        for (uint32_t i = 0; i < layout->bucket_count; i++)
            fold_case_fill(step->gradients[share] + layout->buckets[i].offset,
                           layout->buckets[i].elements, layout->buckets[i].dtype, &step->random);
        for (uint32_t i = 0; i < layout->entry_count; i++)
            step->present[share][i] = random_below(&step->random, 4) >= absent_in_four;
    }
}

/* Carries, so that the first `finished` shares end below the slot of the next. */
static void merge_siblings(struct step *step, const struct arena *arena, const struct hand *hand,
                           uint32_t finished) {
    uint32_t slot = arena_slot_of(finished) - 1;
    double weight = 0;
    for (uint32_t bucket = 0; bucket < step->layout->bucket_count; bucket++) {
        struct span span = layout_span(step->layout, bucket, 0, SIZE_MAX);
        struct operand stack[MAX_TREE_DEPTH];
        size_t count = arena_operands(arena, hand, finished, &span, stack) - slot;
        reduce(step->queue,
               &(struct reduction){.span = span,
                                   .operands = stack + slot,
                                   .operand_count = count,
                                   .outputs = (void *[]){arena_sum(arena, slot, &span)},
                                   .output_count = 1,
                                   .output_dtype = dtype_wide(span.bucket->dtype),
                                   .divisor = 1,
                                   .compress = step->compress});
        reduce_presence(&span, stack + slot, count,
                        arena_slot_presence(arena, slot) + span.first_entry);
        weight = reduce_weight(stack + slot, count);
    }
    arena_notes(arena)->weights[slot] = weight;
}

static void play_worker(struct step *step, const struct arena *arena, const struct hand *hand) {
    for (uint32_t index = 0; index < hand->shares; index++) {
        if (index && index % 2 == 0)
            merge_siblings(step, arena, hand, index);
        uint32_t share = hand_share(hand, index);
        uint32_t slot = arena_slot_of(index);
        cr_assert_leq(arena_slot(arena, slot) + step->layout->leaf_bytes,
                      arena->tensors + step->map.tensor_bytes);
        memcpy(arena_slot(arena, slot), step->gradients[share], step->layout->leaf_bytes);
        memcpy(arena_slot_presence(arena, slot), step->present[share], step->layout->entry_count);
        arena_notes(arena)->weights[slot] = step->weights[share];
    }
}

static void reduce_span(struct step *step, const struct span *span) {
    struct operand operands[WORKER_LIMIT * MAX_TREE_DEPTH];
    void *results[WORKER_LIMIT];
    size_t count = 0;
    for (uint32_t rank = 0; rank < step->deal->worker_count; rank++) {
        const struct hand *hand = &step->deal->workers[rank];
        count += arena_operands(&step->arenas[rank], hand, hand->shares, span, operands + count);
        results[rank] = arena_result(&step->arenas[rank], span);
    }
    operands_sort(operands, count);
    reduce(step->queue, &(struct reduction){.span = *span,
                                            .operands = operands,
                                            .operand_count = count,
                                            .outputs = results,
                                            .output_count = step->deal->worker_count,
                                            .output_dtype = span->bucket->dtype,
                                            .divisor = reduce_weight(operands, count),
                                            .compress = step->compress,
                                            .fill_absent = true,
                                            .into_results = true});
    reduce_presence(span, operands, count, arena_result_presence(step->arenas) + span->first_entry);
}

static void play_reducer(struct step *step) {
    size_t chunk = 1 + random_below(&step->random, 300);
    for (uint32_t bucket = 0; bucket < step->layout->bucket_count; bucket++)
        for (size_t start = 0; start < step->layout->buckets[bucket].elements; start += chunk) {
            struct span span = layout_span(step->layout, bucket, start, chunk);
            reduce_span(step, &span);
        }
}

static double total_weight(const struct step *step) {
    struct fold_input inputs[SHARE_LIMIT];
    for (uint32_t share = 0; share < step->shares; share++)
        inputs[share] = (struct fold_input){&step->weights[share], DTYPE_F64, share, 1};
    double total;
    reference_fold(&(struct fold_task){1, inputs, step->shares, (void *[]){&total}, 1, DTYPE_F64, 1,
                                       false, false});
    return total;
}

static bool results_equal_the_reference(const struct step *step, uint32_t index) {
    const struct entry *entry = &step->layout->entries[index];
    enum dtype dtype = step->layout->buckets[entry->bucket].dtype;
    size_t offset = layout_offset(step->layout, index);
    struct fold_input leaves[SHARE_LIMIT];
    size_t count = 0;
    for (uint32_t share = 0; share < step->shares; share++)
        if (step->present[share][index])
            leaves[count++] = (struct fold_input){step->gradients[share] + offset, dtype, share,
                                                  step->weights[share]};
    void *expected = allocate(entry->elements, dtype_bytes(dtype));
    reference_fold(&(struct fold_task){entry->elements, leaves, count, &expected, 1, dtype,
                                       total_weight(step), step->compress && dtype == DTYPE_F32,
                                       false});
    bool equal = arena_result_presence(step->arenas)[index] == (count > 0);
    for (uint32_t rank = 0; rank < step->deal->worker_count; rank++)
        equal &= memcmp(step->arenas[rank].tensors + offset, expected,
                        entry->elements * dtype_bytes(dtype)) == 0;
    free(expected);
    return equal;
}

static void begin_step(struct step *step) {
    uint64_t *random = &step->random;
    const Model *model = random_model(&step->sample, random);
    size_t workers[] = {1 + random_below(random, WORKER_LIMIT / 2),
                        random_below(random, WORKER_LIMIT / 2 + 1)};
    step->layout = layout_new(model, random_below(random, 2000));
    step->shares = 1 + random_below(random, one_in(random, 2) ? 8 : SHARE_LIMIT);
    step->compress = one_in(random, 3);
    step->deal = deal_among(workers, COUNT_OF(workers), step->shares);
    arena_map_init(&step->map, model, step->layout, step->deal->workers[0].shares);
    for (uint32_t rank = 0; rank < step->deal->worker_count; rank++)
        step->arenas[rank] = (struct arena){&step->map, allocate(step->map.control_bytes, 1),
                                            allocate(step->map.tensor_bytes, 1)};
}

static void end_step(struct step *step) {
    for (uint32_t share = 0; share < step->shares; share++)
        free(step->gradients[share]);
    for (uint32_t rank = 0; rank < step->deal->worker_count; rank++) {
        free(step->arenas[rank].control);
        free(step->arenas[rank].tensors);
    }
    arena_map_release(&step->map);
    deal_free(step->deal);
    layout_free(step->layout);
}

Test(arena, merged_stacks_fold_to_the_reference_however_the_shares_are_dealt) {
    struct device *device = device_open_host(0);
    struct queue *queue = device->ops->queue_new(device, &(struct error){0});
    for (uint64_t seed = 0; seed < 400; seed++) {
        struct step step = {.random = seed, .queue = queue};
        begin_step(&step);
        compute_shares(&step);
        for (uint32_t rank = 0; rank < step.deal->worker_count; rank++)
            play_worker(&step, &step.arenas[rank], &step.deal->workers[rank]);
        play_reducer(&step);
        for (uint32_t entry = 0; entry < step.layout->entry_count; entry++)
            cr_assert(results_equal_the_reference(&step, entry), "seed %d", (int)seed);
        end_step(&step);
    }
    queue->ops->free(queue);
    device->ops->close(device);
}

static void occupy(const struct arena *arena, void *place, size_t bytes) {
    cr_assert_leq((char *)place + bytes, arena->control + arena->map->control_bytes);
    cr_assert_null(memchr(place, 1, bytes));
    memset(place, 1, bytes);
}

Test(arena, nothing_in_the_control_area_overlaps_for_any_number_of_shares) {
    for (uint32_t shares = 1; shares <= MAX_SHARES; shares++) {
        uint64_t random = shares;
        struct sample_model sample;
        const Model *model = random_model(&sample, &random);
        struct layout *layout = layout_new(model, MIB);
        struct arena_map map;
        arena_map_init(&map, model, layout, shares);
        const struct arena arena = {.map = &map, .control = allocate(map.control_bytes, 1)};
        cr_assert(arena_slot_of(shares - 1) < map.slot_count && map.slot_count <= MAX_TREE_DEPTH);

        occupy(&arena, arena_notes(&arena), sizeof(struct arena_notes));
        occupy(&arena, arena_result_presence(&arena), layout->entry_count);
        for (uint32_t slot = 0; slot < map.slot_count; slot++)
            occupy(&arena, arena_slot_presence(&arena, slot), layout->entry_count);
        for (size_t i = 0; i < model->n_tensors; i++)
            if (tensor_is_value(model->tensors[i])) {
                cr_assert_eq(((char *)arena_value(&arena, i) - arena.control) % TENSOR_ALIGNMENT,
                             0);
                occupy(&arena, arena_value_flag(&arena, i), 1);
                occupy(&arena, arena_value(&arena, i), tensor_bytes(model->tensors[i]));
            }
        free(arena.control);
        arena_map_release(&map);
        layout_free(layout);
    }
}
