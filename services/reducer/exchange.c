#include "services/reducer/exchange.h"

#include <stdlib.h>
#include <string.h>

#include "services/reducer/chunks.h"

#define BYTES_PER_TURN (16 * MIB)

/* What has come for a chunk that we own. */
struct pile {
    struct parcel *parcels;
    uint32_t chunk, count;
};

struct exchange {
    struct round *round;
    struct chunks chunks;
    bool moves_bytes, compress;
    uint32_t parcels_per_chunk; /* from the other hosts */

    /* No host sends a chunk that is a window past one that it has no sum for, so chunks in progress
     * never share an index modulo the window. */
    struct pile *piles;
    bool *answered;
    uint32_t contributed, settled;
    double weight;

    struct operand operands[MAX_SHARES];
    uint8_t *present;
};

struct exchange *exchange_new(struct round *round) {
    const struct settings *settings = &round->reducer->settings;
    struct exchange *exchange = allocate(1, sizeof *exchange);
    exchange->round = round;
    chunks_init(&exchange->chunks, round->layout, round->plan, round->deal, settings);
    exchange->moves_bytes = round->plan->path != PATH__NCCL;
    exchange->compress = settings->reducer.compression == COMPRESSION_BF16;
    for (uint32_t host = 0; host < round->plan->n_hosts; host++)
        if (host != round->host && round->plan->hosts[host]->n_members)
            exchange->parcels_per_chunk += MAX(round->deal->hosts[host].subtree_count, 1);
    exchange->piles = allocate(exchange->chunks.window, sizeof *exchange->piles);
    exchange->answered = allocate(exchange->chunks.window, sizeof *exchange->answered);
    exchange->present = allocate(round->layout->entry_count, 1);
    return exchange;
}

static void clear_pile(struct pile *pile) {
    parcels_release(pile->parcels);
    *pile = (struct pile){0};
}

void exchange_free(struct exchange *exchange) {
    if (!exchange)
        return;
    for (uint32_t i = 0; i < exchange->chunks.window; i++)
        clear_pile(&exchange->piles[i]);
    chunks_release(&exchange->chunks);
    free(exchange->piles);
    free(exchange->answered);
    free(exchange->present);
    free(exchange);
}

void exchange_begin_step(struct exchange *exchange) {
    exchange->contributed = exchange->settled = 0;
}

uint32_t exchange_settled_buckets(const struct exchange *exchange) {
    return chunks_bucket_of(&exchange->chunks, exchange->settled);
}

double exchange_weight(const struct exchange *exchange) {
    return exchange->weight;
}

/* The type in which something travels that would otherwise be of `dtype`. */
static enum dtype travelling(const struct exchange *exchange, const struct span *span,
                             enum dtype dtype) {
    return exchange->compress && span->bucket->dtype == DTYPE_F32 ? DTYPE_BF16 : dtype;
}

static enum dtype node_dtype(const struct exchange *exchange, const struct span *span, bool leaf) {
    enum dtype dtype = span->bucket->dtype;
    return leaf ? dtype : travelling(exchange, span, dtype_wide(dtype));
}

/* Whether a parcel holds a byte of presence for each entry, and the data if any is present. */
static bool payload_fits(const struct exchange *exchange, const struct parcel *parcel,
                         const ProtobufCBinaryData *present, const struct span *span,
                         enum dtype dtype) {
    if (present->len != span->entry_count)
        return false;
    bool any = false;
    for (size_t i = 0; i < present->len; i++)
        any |= present->data[i];
    size_t bytes = any && exchange->moves_bytes ? span->elements * dtype_bytes(dtype) : 0;
    return parcel->payload_bytes == bytes;
}

static size_t gather_local(struct exchange *exchange, const struct span *span) {
    const struct round *round = exchange->round;
    size_t count = 0;
    for (const struct seat *seat = round->seats; seat < round->seats + round->seat_count; seat++)
        count += arena_operands(&seat->arena, seat->hand, seat->hand->shares, span,
                                exchange->operands + count);
    return count;
}

/* Folds into a block that can be sent. Absent parts are filled, so no stale heap bytes leave. */
static struct slice fold_to_send(const struct exchange *exchange, struct reduction reduction) {
    struct block *block = block_new(reduction.span.elements * dtype_bytes(reduction.output_dtype));
    void *output = block->data;
    reduction.outputs = &output;
    reduction.output_count = 1;
    reduction.compress = exchange->compress;
    reduction.fill_absent = true;
    reduce(exchange->round->queue, &reduction);
    return (struct slice){block, block->data, block->bytes};
}

/* Folds into every local result, and counts the chunk as answered. */
static void settle(struct exchange *exchange, uint32_t chunk, struct reduction reduction,
                   const uint8_t *present, double weight) {
    const struct round *round = exchange->round;
    const struct span *span = &reduction.span;
    void *results[MAX_WORKERS_PER_HOST];
    for (size_t i = 0; i < round->seat_count; i++) {
        const struct arena *arena = &round->seats[i].arena;
        results[i] = arena_result(arena, span);
        memcpy(arena_result_presence(arena) + span->first_entry, present, span->entry_count);
    }
    reduction.outputs = results;
    reduction.output_count = round->seat_count;
    reduction.output_dtype = span->bucket->dtype;
    reduction.into_results = true;
    if (exchange->moves_bytes)
        reduce(round->queue, &reduction);

    exchange->weight = weight;
    uint32_t window = exchange->chunks.window;
    exchange->answered[chunk % window] = true;
    while (exchange->answered[exchange->settled % window])
        exchange->answered[exchange->settled++ % window] = false;
}

static void settle_from_sum(struct exchange *exchange, const struct span *span, const Sum *sum,
                            const void *data) {
    const struct operand operand = {
        .input = {data, travelling(exchange, span, span->bucket->dtype), 0, 1},
        .present = sum->present.data,
    };
    settle(
        exchange, sum->chunk,
        (struct reduction){.span = *span, .operands = &operand, .operand_count = 1, .divisor = 1},
        sum->present.data, sum->weight);
}

static size_t gather_pile(struct exchange *exchange, const struct pile *pile,
                          const struct span *span, size_t count) {
    for (const struct parcel *parcel = pile->parcels; parcel; parcel = parcel->next) {
        const Contribution *node = parcel->message->contribution;
        if (!node->empty)
            exchange->operands[count++] = (struct operand){
                .input = {parcel->payload, node_dtype(exchange, span, node->leaf), node->share,
                          node->leaf ? node->weight : 1},
                .present = node->present.data,
                .total_weight = node->weight,
            };
    }
    return count;
}

static void send_sum(struct exchange *exchange, uint32_t chunk, struct reduction reduction,
                     bool any_present) {
    const struct round *round = exchange->round;
    const struct span *span = &reduction.span;
    reduction.output_dtype = travelling(exchange, span, span->bucket->dtype);
    struct slice payload = {0};
    if (any_present && exchange->moves_bytes)
        payload = fold_to_send(exchange, reduction);
    Sum *sum = PART(Sum, sum, .chunk = chunk, .weight = reduction.divisor,
                    .present = {span->entry_count, exchange->present});
    for (uint32_t host = 0; host < round->plan->n_hosts; host++)
        if (host != round->host && round->plan->hosts[host]->n_members)
            round_send(round, host, WIRE(SUM, sum, sum, round->generation, round->step),
                       payload.block ? &payload : NULL);
    if (round->seat_count)
        settle_from_sum(exchange, span, sum, payload.data);
    block_drop(payload.block);
}

/* For a chunk that we own. */
static void finish_if_complete(struct exchange *exchange, uint32_t chunk) {
    struct pile *pile = &exchange->piles[chunk % exchange->chunks.window];
    bool own_part_is_in = !exchange->round->seat_count || chunk < exchange->contributed;
    if (!own_part_is_in || pile->count < exchange->parcels_per_chunk)
        return;
    struct span span = chunks_span(&exchange->chunks, chunk);
    size_t count = gather_pile(exchange, pile, &span, gather_local(exchange, &span));
    operands_sort(exchange->operands, count);
    const struct reduction reduction = {.span = span,
                                        .operands = exchange->operands,
                                        .operand_count = count,
                                        .divisor = reduce_weight(exchange->operands, count),
                                        .compress = exchange->compress};
    bool any_present = reduce_presence(&span, exchange->operands, count, exchange->present);
    if (exchange->parcels_per_chunk && !exchange->chunks.is_mutual)
        send_sum(exchange, chunk, reduction, any_present);
    else
        settle(exchange, chunk, reduction, exchange->present, reduction.divisor);
    clear_pile(pile);
}

static struct block *block_holding(const struct round *round, const void *data) {
    for (size_t i = 0;; i++) {
        struct block *block = round->seats[i].worker->host_tensors;
        if ((uintptr_t)data - (uintptr_t)block->data < block->bytes)
            return block;
    }
}

static void send_node(struct exchange *exchange, Contribution *node, const struct span *span,
                      const struct operand *operands, size_t count, bool is_one_share) {
    const struct round *round = exchange->round;
    /* A lone operand goes straight from its worker's slot, which stays as it is until the commit.
     */
    bool as_it_lies = count == 1 && node_dtype(exchange, span, false) != DTYPE_BF16;
    node->share = operands->input.share;
    node->weight = reduce_weight(operands, count);
    node->leaf = as_it_lies && is_one_share;
    node->present = (ProtobufCBinaryData){span->entry_count, exchange->present};

    enum dtype dtype = node_dtype(exchange, span, node->leaf);
    struct slice payload = {0};
    bool has_bytes =
        reduce_presence(span, operands, count, exchange->present) && exchange->moves_bytes;
    if (has_bytes && as_it_lies)
        payload = (struct slice){block_hold(block_holding(round, operands->input.data)),
                                 operands->input.data, span->elements * dtype_bytes(dtype)};
    else if (has_bytes)
        payload = fold_to_send(exchange, (struct reduction){.span = *span,
                                                            .operands = operands,
                                                            .operand_count = count,
                                                            .output_dtype = dtype,
                                                            .divisor = 1});
    round_send(round, chunks_owner(&exchange->chunks, node->chunk, round->host),
               WIRE(CONTRIBUTION, contribution, node, round->generation, round->step),
               has_bytes ? &payload : NULL);
    block_drop(payload.block);
}

static void send_nodes(struct exchange *exchange, uint32_t chunk, const struct span *span) {
    const struct round *round = exchange->round;
    const struct hand *hand = &round->deal->hosts[round->host];
    Contribution *node = PART(Contribution, contribution, .host = round->host, .chunk = chunk,
                              .empty = !hand->shares);
    if (node->empty)
        round_send(round, chunks_owner(&exchange->chunks, chunk, round->host),
                   WIRE(CONTRIBUTION, contribution, node, round->generation, round->step), NULL);

    size_t count = gather_local(exchange, span);
    operands_sort(exchange->operands, count);
    for (size_t i = 0, first = 0; i < hand->subtree_count; i++) {
        struct subtree subtree = hand->subtrees[i];
        size_t end = first;
        while (end < count && exchange->operands[end].input.share < subtree.first + subtree.count)
            end++;
        send_node(exchange, node, span, exchange->operands + first, end - first,
                  subtree.count == 1);
        first = end;
    }
}

bool exchange_work(struct exchange *exchange, uint32_t offered_buckets) {
    const struct chunks *chunks = &exchange->chunks;
    struct queue *queue = exchange->round->queue;
    bool is_slow = exchange->round->plan->path == PATH__HOST_MEMORY;
    size_t bytes = 0;
    while (exchange->contributed <
           MIN(chunks->first[offered_buckets], exchange->settled + chunks->window)) {
        if (is_slow && bytes >= BYTES_PER_TURN)
            return true;
        uint32_t chunk = exchange->contributed++;
        struct span span = chunks_span(chunks, chunk);
        bytes += span.elements * dtype_bytes(span.bucket->dtype);
        bool is_ours = chunks_owner(chunks, chunk, exchange->round->host) == exchange->round->host;
        if (!is_ours)
            send_nodes(exchange, chunk, &span);
        if (is_ours || chunks->is_mutual)
            finish_if_complete(exchange, chunk);
    }
    if (bytes)
        queue->ops->flush(queue);
    return false;
}

/* Whether its host holds such a node, and has not sent it already. */
static bool is_expected(const struct exchange *exchange, const struct pile *pile,
                        const Contribution *node) {
    const struct round *round = exchange->round;
    if (node->host >= round->plan->n_hosts || node->host == round->host ||
        !round->plan->hosts[node->host]->n_members || (pile->count && pile->chunk != node->chunk))
        return false;
    for (const struct parcel *parcel = pile->parcels; parcel; parcel = parcel->next) {
        const Contribution *earlier = parcel->message->contribution;
        if (earlier->host == node->host && (node->empty || earlier->share == node->share))
            return false;
    }
    const struct hand *hand = &round->deal->hosts[node->host];
    for (uint32_t i = 0; i < hand->subtree_count; i++)
        if (hand->subtrees[i].first == node->share)
            return !node->empty;
    return node->empty && !hand->shares;
}

bool exchange_take_contribution(struct exchange *exchange, struct parcel *parcel) {
    const Contribution *node = parcel->message->contribution;
    const struct chunks *chunks = &exchange->chunks;
    struct pile *pile = &exchange->piles[node->chunk % chunks->window];
    if (node->chunk >= chunks->count ||
        chunks_owner(chunks, node->chunk, node->host) != exchange->round->host ||
        !is_expected(exchange, pile, node))
        return false;
    struct span span = chunks_span(chunks, node->chunk);
    if (!node->empty && !payload_fits(exchange, parcel, &node->present, &span,
                                      node_dtype(exchange, &span, node->leaf)))
        return false;
    parcel->next = pile->parcels;
    *pile = (struct pile){parcel, node->chunk, pile->count + 1};
    finish_if_complete(exchange, pile->chunk);
    return true;
}

bool exchange_take_sum(struct exchange *exchange, const struct parcel *parcel) {
    const Sum *sum = parcel->message->sum;
    const struct chunks *chunks = &exchange->chunks;
    if (sum->chunk < exchange->settled || sum->chunk >= exchange->contributed ||
        exchange->answered[sum->chunk % chunks->window])
        return false;
    struct span span = chunks_span(chunks, sum->chunk);
    if (!payload_fits(exchange, parcel, &sum->present, &span,
                      travelling(exchange, &span, span.bucket->dtype)))
        return false;
    settle_from_sum(exchange, &span, sum, parcel->payload);
    return true;
}
