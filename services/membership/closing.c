/* The end of the trainers' programs: a finish, which may come before the last step, and the
 * adjournment after that step, which leaves them an epilogue. */
#include "services/membership/internal.h"

/* Only one trainer may have evaluated the model. */
static const Motion *choose_last_word(const Minutes *minutes) {
    for (size_t i = 0; i < minutes->n_motions; i++)
        if (minutes->motions[i]->n_summary)
            return minutes->motions[i];
    return minutes->motions[0];
}

void closing_finish(struct membership *m, const Minutes *minutes) {
    bool has_trained = minutes->occasion->stage != STAGE__PROLOGUE && m->position.step;
    if (!m->last_word)
        m->scheduled_steps = m->schedule.steps;
    wire_free(m->last_word);
    m->last_word = wire_copy(choose_last_word(minutes));
    if (!has_trained && m->position.step && !m->ranks.is_fixed) {
        membership_end(m, OUTCOME__STOPPED, "the trainers ended before they had resumed");
    } else if (m->is_adjourned && !checkpoint_holds(m, m->position)) {
        membership_end(m, OUTCOME__FAILED, "the last checkpoint was lost after training had ended");
    } else if (!has_trained || m->is_adjourned) {
        commit_finish_job(m);
    } else if (m->position.step < m->schedule.steps) {
        m->schedule.steps = m->position.step;
        m->phase = RESTING;
        swap_request(m, URGENCY__AT_ONCE, "the trainers have finished");
    }
}

void closing_reconsider(struct membership *m, const struct winner *winner) {
    if (!m->last_word || stamp_equal(winner->stamp, m->position))
        return;
    m->schedule.steps = m->scheduled_steps;
    wire_free(m->last_word);
    m->last_word = NULL;
}

bool closing_adjourn(struct membership *m, const struct winner *winner) {
    /* A prepared result will not do: it is applied only under a plan. */
    bool is_applied = false;
    for (struct worker_cursor at = {0}; roster_next_worker(m, &at);) {
        is_applied |= stamp_equal(stamp_of(at.worker->stamp), winner->stamp);
        if (at.worker->has_adjourned)
            m->final_state = winner->stamp;
    }
    bool is_due = is_applied && m->final_state.step && stamp_equal(m->final_state, winner->stamp);
    if (is_due && !m->is_adjourned) {
        planner_move_to(m, winner->stamp);
        if (checkpoint_holds(m, m->position))
            SET_TEXT(m->digest, m->ports.best_checkpoint(m->ports.context)->digest);
        membership_tell_workers(m,
                                WIRE(ADJOURN, adjourn, STAMP_PART(m->position), m->generation, 0));
    }
    m->is_adjourned = m->has_begun_epilogue = is_due;
    /* If no worker is left in the epilogue, a replacement runs all of it again. */
    if (!is_due)
        m->epilogue_loss.text[0] = '\0';
    return is_due;
}
