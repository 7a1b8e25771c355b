#include "services/reducer/chunks.h"

#include <stdlib.h>

/* With nothing to send, a chunk is only how much is folded between two looks at the sockets. */
#define LOCAL_CHUNK_BYTES (16 * MIB)
#define WHOLE_BUCKET (SIZE_MAX / 2)

/* Below this a chunk's messages cost more than spreading the work gains. */
#define SMALL_CHUNK_BYTES (256 * KIB)

enum { MAX_WINDOW = 4096, CHUNKS_PER_OWNER = 4 };

/* Of a bucket that goes round all the owners, each gets as much: one chunk more for one of them
 * would travel there and back while the other links were idle. */
static size_t elements_per_chunk(const struct chunks *chunks, const struct bucket *bucket) {
    size_t elements = divide_up(chunks->bytes, dtype_bytes(bucket->dtype));
    size_t count = divide_up(bucket->elements, elements);
    if (chunks->owner_count > 1 && count > chunks->owner_count)
        elements = divide_up(bucket->elements, round_up(count, chunks->owner_count));
    return round_up(elements, LAYOUT_GRAIN);
}

static void choose_owners(struct chunks *chunks, const Plan *plan) {
    for (size_t i = 0; i < plan->n_hosts; i++)
        chunks->working_hosts += plan->hosts[i]->n_members > 0;
    bool servers_help = chunks->working_hosts > 1 && plan->path == PATH__HOST_MEMORY;

    /* A host with no workers has none of its own to send, so it takes a second turn. */
    chunks->owners = allocate(2 * plan->n_hosts, sizeof *chunks->owners);
    for (int turn = 0; turn < 2; turn++)
        for (uint32_t i = 0; i < plan->n_hosts; i++) {
            const Host *host = plan->hosts[i];
            if (host->n_members ? turn == 0 : servers_help && !host->benched && !host->only_keeps)
                chunks->owners[chunks->owner_count++] = i;
        }
}

/* Large chunks cost the least, but each owner needs several in flight to keep its links busy. */
static size_t travelling_bytes(const struct chunks *chunks, const struct settings *settings) {
    size_t in_flight = MIN(chunks->layout->leaf_bytes, settings->reducer.budget_bytes);
    size_t fair = in_flight / CHUNKS_PER_OWNER / MAX(chunks->owner_count, 1);
    return MIN(MAX(fair, SMALL_CHUNK_BYTES), settings->reducer.chunk_bytes);
}

/* With a node each they send no more that way. For a large model the second fold costs more than
 * the second trip. */
static bool suits_mutual(const struct chunks *chunks, const struct deal *deal,
                         const struct settings *settings) {
    return chunks->working_hosts == 2 && chunks->owner_count == 2 &&
           deal->hosts[chunks->owners[0]].subtree_count == 1 &&
           deal->hosts[chunks->owners[1]].subtree_count == 1 &&
           chunks->layout->leaf_bytes <= settings->reducer.chunk_bytes;
}

void chunks_init(struct chunks *chunks, const struct layout *layout, const Plan *plan,
                 const struct deal *deal, const struct settings *settings) {
    *chunks = (struct chunks){.layout = layout};
    choose_owners(chunks, plan);
    size_t sent_bytes = travelling_bytes(chunks, settings);
    if (plan->path != PATH__HOST_MEMORY)
        chunks->bytes = WHOLE_BUCKET;
    else
        chunks->bytes = chunks->working_hosts > 1 ? sent_bytes : LOCAL_CHUNK_BYTES;

    chunks->is_mutual = suits_mutual(chunks, deal, settings);

    chunks->first = allocate(layout->bucket_count + 1, sizeof *chunks->first);
    for (uint32_t i = 0; i < layout->bucket_count; i++) {
        const struct bucket *bucket = &layout->buckets[i];
        chunks->count += (uint32_t)divide_up(bucket->elements, elements_per_chunk(chunks, bucket));
        chunks->first[i + 1] = chunks->count;
    }
    size_t affordable = settings->reducer.budget_bytes / sent_bytes;
    chunks->window = (uint32_t)MIN(MIN(MAX(affordable, 1), MAX_WINDOW), chunks->count);
}

void chunks_release(struct chunks *chunks) {
    free(chunks->first);
    free(chunks->owners);
}

uint32_t chunks_bucket_of(const struct chunks *chunks, uint32_t chunk) {
    uint32_t low = 0;
    uint32_t high = chunks->layout->bucket_count + 1;
    while (high - low > 1) {
        uint32_t middle = low + (high - low) / 2;
        if (chunks->first[middle] <= chunk)
            low = middle;
        else
            high = middle;
    }
    return low;
}

struct span chunks_span(const struct chunks *chunks, uint32_t chunk) {
    uint32_t bucket = chunks_bucket_of(chunks, chunk);
    size_t elements = elements_per_chunk(chunks, &chunks->layout->buckets[bucket]);
    return layout_span(chunks->layout, bucket, (chunk - chunks->first[bucket]) * elements,
                       elements);
}
