#include "common/model/deal.h"

#include <assert.h>
#include <stdlib.h>

uint32_t hand_share(const struct hand *hand, uint32_t index) {
    assert(index < hand->shares);
    const struct subtree *subtree = hand->subtrees;
    for (; index >= subtree->count; subtree++)
        index -= subtree->count;
    return subtree->first + index;
}

/* Cuts a hand among others whose sizes are set. Powers of two that are laid out largest first stay
 * aligned, so each piece is a whole subtree, and each hand gets the fewest that it can have. */
static void cut(const struct hand *whole, struct hand *hands, size_t count) {
    uint32_t dealt = 0;
    for (uint32_t size = MAX_SHARES; size; size /= 2)
        for (struct hand *hand = hands; hand < hands + count; hand++)
            if (hand->shares & size) {
                hand->subtrees[hand->subtree_count++] =
                    (struct subtree){hand_share(whole, dealt), size};
                dealt += size;
            }
}

struct deal *deal_new(const Plan *plan, uint32_t shares) {
    struct deal *deal = allocate(1, sizeof *deal);
    deal->host_count = (uint32_t)plan->n_hosts;
    deal->hosts = allocate(deal->host_count, sizeof *deal->hosts);
    deal->first_rank = allocate(deal->host_count, sizeof *deal->first_rank);
    for (uint32_t host = 0; host < deal->host_count; host++) {
        deal->first_rank[host] = deal->worker_count;
        deal->worker_count += (uint32_t)plan->hosts[host]->n_members;
    }
    deal->workers = allocate(deal->worker_count, sizeof *deal->workers);
    if (shares == ONE_SHARE_EACH)
        shares = MIN(deal->worker_count, MAX_SHARES);
    deal->shares = shares;

    for (uint32_t host = 0, rank = 0; host < deal->host_count; host++)
        for (size_t i = 0; i < plan->hosts[host]->n_members; i++, rank++) {
            uint32_t count = shares / deal->worker_count + (rank < shares % deal->worker_count);
            deal->workers[rank].shares = count;
            deal->hosts[host].shares += count;
        }

    const struct hand all = {.shares = MAX_SHARES, .subtrees = {{0, MAX_SHARES}}};
    cut(&all, deal->hosts, deal->host_count);
    for (uint32_t host = 0; host < deal->host_count; host++)
        cut(&deal->hosts[host], deal->workers + deal->first_rank[host],
            plan->hosts[host]->n_members);
    return deal;
}

void deal_free(struct deal *deal) {
    if (!deal)
        return;
    free(deal->hosts);
    free(deal->workers);
    free(deal->first_rank);
    free(deal);
}
