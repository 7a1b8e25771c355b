#include "services/worker/readiness.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

/* A graph that differs from step to step must not cause a swap in each. */
enum { STEPS_TO_BELIEVE = 8 };

/* A gradient's turn is its place among those that were final. These two come after them all. */
#define TURN_HELD (UINT32_MAX - 1)
#define TURN_UNUSED UINT32_MAX

struct readiness {
    const Model *model;
    const struct layout *layout;
    bool *held;      /* by tensor */
    uint32_t *turns; /* by tensor */
    uint32_t next_turn;
    uint32_t *missing; /* by bucket */
    uint32_t complete_buckets;

    uint32_t *order;
    uint64_t order_hash;
    uint32_t steps_seen;
};

struct readiness *readiness_new(const Model *model) {
    struct readiness *readiness = allocate(1, sizeof *readiness);
    readiness->model = model;
    readiness->held = allocate(model->n_tensors, sizeof *readiness->held);
    readiness->turns = allocate(model->n_tensors, sizeof *readiness->turns);
    readiness->missing = allocate(model->n_tensors, sizeof *readiness->missing);
    readiness->order = allocate(model->n_tensors, sizeof *readiness->order);
    return readiness;
}

void readiness_free(struct readiness *readiness) {
    if (!readiness)
        return;
    free(readiness->held);
    free(readiness->turns);
    free(readiness->missing);
    free(readiness->order);
    free(readiness);
}

void readiness_begin_share(struct readiness *readiness, const struct layout *layout) {
    readiness->layout = layout;
    readiness->next_turn = readiness->complete_buckets = 0;
    memset(readiness->turns, 0xff, readiness->model->n_tensors * sizeof *readiness->turns);
    for (uint32_t bucket = 0; bucket < layout->bucket_count; bucket++)
        readiness->missing[bucket] = layout->buckets[bucket].entry_count;
}

void readiness_note(struct readiness *readiness, uint32_t tensor, bool is_final) {
    const struct layout *layout = readiness->layout;
    uint32_t *missing = &readiness->missing[layout->entries[layout->entry_of[tensor]].bucket];
    if (readiness->turns[tensor] < TURN_HELD) {
        readiness->held[tensor] = true;
        ++*missing;
    }
    if (is_final && !readiness->held[tensor]) {
        readiness->turns[tensor] = readiness->next_turn++;
        --*missing;
    } else {
        readiness->turns[tensor] = TURN_HELD;
    }
}

uint32_t readiness_complete_buckets(struct readiness *readiness) {
    while (readiness->complete_buckets + 1 < readiness->layout->bucket_count &&
           !readiness->missing[readiness->complete_buckets])
        readiness->complete_buckets++;
    return readiness->complete_buckets;
}

/* Whether buckets fill in their launch order, and those of one type do not interleave. */
static bool buckets_suit(const struct readiness *readiness) {
    const struct layout *layout = readiness->layout;
    uint32_t latest = 0;
    uint32_t latest_of_type[DTYPE_COUNT] = {0};
    for (const struct bucket *bucket = layout->buckets;
         bucket < layout->buckets + layout->bucket_count; bucket++) {
        uint32_t first = TURN_UNUSED;
        uint32_t last = 0;
        for (uint32_t i = 0; i < bucket->entry_count; i++) {
            uint32_t turn = readiness->turns[layout->entries[bucket->first_entry + i].tensor];
            first = MIN(first, turn);
            last = MAX(last, turn);
        }
        if (last < latest || first < latest_of_type[bucket->dtype])
            return false;
        latest = latest_of_type[bucket->dtype] = last;
    }
    return true;
}

static size_t append_parameters(struct readiness *readiness, size_t count, uint32_t turn) {
    for (uint32_t i = 0; i < readiness->model->n_tensors; i++)
        if (readiness->turns[i] == turn && layout_has_tensor(readiness->layout, i))
            readiness->order[count++] = i;
    return count;
}

static size_t list_in_order(struct readiness *readiness) {
    /* Each tensor takes at most one turn. One that was held after that leaves a gap. */
    memset(readiness->order, 0xff, readiness->next_turn * sizeof *readiness->order);
    for (uint32_t i = 0; i < readiness->model->n_tensors; i++)
        if (readiness->turns[i] < TURN_HELD)
            readiness->order[readiness->turns[i]] = i;
    size_t count = 0;
    for (uint32_t turn = 0; turn < readiness->next_turn; turn++)
        if (readiness->order[turn] != UINT32_MAX)
            readiness->order[count++] = readiness->order[turn];
    return append_parameters(readiness, append_parameters(readiness, count, TURN_HELD),
                             TURN_UNUSED);
}

uint32_t *readiness_better_order(struct readiness *readiness, bool is_first) {
    if (buckets_suit(readiness)) {
        readiness->steps_seen = 0;
        return NULL;
    }
    uint64_t hash = XXH3_64bits(readiness->order, list_in_order(readiness) * sizeof(uint32_t));
    readiness->steps_seen = hash == readiness->order_hash ? readiness->steps_seen + 1 : 1;
    readiness->order_hash = hash;
    return is_first || readiness->steps_seen >= STEPS_TO_BELIEVE ? readiness->order : NULL;
}
