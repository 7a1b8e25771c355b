/* A meeting is held again if all who have its minutes are away. When one of them comes back, its
 * trainer has acted on another answer than the job's, and no image of the state can undo that. */
#include "common/model/occasion.h"
#include "services/membership/internal.h"

static uint64_t latest_sitting(const Report *worker) {
    if (worker->n_step_sittings)
        return worker->step_sittings[worker->n_step_sittings - 1]->held_in;
    return worker->n_prologue_sittings
               ? worker->prologue_sittings[worker->n_prologue_sittings - 1]->held_in
               : 0;
}

/* Whose answers are the job's: of those who hold its state, the one that has met most lately. */
static const Report *find_witness(const struct membership *m, const struct winner *winner) {
    bool needs_holder = winner->holder && winner->stamp.step;
    const Report *witness = NULL;
    for (struct worker_cursor at = {.with_guests = true}; roster_next_worker(m, &at);)
        if ((!needs_holder || winner_held_by(winner, at.worker)) &&
            (!witness || latest_sitting(at.worker) > latest_sitting(witness)))
            witness = at.worker;
    return witness;
}

/* Both lists are in order of occasion. */
static bool sittings_conflict(Sitting *const *a, size_t a_count, Sitting *const *b,
                              size_t b_count) {
    for (size_t i = 0, j = 0; i < a_count && j < b_count;) {
        if (a[i]->held_in != b[j]->held_in && occasion_compare(a[i]->first, b[j]->last) <= 0 &&
            occasion_compare(b[j]->first, a[i]->last) <= 0)
            return true;
        if (occasion_compare(a[i]->last, b[j]->last) < 0)
            i++;
        else
            j++;
    }
    return false;
}

static bool contradicts(const Report *a, const Report *b) {
    return sittings_conflict(a->prologue_sittings, a->n_prologue_sittings, b->prologue_sittings,
                             b->n_prologue_sittings) ||
           (stamp_equal(stamp_of(a->stamp), stamp_of(b->stamp)) &&
            sittings_conflict(a->step_sittings, a->n_step_sittings, b->step_sittings,
                              b->n_step_sittings));
}

static bool strays_dismiss_one(struct membership *m, const struct winner *winner) {
    const Report *witness = find_witness(m, winner);
    for (struct worker_cursor at = {.with_guests = true}; roster_next_worker(m, &at);) {
        /* Nor can a trainer come back from its epilogue. */
        bool has_ended_alone =
            at.worker->has_adjourned && !stamp_equal(stamp_of(at.worker->stamp), winner->stamp);
        if (has_ended_alone || contradicts(at.worker, witness)) {
            roster_dismiss_worker(m, &at, OUTCOME__FAILED,
                                  "has taken another course than the job, and must start over");
            return true;
        }
    }
    return false;
}

struct winner strays_dismiss_all(struct membership *m) {
    struct winner winner;
    do
        winner = winner_find(m);
    while (strays_dismiss_one(m, &winner));
    return winner;
}
