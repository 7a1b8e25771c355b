#include "common/model/arena.h"

#include <stdlib.h>

/* Keeps the result and every slot page-aligned. */
enum { AREA_ALIGNMENT = 4096 };

void arena_map_resize(struct arena_map *map, const struct layout *layout, uint32_t max_shares) {
    /* Two shares are handed over as two leaves, so only a third makes a sum. */
    size_t slot_bytes = max_shares > 2 ? layout->slot_bytes : layout->leaf_bytes;
    map->layout_leaf_bytes = layout->leaf_bytes;
    map->layout_slot_bytes = layout->slot_bytes;
    map->leaf_bytes = round_up(layout->leaf_bytes, AREA_ALIGNMENT);
    map->slot_bytes = round_up(slot_bytes, AREA_ALIGNMENT);
    /* The top slot only ever holds a leaf. */
    map->tensor_bytes = 2 * map->leaf_bytes + (map->slot_count - 1) * map->slot_bytes;
}

bool arena_map_fits(const struct arena_map *map, const struct layout *layout) {
    return layout->leaf_bytes <= map->layout_leaf_bytes &&
           layout->slot_bytes <= map->layout_slot_bytes;
}

void arena_map_init(struct arena_map *map, const Model *model, const struct layout *layout,
                    uint32_t max_shares) {
    *map = (struct arena_map){
        .slot_count = 32 - (uint32_t)__builtin_clz(max_shares),
        .value_offsets = allocate(model->n_tensors, sizeof *map->value_offsets),
    };
    arena_map_resize(map, layout, max_shares);
    for (size_t i = 0; i < model->n_tensors; i++)
        map->entry_count += tensor_can_have_gradient(model->tensors[i]);

    size_t used = sizeof(struct arena_notes) + (size_t)(map->slot_count + 1) * map->entry_count;
    for (size_t i = 0; i < model->n_tensors; i++)
        if (tensor_is_value(model->tensors[i])) {
            map->value_offsets[i] = round_up(used, TENSOR_ALIGNMENT);
            used = map->value_offsets[i] + TENSOR_ALIGNMENT + tensor_bytes(model->tensors[i]);
        }
    if (model_uses(model, FEATURE_NAMED_METRICS)) {
        map->numbers_offset = round_up(used, TENSOR_ALIGNMENT);
        used = map->numbers_offset + sizeof(struct numbers);
    }
    map->control_bytes = round_up(used, AREA_ALIGNMENT);
}

void arena_map_release(struct arena_map *map) {
    free(map->value_offsets);
    map->value_offsets = NULL;
}

struct arena_notes *arena_notes(const struct arena *arena) {
    return (struct arena_notes *)arena->control;
}

uint8_t *arena_result_presence(const struct arena *arena) {
    return (uint8_t *)arena->control + sizeof(struct arena_notes);
}

uint8_t *arena_slot_presence(const struct arena *arena, uint32_t slot) {
    return arena_result_presence(arena) + (size_t)(slot + 1) * arena->map->entry_count;
}

uint8_t *arena_value_flag(const struct arena *arena, size_t tensor) {
    return (uint8_t *)arena->control + arena->map->value_offsets[tensor];
}

void *arena_value(const struct arena *arena, size_t tensor) {
    return arena_value_flag(arena, tensor) + TENSOR_ALIGNMENT;
}

struct numbers *arena_numbers(const struct arena *arena) {
    size_t offset = arena->map->numbers_offset;
    return offset ? (struct numbers *)(arena->control + offset) : NULL;
}

char *arena_slot(const struct arena *arena, uint32_t slot) {
    return arena->tensors + arena->map->leaf_bytes + slot * arena->map->slot_bytes;
}

static size_t leaf_offset(const struct span *span) {
    return span->bucket->offset + span->start * dtype_bytes(span->bucket->dtype);
}

void *arena_result(const struct arena *arena, const struct span *span) {
    return arena->tensors + leaf_offset(span);
}

void *arena_sum(const struct arena *arena, uint32_t slot, const struct span *span) {
    return arena_slot(arena, slot) + span->bucket->wide_offset +
           span->start * dtype_bytes(dtype_wide(span->bucket->dtype));
}

size_t arena_operands(const struct arena *arena, const struct hand *hand, uint32_t finished,
                      const struct span *span, struct operand *operands) {
    uint32_t slot = 0;
    for (uint32_t index = 0; index < finished; slot++) {
        uint32_t before_last = finished - 1 - index;
        uint32_t shares = before_last ? 1U << (31 - __builtin_clz(before_last)) : 1;
        double weight = arena_notes(arena)->weights[slot];
        struct fold_input input = {.share = hand_share(hand, index)};
        if (shares == 1) {
            input.data = arena_slot(arena, slot) + leaf_offset(span);
            input.dtype = span->bucket->dtype;
            input.weight = weight;
        } else {
            input.data = arena_sum(arena, slot, span);
            input.dtype = dtype_wide(span->bucket->dtype);
            input.weight = 1;
        }
        operands[slot] = (struct operand){
            .input = input,
            .present = arena_slot_presence(arena, slot) + span->first_entry,
            .total_weight = weight,
        };
        index += shares;
    }
    return slot;
}
