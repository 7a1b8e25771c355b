/* When hosts that all reach membership cannot all reach each other, the fewest sit out.
 *
 * That is a smallest vertex cover of the broken links. The search takes the host with the most
 * broken links and benches either it or all those that it cannot reach. Its first answer is the
 * greedy one, so giving up early on a huge tangle still leaves a good answer. */
#include <stdlib.h>
#include <string.h>

#include "services/membership/internal.h"

/* Each outweighs all those before it. */
#define COST_OF_WORKER ((uint64_t)1)
#define COST_OF_KEEPER ((uint64_t)1 << 20)
#define COST_OF_HOST ((uint64_t)1 << 32)
#define COST_OF_STATE ((uint64_t)1 << 48)

enum { MAX_SEARCH_WORK = 50 * 1000 * 1000 };

struct search {
    size_t count;
    bool *broken; /* count by count */
    bool *holds;
    uint64_t *costs;
    size_t *benched_at; /* the depth at which each host was benched, or 0 */
    bool *best;
    uint64_t best_cost, work;
};

static bool in_conflict(const struct search *search, size_t a, size_t b) {
    return search->broken[a * search->count + b] && !search->benched_at[a] &&
           !search->benched_at[b];
}

/* `count` if no conflict is left. */
static size_t most_conflicted(struct search *search) {
    size_t worst = search->count;
    size_t worst_conflicts = 0;
    for (size_t a = 0; a < search->count; a++) {
        size_t conflicts = 0;
        for (size_t b = 0; b < search->count; b++)
            conflicts += in_conflict(search, a, b);
        if (conflicts > worst_conflicts) {
            worst = a;
            worst_conflicts = conflicts;
        }
    }
    search->work += search->count * search->count;
    return worst;
}

static uint64_t cost_so_far(const struct search *search) {
    uint64_t cost = 0;
    bool state_is_kept = false;
    for (size_t i = 0; i < search->count; i++) {
        cost += search->benched_at[i] ? search->costs[i] : 0;
        state_is_kept |= search->holds[i] && !search->benched_at[i];
    }
    return cost + (state_is_kept ? 0 : COST_OF_STATE);
}

static void explore(struct search *search, size_t depth) {
    uint64_t cost = cost_so_far(search);
    bool has_answer = search->best_cost != UINT64_MAX;
    if (cost >= search->best_cost || (has_answer && search->work > MAX_SEARCH_WORK))
        return;
    size_t host = most_conflicted(search);
    if (host == search->count) {
        search->best_cost = cost;
        for (size_t i = 0; i < search->count; i++)
            search->best[i] = search->benched_at[i];
        return;
    }
    search->benched_at[host] = depth;
    explore(search, depth + 1);
    search->benched_at[host] = 0;

    for (size_t other = 0; other < search->count; other++)
        if (in_conflict(search, host, other))
            search->benched_at[other] = depth;
    explore(search, depth + 1);
    for (size_t other = 0; other < search->count; other++)
        if (search->benched_at[other] == depth)
            search->benched_at[other] = 0;
}

static void describe_host(struct search *search, const struct membership *m, size_t index,
                          const struct winner *winner) {
    const struct peer *host = m->peers[index];
    for (size_t other = 0; other < search->count; other++) {
        if (other == index || !peer_cannot_hear(host, m->peers[other]))
            continue;
        if (m->peers[other] == roster_buffers(m))
            search->benched_at[index] = 1; /* the job has only one, so the host gives way */
        else if (m->peers[other]->report)
            search->broken[index * search->count + other] =
                search->broken[other * search->count + index] = true;
    }
    search->costs[index] = COST_OF_HOST + host->card->keeps_checkpoints * COST_OF_KEEPER +
                           host->report->n_workers * COST_OF_WORKER;
    for (size_t i = 0; i < host->report->n_workers; i++)
        search->holds[index] |= winner_held_by(winner, host->report->workers[i]);
}

void partition_bench(struct membership *m, const struct winner *winner) {
    size_t count = m->peer_count;
    bool any_unheard = false;
    for (size_t i = 0; i < count; i++)
        any_unheard |= m->peers[i]->card->n_unheard > 0;
    if (!any_unheard)
        return;

    struct search search = {.count = count,
                            .broken = allocate(count * count, sizeof(bool)),
                            .holds = allocate(count, sizeof(bool)),
                            .costs = allocate(count, sizeof(uint64_t)),
                            .benched_at = allocate(count, sizeof(size_t)),
                            .best = allocate(count, sizeof(bool)),
                            .best_cost = UINT64_MAX};
    for (size_t i = 0; i < count; i++)
        if (m->peers[i]->report)
            describe_host(&search, m, i, winner);
    explore(&search, 2);
    for (size_t i = 0; i < count; i++)
        m->peers[i]->benched = search.best[i];
    free(search.broken);
    free(search.holds);
    free(search.costs);
    free(search.benched_at);
    free(search.best);
}
