/* Who computes which shares. Every process works this out for itself from the plan's head counts.
 */
#ifndef REKNIT_MODEL_DEAL_H
#define REKNIT_MODEL_DEAL_H

#include "common/base/basics.h"
#include "common/fold/tree.h"
#include "common/wire/wire.h"

/* The shares of a worker or a host, as whole subtrees, largest first and in ascending order. */
struct hand {
    uint32_t shares;
    uint32_t subtree_count;
    struct subtree subtrees[MAX_TREE_DEPTH];
};

/* The share that a worker computes `index`th. */
uint32_t hand_share(const struct hand *hand, uint32_t index);

struct deal {
    struct hand *hosts;   /* as the plan lists them */
    struct hand *workers; /* by rank: host by host */
    uint32_t *first_rank; /* by host */
    uint32_t host_count, worker_count, shares;
};

/* As a number of shares. */
enum { ONE_SHARE_EACH = 0 };

/* Hands differ by at most one share, and a host's is the union of its workers'. */
struct deal *deal_new(const Plan *plan, uint32_t shares);
void deal_free(struct deal *deal);

#endif
