/* Meetings: every live worker brings some bytes, and all of them get the same minutes.
 *
 * Nothing here outlives a generation. Workers bring their motions again after a swap, and keep the
 * minutes. A meeting is decided only when everybody has answered its call, and one who has its
 * minutes answers with those, so it is never decided twice while anyone remembers it. */
#include <stdlib.h>
#include <string.h>

#include "common/model/occasion.h"
#include "services/membership/internal.h"

struct meeting {
    struct meeting *next;
    Occasion occasion;
    Motion **motions; /* by worker */
    size_t count, capacity;
    bool is_called;
};

static struct meeting **find_meeting(struct membership *m, const Occasion *occasion) {
    struct meeting **link = &m->meetings;
    while (*link && occasion_compare(&(*link)->occasion, occasion) != 0)
        link = &(*link)->next;
    return link;
}

static void close_meeting(struct meeting **link) {
    struct meeting *meeting = *link;
    *link = meeting->next;
    for (size_t i = 0; i < meeting->count; i++)
        wire_free(meeting->motions[i]);
    free(meeting->motions);
    free(meeting);
}

void meetings_forget(struct membership *m) {
    while (m->meetings)
        close_meeting(&m->meetings);
}

/* Where the worker's motion is, or belongs. */
static size_t place_of(const struct meeting *meeting, uint64_t worker) {
    size_t low = 0;
    for (size_t high = meeting->count; low < high;) {
        size_t middle = (low + high) / 2;
        if (meeting->motions[middle]->worker < worker)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static Motion *motion_of(const struct meeting *meeting, uint64_t worker) {
    size_t place = place_of(meeting, worker);
    bool is_there = place < meeting->count && meeting->motions[place]->worker == worker;
    return is_there ? meeting->motions[place] : NULL;
}

static bool is_waiting(const Motion *motion) {
    return motion->stance == STANCE__ATTENDS || motion->stance == STANCE__FINISHES;
}

void meetings_take_motion(struct membership *m, const Motion *motion) {
    struct meeting **link = find_meeting(m, motion->occasion);
    if ((!*link && !is_waiting(motion)) || motion->data.len > meeting_part_bytes ||
        (*link && motion_of(*link, motion->worker)))
        return;
    if (!*link) {
        *link = allocate(1, sizeof **link);
        (*link)->occasion = occasion_copy(motion->occasion);
    }
    struct meeting *meeting = *link;
    size_t place = place_of(meeting, motion->worker);
    meeting->motions =
        reserve(meeting->motions, &meeting->capacity, meeting->count + 1, sizeof(Motion *));
    memmove(meeting->motions + place + 1, meeting->motions + place,
            (meeting->count++ - place) * sizeof(Motion *));
    meeting->motions[place] = wire_copy(motion);
}

void meetings_take_minutes(struct membership *m, const Minutes *minutes) {
    struct meeting **link = find_meeting(m, minutes->occasion);
    if (!*link)
        return;
    membership_tell_workers(m, WIRE(MINUTES, minutes, (Minutes *)minutes, m->generation, 0));
    close_meeting(link);
}

/* ---- Who must answer */

struct turnout meetings_turnout(const struct membership *m) {
    struct turnout turnout = {0};
    for (struct worker_cursor at = {.with_guests = true}; roster_next_worker(m, &at);) {
        turnout.workers++;
        turnout.guests += at.worker->is_guest;
        turnout.has_met |= at.worker->since != 0;
    }
    return turnout;
}

/* Without a plan to name them: whether all who can be expected are here. */
static bool has_quorum(const struct membership *m) {
    if (m->ranks.is_fixed)
        return m->ranks.is_complete;
    struct turnout turnout = meetings_turnout(m);
    if (turnout.workers < m->settings.workers.min && !turnout.has_met && !m->is_adjourned)
        return false;
    if (m->has_planned || gathering_is_complete(m))
        return true;
    return turnout.has_met || m->is_adjourned ? !m->doubt_until_ms
                                              : gathering_may_start_incomplete(m);
}

static bool can_be_held(const struct membership *m, const struct meeting *meeting) {
    if (occasion_needs_plan(&meeting->occasion))
        return m->phase != SWAPPING && meeting->count >= m->members && ranks_can_allgather(m);
    return (meeting->occasion.stage == STAGE__PROLOGUE || m->is_adjourned) &&
           !m->absent.is_state_awaited && has_quorum(m);
}

static bool is_expected(const struct membership *m, const Occasion *occasion,
                        const struct peer *host, const Report *worker) {
    if (occasion->stage == STAGE__PROLOGUE)
        return true;
    if (occasion->stage == STAGE__EPILOGUE)
        return stamp_equal(stamp_of(worker->stamp), m->position);
    return !worker->is_guest && !host->benched;
}

/* False if somebody has yet to answer. */
static bool take_minutes(const struct membership *m, const struct meeting *meeting,
                         Minutes *minutes) {
    bool is_forgotten = false;
    for (struct worker_cursor at = {.with_guests = true}; roster_next_worker(m, &at);) {
        if (!is_expected(m, &meeting->occasion, at.host, at.worker))
            continue;
        Motion *motion = motion_of(meeting, at.worker->id);
        if (!motion)
            return false;
        is_forgotten |= motion->stance == STANCE__FORGETS;
        if (motion->stance != STANCE__ABSENT && minutes->n_motions < meeting->count)
            minutes->motions[minutes->n_motions++] = motion;
    }
    if (is_forgotten)
        minutes->n_motions = 0;
    return true;
}

/* ---- The decision */

static int compare_motions(const void *a, const void *b) {
    const Motion *left = *(Motion *const *)a, *right = *(Motion *const *)b;
    return compare_seniority(left->since, left->name, right->since, right->name);
}

static size_t count_stance(Motion *const *motions, size_t motion_count, Stance stance) {
    size_t count = 0;
    for (size_t i = 0; i < motion_count; i++)
        count += motions[i]->stance == stance;
    return count;
}

bool meetings_await_finish(const struct membership *m) {
    if (!ranks_can_allgather(m))
        return false;
    for (const struct meeting *meeting = m->meetings; meeting; meeting = meeting->next)
        if (occasion_needs_plan(&meeting->occasion) &&
            count_stance(meeting->motions, meeting->count, STANCE__FINISHES))
            return true;
    return false;
}

/* The workers get no minutes of their finish, so after a swap they bring it up again. By then one
 * that was away may be back, with no share to find its own end in. */
static bool is_the_finish(const struct membership *m, const Minutes *minutes) {
    size_t finishers = count_stance(minutes->motions, minutes->n_motions, STANCE__FINISHES);
    if (m->last_word && occasion_compare(minutes->occasion, m->last_word->occasion) == 0)
        return finishers && !count_stance(minutes->motions, minutes->n_motions, STANCE__ATTENDS);
    return finishers && finishers == minutes->n_motions;
}

static bool try_to_conclude(struct membership *m, struct meeting **link) {
    struct meeting *meeting = *link;
    if (!can_be_held(m, meeting))
        return false;
    Minutes *minutes =
        PART(Minutes, minutes, .occasion = &meeting->occasion, .held_in = m->generation,
             .motions = allocate(meeting->count, sizeof(Motion *)));
    bool is_ripe = take_minutes(m, meeting, minutes);
    if (is_ripe) {
        /* Out of the list first, since finishing may begin a swap. */
        *link = meeting->next;
        qsort(minutes->motions, minutes->n_motions, sizeof(Motion *), compare_motions);
        if (is_the_finish(m, minutes)) {
            closing_finish(m, minutes);
        } else {
            /* Its result tells the survivors who is left, so they can take over the work. */
            m->epilogue_loss.text[0] = '\0';
            membership_tell_workers(m, WIRE(MINUTES, minutes, minutes, m->generation, 0));
        }
        close_meeting(&meeting);
    }
    free(minutes->motions);
    return is_ripe;
}

void meetings_conclude(struct membership *m) {
    /* Until then, a stray might answer a call with its minutes. */
    if (!m->meetings || !roster_has_reported(m))
        return;
    for (struct meeting **link = &m->meetings; *link && m->phase != ENDED;) {
        if (try_to_conclude(m, link)) {
            link = &m->meetings;
            continue;
        }
        if (!(*link)->is_called)
            membership_tell_workers(m, WIRE(CALL, call, &(*link)->occasion, m->generation, 0));
        (*link)->is_called = true;
        link = &(*link)->next;
    }
}
