#include "services/worker/lane_folds.h"

#include <string.h>

static size_t read_stack(const struct piece_work *work, struct operand *stack) {
    const struct hand *hand = &work->schedule->hand;
    return arena_operands(work->arena, hand, hand->shares, &work->piece.span, stack);
}

/* Presence does not travel, since it would change the counts: an absent tensor goes as -0.0. */
static char *make_node(const struct piece_work *work, uint32_t subtree,
                       const struct operand *operands, size_t count) {
    void *node = work->scratch + schedule_made_offset(work->schedule, &work->piece, subtree);
    const struct reduction reduction = {
        .span = work->piece.span,
        .operands = operands,
        .operand_count = count,
        .outputs = &node,
        .output_count = 1,
        .output_dtype = work->piece.node_dtype,
        .divisor = 1,
        .compress = work->schedule->compress,
        .fill_absent = true,
    };
    reduce(work->queue, &reduction);
    return node;
}

static bool is_node_already(const struct piece *piece, const struct operand *operand) {
    return operand->input.dtype == piece->node_dtype && operand->input.weight == 1 &&
           !memchr(operand->present, 0, piece->span.entry_count);
}

void fold_subtrees(struct piece_work *work) {
    const struct hand *hand = &work->schedule->hand;
    struct operand stack[MAX_TREE_DEPTH];
    size_t height = read_stack(work, stack);
    size_t first = 0;
    for (uint32_t i = 0; i < hand->subtree_count; i++) {
        uint32_t end_share = hand->subtrees[i].first + hand->subtrees[i].count;
        size_t count = 0;
        while (first + count < height && stack[first + count].input.share < end_share)
            count++;
        work->made[i] = count == 1 && is_node_already(&work->piece, &stack[first])
                            ? (char *)stack[first].input.data
                            : make_node(work, i, stack + first, count);
        first += count;
    }
}

static void fold_into_result(const struct piece_work *work, const struct span *span,
                             const struct fold_input *inputs, size_t input_count) {
    void *result = arena_result(work->arena, span);
    const struct fold_task task = {
        .elements = span->elements,
        .inputs = inputs,
        .input_count = input_count,
        .outputs = &result,
        .output_count = 1,
        .output_dtype = span->bucket->dtype,
        .divisor = work->divisor,
        .compress = work->schedule->compress && span->bucket->dtype == DTYPE_F32,
    };
    work->queue->ops->flush(work->queue);
    work->queue->ops->fold(work->queue, &task);
    work->queue->ops->flush(work->queue);
}

void fold_slice(const struct piece_work *work) {
    const struct schedule *schedule = work->schedule;
    const struct piece *piece = &work->piece;
    struct span slice = schedule_slice(schedule, piece, schedule->rank);
    size_t skipped_bytes = (slice.start - piece->span.start) * dtype_bytes(piece->node_dtype);
    struct fold_input inputs[MAX_SHARES];
    for (uint32_t i = 0; i < schedule->node_count; i++) {
        const struct node *node = &schedule->nodes[i];
        const char *data = node->rank == schedule->rank
                               ? work->made[node->subtree] + skipped_bytes
                               : work->scratch + schedule_received_offset(schedule, piece, i);
        inputs[i] = (struct fold_input){data, piece->node_dtype, node->share, 1};
    }
    fold_into_result(work, &slice, inputs, schedule->node_count);
}

void fold_hand(struct piece_work *work) {
    struct operand stack[MAX_TREE_DEPTH];
    size_t height = read_stack(work, stack);
    work->made[0] = make_node(work, 0, stack, height);
}

void fold_quotient(const struct piece_work *work) {
    const struct fold_input sum = {work->made[0], work->piece.node_dtype, 0, 1};
    fold_into_result(work, &work->piece.span, &sum, 1);
}
