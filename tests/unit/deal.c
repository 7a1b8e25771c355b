#include <criterion/criterion.h>

#include "tests/support/model_cases.h"

TestSuite(deal, .timeout = 60);

enum { NOBODY = -1 };

/* Marks a hand's shares with its owner. False unless they are free, whole subtrees and in order. */
static bool claim(const struct hand *hand, int owner, int *owners, uint32_t shares) {
    uint32_t index = 0;
    for (uint32_t i = 0; i < hand->subtree_count; i++) {
        struct subtree tree = hand->subtrees[i];
        if (__builtin_popcount(tree.count) != 1 || tree.first % tree.count ||
            tree.first + tree.count > shares)
            return false;
        if (i && (tree.count >= hand->subtrees[i - 1].count ||
                  tree.first <= hand->subtrees[i - 1].first))
            return false;
        for (uint32_t share = tree.first; share < tree.first + tree.count; share++) {
            if (owners[share] != NOBODY || hand_share(hand, index++) != share)
                return false;
            owners[share] = owner;
        }
    }
    return index == hand->shares;
}

static bool is_fair_partition(const size_t *workers, size_t host_count, uint32_t shares) {
    struct deal *deal = deal_among(workers, host_count, shares);
    int by_host[MAX_SHARES];
    int by_worker[MAX_SHARES];
    for (uint32_t share = 0; share < shares; share++)
        by_host[share] = by_worker[share] = NOBODY;

    bool fair = true;
    uint32_t rank = 0;
    for (uint32_t host = 0; host < host_count; host++) {
        fair &= deal->first_rank[host] == rank && claim(&deal->hosts[host], host, by_host, shares);
        for (size_t i = 0; i < workers[host]; i++, rank++)
            fair &= claim(&deal->workers[rank], host, by_worker, shares) &&
                    deal->workers[rank].shares - shares / deal->worker_count <= 1;
    }
    fair &= deal->worker_count == rank;
    for (uint32_t share = 0; share < shares; share++)
        fair &= by_host[share] != NOBODY && by_host[share] == by_worker[share];
    deal_free(deal);
    return fair;
}

Test(deal, hands_partition_the_shares_into_whole_subtrees) {
    for (uint64_t seed = 0; seed < 5000; seed++) {
        uint64_t random = seed;
        size_t workers[12];
        size_t host_count = 1 + random_below(&random, COUNT_OF(workers));
        for (size_t i = 0; i < host_count; i++)
            workers[i] = random_below(&random, seed % 10 ? 6 : MAX_WORKERS_PER_HOST);
        workers[random_below(&random, host_count)]++;
        uint32_t shares = 1 + random_below(&random, seed % 2 ? 20 : MAX_SHARES);
        cr_assert(is_fair_partition(workers, host_count, shares), "seed %d", (int)seed);
    }
}

Test(deal, holds_at_the_limits) {
    size_t workers[MAX_HOSTS];
    for (size_t i = 0; i < MAX_HOSTS; i++)
        workers[i] = 1;
    cr_assert(is_fair_partition(workers, 1, MAX_SHARES));
    cr_assert(is_fair_partition(workers, 1, MAX_SHARES - 1));
    cr_assert(is_fair_partition(workers, MAX_HOSTS, MAX_SHARES));
    cr_assert(is_fair_partition(workers, MAX_HOSTS, 1));
}

Test(deal, large_blocks_go_first) {
    const uint32_t expected[3][3] = {{0, 1, 6}, {2, 3, 7}, {4, 5}};
    struct deal *deal = deal_among((size_t[]){3}, 1, 8);
    for (uint32_t rank = 0; rank < 3; rank++)
        for (uint32_t i = 0; i < deal->workers[rank].shares; i++)
            cr_assert_eq(hand_share(&deal->workers[rank], i), expected[rank][i]);
    cr_assert_eq(deal->hosts[0].subtree_count, 1);
    deal_free(deal);
}

Test(deal, a_plan_with_no_workers_deals_nothing) {
    struct deal *deal = deal_among((size_t[]){0, 0}, 2, 8);
    cr_assert(deal->worker_count == 0 && deal->hosts[0].shares == 0);
    deal_free(deal);
}
