/* The memory that a worker owns and its reducer maps: one result, and a stack of slots.
 *
 * A worker computes its shares in order, each into a free slot. Before it starts another it merges
 * finished siblings, as a binary counter carries, so n shares need log2(n) + 1 slots. The last
 * share is never merged: whoever reduces the step reads the stack as it lies, each byte once. */
#ifndef REKNIT_MODEL_ARENA_H
#define REKNIT_MODEL_ARENA_H

#include <stdatomic.h>

#include "common/model/deal.h"
#include "common/model/numbers.h"
#include "common/model/reduce.h"

/* What one side must be able to read after the other has died. */
struct arena_notes {
    /* By the reducer: the result is whole for this commit. The generation is written last, and is 0
     * when it is not. */
    _Atomic uint64_t prepared_generation;
    uint64_t prepared_step;
    /* By the worker: what the trainer is computing; step 0 when nothing. */
    _Atomic uint64_t computing_step;
    _Atomic uint32_t computing_share;
    _Atomic uint32_t sign_of_life;  /* see common/io/vigil.h */
    double weights[MAX_TREE_DEPTH]; /* by slot: the total of its node */
};

/* Where things lie. It follows from the model and `max_shares`, so both sides work it out. */
struct arena_map {
    uint32_t slot_count;
    uint32_t entry_count; /* the most that a layout of the model can have */
    size_t leaf_bytes, slot_bytes;
    size_t layout_leaf_bytes, layout_slot_bytes; /* of the layout that it was sized for */
    size_t *value_offsets; /* by tensor: a flag in 64 bytes, then the merged buffer or metric */
    size_t numbers_offset; /* 0 if the model has no named metrics */
    size_t control_bytes;  /* notes, presence and values: always in host memory */
    size_t tensor_bytes;   /* the result and the slots: in host memory, on a GPU, or both */
};

void arena_map_init(struct arena_map *map, const Model *model, const struct layout *layout,
                    uint32_t max_shares);
/* For another layout of the same model. Nothing in the control block moves. */
void arena_map_resize(struct arena_map *map, const struct layout *layout, uint32_t max_shares);
bool arena_map_fits(const struct arena_map *map, const struct layout *layout);
void arena_map_release(struct arena_map *map);

/* One process's view. */
struct arena {
    const struct arena_map *map;
    char *control;
    char *tensors;
};

struct arena_notes *arena_notes(const struct arena *arena);
uint8_t *arena_result_presence(const struct arena *arena);
uint8_t *arena_slot_presence(const struct arena *arena, uint32_t slot);
/* Whether the step's result has a value for a buffer or metric, and where it lies. */
uint8_t *arena_value_flag(const struct arena *arena, size_t tensor);
void *arena_value(const struct arena *arena, size_t tensor);
/* The step's metrics that were logged by name. NULL if the model has none. */
struct numbers *arena_numbers(const struct arena *arena);

char *arena_slot(const struct arena *arena, uint32_t slot);
/* The start of a span in the result. */
void *arena_result(const struct arena *arena, const struct span *span);
/* The start of a span in a slot that holds a sum. */
void *arena_sum(const struct arena *arena, uint32_t slot, const struct span *span);

/* The slot that a worker's `index`th share is written to. */
static inline uint32_t arena_slot_of(uint32_t index) {
    return (uint32_t)__builtin_popcount(index);
}

/* The stack once the first `finished` shares of a hand are in, by slot, which is also ascending
 * order of share. Returns how many, at most MAX_TREE_DEPTH. A leaf has its bucket's type and its
 * own weight; a sum is wide and weighs 1. */
size_t arena_operands(const struct arena *arena, const struct hand *hand, uint32_t finished,
                      const struct span *span, struct operand *operands);

#endif
