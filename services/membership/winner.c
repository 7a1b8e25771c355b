/* The highest stamp wins, among workers, checkpoints, and prepared results with a commit line. */
#include "services/membership/internal.h"

static void consider(struct winner *winner, struct stamp stamp, const Report *worker) {
    if (!winner->holder || stamp_before(winner->stamp, stamp))
        *winner = (struct winner){.stamp = stamp, .holder = worker};
}

static bool has_begun(const Report *worker) {
    return worker->is_mid_step || worker->n_step_sittings;
}

struct winner winner_find(const struct membership *m) {
    struct winner winner = {0};
    for (struct worker_cursor at = {0}; roster_next_worker(m, &at);)
        consider(&winner, stamp_of(at.worker->stamp), at.worker);
    /* Of states before the first commit, one that a trainer has begun to work from stays. */
    for (struct worker_cursor at = {0};
         winner.holder && !winner.stamp.step && roster_next_worker(m, &at);)
        if (has_begun(at.worker) && !has_begun(winner.holder))
            winner.holder = at.worker;

    for (struct worker_cursor at = {0}; roster_next_worker(m, &at);) {
        if (!at.worker->prepared)
            continue;
        struct stamp prepared = stamp_of(at.worker->prepared);
        /* The history is searched only when the answer matters and is not at hand. */
        if (stamp_before(winner.stamp, prepared) &&
            (stamp_equal(prepared, m->position) ||
             (!stamp_equal(winner.stamp, m->position) &&
              m->ports.has_commit(m->ports.context, prepared))))
            consider(&winner, prepared, at.worker);
    }

    const struct image_label *checkpoint = checkpoint_get_best(m);
    if (checkpoint && stamp_before(winner.stamp, checkpoint->stamp))
        winner = (struct winner){.stamp = checkpoint->stamp};
    winner.in_checkpoint = checkpoint_holds(m, winner.stamp);
    return winner;
}

bool winner_held_by(const struct winner *winner, const Report *worker) {
    if (worker->prepared && stamp_equal(stamp_of(worker->prepared), winner->stamp))
        return true;
    if (!stamp_equal(stamp_of(worker->stamp), winner->stamp))
        return false;
    /* Before the first commit all stamps are equal, and the states may not be. */
    return winner->stamp.step || worker->initial_hash == winner->holder->initial_hash;
}
