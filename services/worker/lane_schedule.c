#include "services/worker/lane_schedule.h"

#include <assert.h>
#include <stdlib.h>

#define LEAST_SCRATCH_BYTES MIB
#define MOST_SCRATCH_BYTES (64 * MIB)

/* So many elements are a multiple of 16 bytes in every float type, as vector accesses need. */
enum { SLICE_GRAIN = 8 };

/* Twice the gradient lets a rank make one node of all of it, and receive as much. */
size_t schedule_scratch_bytes(const struct arena_map *map) {
    return MIN(MAX(2 * map->leaf_bytes, LEAST_SCRATCH_BYTES), MOST_SCRATCH_BYTES);
}

static int compare_nodes(const void *a, const void *b) {
    return (int)((const struct node *)a)->share - (int)((const struct node *)b)->share;
}

static void list_nodes(struct schedule *schedule, const struct hand *hands) {
    schedule->nodes = allocate(MAX_SHARES, sizeof *schedule->nodes);
    for (uint32_t rank = 0; rank < schedule->ranks; rank++) {
        const struct hand *hand = &hands[rank];
        schedule->most_subtrees = MAX(schedule->most_subtrees, hand->subtree_count);
        assert(schedule->node_count + hand->subtree_count <= MAX_SHARES);
        for (uint32_t i = 0; i < hand->subtree_count; i++)
            schedule->nodes[schedule->node_count++] =
                (struct node){hand->subtrees[i].first, rank, i};
    }
    qsort(schedule->nodes, schedule->node_count, sizeof *schedule->nodes, compare_nodes);
}

struct schedule *schedule_new(const struct lane_plan *plan, const Model *model,
                              size_t scratch_bytes) {
    struct schedule *schedule = allocate(1, sizeof *schedule);
    *schedule = (struct schedule){
        .group = plan->group,
        .rank = plan->rank,
        .ranks = plan->ranks,
        .compress = plan->compress,
        .any_order = plan->any_order,
        .layout = layout_arrange(model, &plan->bucketing),
        .hand = plan->hands[plan->rank],
        .scratch_bytes = scratch_bytes,
    };
    list_nodes(schedule, plan->hands);
    size_t most_transfers = (schedule->most_subtrees + 2) * plan->ranks + schedule->node_count;
    schedule->transfers = allocate(most_transfers, sizeof *schedule->transfers);
    return schedule;
}

void schedule_free(struct schedule *schedule) {
    if (!schedule)
        return;
    layout_free(schedule->layout);
    free(schedule->nodes);
    free(schedule->transfers);
    free(schedule);
}

bool schedule_may_register(const struct schedule *schedule, const uint64_t *machines) {
    for (uint32_t rank = 0; rank < schedule->ranks; rank++) {
        if (!machines[rank])
            return false;
        for (uint32_t other = 0; other < rank; other++)
            if (machines[other] == machines[rank])
                return false;
    }
    return true;
}

/* Compression has rounded every node to bf16 already, so it can travel as that. */
static enum dtype node_dtype(const struct schedule *schedule, const struct bucket *bucket) {
    return schedule->compress && bucket->dtype == DTYPE_F32 ? DTYPE_BF16
                                                            : dtype_wide(bucket->dtype);
}

static size_t most_slice_elements(const struct schedule *schedule, enum dtype dtype) {
    size_t slices = schedule->any_order
                        ? schedule->ranks
                        : schedule->most_subtrees * schedule->ranks + schedule->node_count;
    size_t grains = schedule->scratch_bytes / (slices * dtype_bytes(dtype) * SLICE_GRAIN);
    assert(grains > 0);
    return grains * SLICE_GRAIN;
}

/* What is left of the bucket is cut evenly, so that no piece is too small to be worth its trips. */
struct piece schedule_piece(const struct schedule *schedule, uint32_t bucket, size_t start) {
    const struct bucket *whole = &schedule->layout->buckets[bucket];
    struct piece piece = {.bucket = bucket, .node_dtype = node_dtype(schedule, whole)};
    if (start < whole->elements) {
        size_t for_each_rank = divide_up(whole->elements - start, schedule->ranks);
        size_t pieces = divide_up(for_each_rank, most_slice_elements(schedule, piece.node_dtype));
        piece.slice_elements = round_up(divide_up(for_each_rank, pieces), SLICE_GRAIN);
    }
    piece.span =
        layout_span(schedule->layout, bucket, start, piece.slice_elements * schedule->ranks);
    return piece;
}

struct span schedule_slice(const struct schedule *schedule, const struct piece *piece,
                           uint32_t owner) {
    size_t skipped = MIN(owner * piece->slice_elements, piece->span.elements);
    return layout_span(schedule->layout, piece->bucket, piece->span.start + skipped,
                       MIN(piece->slice_elements, piece->span.elements - skipped));
}

size_t schedule_made_offset(const struct schedule *schedule, const struct piece *piece,
                            uint32_t subtree) {
    return subtree * schedule->ranks * piece->slice_elements * dtype_bytes(piece->node_dtype);
}

size_t schedule_received_offset(const struct schedule *schedule, const struct piece *piece,
                                uint32_t node) {
    return schedule_made_offset(schedule, piece, schedule->most_subtrees) +
           node * piece->slice_elements * dtype_bytes(piece->node_dtype);
}

/* Returns the new count. */
static size_t add(struct schedule *schedule, size_t count, struct transfer transfer) {
    if (transfer.peer != schedule->rank && transfer.bytes)
        schedule->transfers[count++] = transfer;
    return count;
}

/* Of an owner's slice of memory that holds the whole piece. */
static struct transfer slice_of(const struct schedule *schedule, const struct piece *piece,
                                uint32_t owner, char *whole, enum dtype dtype) {
    struct span slice = schedule_slice(schedule, piece, owner);
    return (struct transfer){
        .peer = owner,
        .data = whole + (slice.start - piece->span.start) * dtype_bytes(dtype),
        .bytes = slice.elements * dtype_bytes(dtype),
    };
}

size_t schedule_greetings(struct schedule *schedule, char *scratch) {
    size_t count = 0;
    for (uint32_t peer = 0; peer < schedule->ranks; peer++) {
        count = add(schedule, count,
                    (struct transfer){TRANSFER_SEND, peer, scratch + schedule->rank, 1});
        count = add(schedule, count, (struct transfer){TRANSFER_RECEIVE, peer, scratch + peer, 1});
    }
    return count;
}

size_t schedule_scatter(struct schedule *schedule, const struct piece *piece, char *const *made,
                        char *scratch) {
    size_t count = 0;
    for (uint32_t owner = 0; owner < schedule->ranks; owner++)
        for (uint32_t i = 0; i < schedule->hand.subtree_count; i++) {
            struct transfer send = slice_of(schedule, piece, owner, made[i], piece->node_dtype);
            send.direction = TRANSFER_SEND;
            count = add(schedule, count, send);
        }
    size_t own_bytes =
        schedule_slice(schedule, piece, schedule->rank).elements * dtype_bytes(piece->node_dtype);
    for (uint32_t i = 0; i < schedule->node_count; i++) {
        char *place = scratch + schedule_received_offset(schedule, piece, i);
        count = add(schedule, count,
                    (struct transfer){TRANSFER_RECEIVE, schedule->nodes[i].rank, place, own_bytes});
    }
    return count;
}

size_t schedule_gather(struct schedule *schedule, const struct piece *piece, char *result) {
    enum dtype dtype = piece->span.bucket->dtype;
    struct transfer send = slice_of(schedule, piece, schedule->rank, result, dtype);
    send.direction = TRANSFER_SEND;
    size_t count = 0;
    for (send.peer = 0; send.peer < schedule->ranks; send.peer++) {
        struct transfer receive = slice_of(schedule, piece, send.peer, result, dtype);
        receive.direction = TRANSFER_RECEIVE;
        count = add(schedule, add(schedule, count, send), receive);
    }
    return count;
}
