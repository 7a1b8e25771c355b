#include "common/model/reduce.h"

#include <assert.h>
#include <string.h>

#include "common/fold/tree.h"

/* Results of more than this, all copies counted, would only push the inputs out of the cache. */
#define CACHED_RESULT_BYTES (8 * MIB)

static bool has(const struct operand *operand, uint32_t entry) {
    return !operand->present || operand->present[entry];
}

/* The first entry after `first` in which some operand's presence changes. */
static uint32_t end_of_run(const struct reduction *reduction, uint32_t first) {
    uint32_t end = reduction->span.entry_count;
    for (size_t i = 0; i < reduction->operand_count; i++) {
        const uint8_t *present = reduction->operands[i].present;
        const uint8_t *change =
            present ? memchr(present + first, !present[first], end - first) : NULL;
        if (change)
            end = (uint32_t)(change - present);
    }
    return end;
}

/* Elements into the span at which one of its entries begins. */
static size_t boundary(const struct span *span, uint32_t entry) {
    if (entry == span->entry_count)
        return span->elements;
    return entry ? span->layout->entries[span->first_entry + entry].start - span->start : 0;
}

static void fold_run_of_entries(struct queue *queue, const struct reduction *reduction,
                                uint32_t first, uint32_t end) {
    const struct span *span = &reduction->span;
    size_t skipped = boundary(span, first);
    struct fold_input inputs[MAX_SHARES];
    size_t input_count = 0;
    for (size_t i = 0; i < reduction->operand_count; i++)
        if (has(&reduction->operands[i], first)) {
            struct fold_input input = reduction->operands[i].input;
            input.data = (const char *)input.data + skipped * dtype_bytes(input.dtype);
            inputs[input_count++] = input;
        }
    if (!input_count && !reduction->fill_absent)
        return;

    void *outputs[MAX_WORKERS_PER_HOST + 1];
    for (size_t i = 0; i < reduction->output_count; i++)
        outputs[i] = (char *)reduction->outputs[i] + skipped * dtype_bytes(reduction->output_dtype);
    const struct fold_task task = {
        .elements = boundary(span, end) - skipped,
        .inputs = inputs,
        .input_count = input_count,
        .outputs = outputs,
        .output_count = reduction->output_count,
        .output_dtype = reduction->output_dtype,
        .divisor = reduction->divisor,
        .compress = reduction->compress && span->bucket->dtype == DTYPE_F32,
        .bypass_cache = reduction->into_results &&
                        span->layout->leaf_bytes * reduction->output_count > CACHED_RESULT_BYTES,
    };
    queue->ops->fold(queue, &task);
}

void reduce(struct queue *queue, const struct reduction *reduction) {
    assert(reduction->operand_count <= MAX_SHARES);
    assert(reduction->output_count <= MAX_WORKERS_PER_HOST + 1);
    for (uint32_t first = 0; first < reduction->span.entry_count;) {
        uint32_t end = end_of_run(reduction, first);
        fold_run_of_entries(queue, reduction, first, end);
        first = end;
    }
}

bool reduce_presence(const struct span *span, const struct operand *operands, size_t count,
                     uint8_t *present) {
    bool any = false;
    for (uint32_t entry = 0; entry < span->entry_count; entry++) {
        bool found = false;
        for (size_t i = 0; i < count && !found; i++)
            found = has(&operands[i], entry);
        present[entry] = found;
        any |= found;
    }
    return any;
}

double reduce_weight(const struct operand *operands, size_t count) {
    if (count <= 1)
        return count ? operands[0].total_weight : 0;
    uint32_t first = operands[0].input.share;
    int top = tree_meeting_level(first, operands[count - 1].input.share);
    size_t left = 1;
    while (tree_meeting_level(first, operands[left].input.share) < top)
        left++;
    return reduce_weight(operands, left) + reduce_weight(operands + left, count - left);
}

/* By insertion, as they come nearly sorted, and qsort allocates. */
void operands_sort(struct operand *operands, size_t count) {
    for (size_t i = 1; i < count; i++) {
        struct operand moved = operands[i];
        size_t place = i;
        for (; place && operands[place - 1].input.share > moved.input.share; place--)
            operands[place] = operands[place - 1];
        operands[place] = moved;
    }
}
