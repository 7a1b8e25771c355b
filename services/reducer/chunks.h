/* How a plan's buckets are cut into chunks, and who owns each. The same on every host. */
#ifndef REKNIT_REDUCER_CHUNKS_H
#define REKNIT_REDUCER_CHUNKS_H

#include "common/model/deal.h"
#include "common/model/layout.h"
#include "common/settings/settings.h"

struct chunks {
    const struct layout *layout;
    size_t bytes;    /* of a whole chunk */
    uint32_t *first; /* by bucket, and one more for the end */
    uint32_t count;
    uint32_t window;  /* how far past its oldest unanswered chunk a host may send */
    uint32_t *owners; /* the rotation, as indices into the plan's hosts */
    uint32_t owner_count;
    uint32_t working_hosts; /* that have workers */
    /* Two hosts with little to send give each other every chunk, and both finish the tree. That is
     * one trip in place of two. */
    bool is_mutual;
};

void chunks_init(struct chunks *chunks, const struct layout *layout, const Plan *plan,
                 const struct deal *deal, const struct settings *settings);
void chunks_release(struct chunks *chunks);

uint32_t chunks_bucket_of(const struct chunks *chunks, uint32_t chunk);
struct span chunks_span(const struct chunks *chunks, uint32_t chunk);

/* To whom a host with workers gives its part of a chunk, which may be itself. */
static inline uint32_t chunks_owner(const struct chunks *chunks, uint32_t chunk, uint32_t giver) {
    return chunks
        ->owners[chunks->is_mutual ? chunks->owners[0] == giver : chunk % chunks->owner_count];
}

#endif
