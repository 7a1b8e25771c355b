#include "services/worker/attendance.h"

#include <stdlib.h>
#include <string.h>

#include "services/worker/minute_book.h"

struct attendance {
    struct attendance_setup setup;
    uint64_t generation, since;
    bool is_planned, is_joiner, is_adjourned, has_fixed_ranks;
    uint32_t first_entry_count, first_index; /* of the first result, and of its own name in it */

    Occasion place;        /* the meeting that the trainer is at, or would come to next */
    Occasion joins_at;     /* where the job is, by the last plan or the adjournment */
    Occasion absent_until; /* what it has no minutes of before this, it skipped or missed */
    Occasion *calls;       /* to meetings that are still ahead */
    size_t call_count, call_capacity;
    /* A joiner runs the prologue from its start, and so may ask for its minutes at any time. */
    struct minute_book prologue, this_step;

    Motion *motion; /* that the trainer waits with, or NULL */
    bool is_passing;
    uint64_t parts;

    reknit_voice *voices;
    uint32_t voice_count;
    struct error discord;
};

struct attendance *attendance_new(const struct attendance_setup *setup) {
    struct attendance *a = allocate(1, sizeof *a);
    a->setup = *setup;
    a->place = a->absent_until = *PART(Occasion, occasion, .stage = STAGE__PROLOGUE);
    return a;
}

static void free_voice(const reknit_voice *voice) {
    free((void *)voice->name);
    free((void *)voice->data);
}

static void free_voices(struct attendance *a) {
    while (a->voice_count)
        free_voice(&a->voices[--a->voice_count]);
    free(a->voices);
    a->voices = NULL;
}

void attendance_free(struct attendance *a) {
    minute_book_clear(&a->prologue);
    minute_book_clear(&a->this_step);
    wire_free(a->motion);
    free_voices(a);
    free(a->calls);
    free(a);
}

void attendance_set_fixed_ranks(struct attendance *a, bool has_fixed_ranks) {
    a->has_fixed_ranks = has_fixed_ranks;
}

void attendance_get_rank(const struct attendance *a, FixedRank *fixed_rank) {
    fixed_rank->world_size = a->first_entry_count;
    fixed_rank->has_rank = a->first_index < a->first_entry_count;
    fixed_rank->rank = a->first_index;
}

static uint64_t get_join_order(const struct attendance *a) {
    return a->has_fixed_ranks ? a->first_entry_count > 0 : a->since;
}

void attendance_report(const struct attendance *a, Report *report) {
    report->since = get_join_order(a);
    report->prologue_sittings = a->prologue.sittings;
    report->n_prologue_sittings = a->prologue.sitting_count;
    report->step_sittings = a->this_step.sittings;
    report->n_step_sittings = a->this_step.sitting_count;
}

bool attendance_is_waiting(const struct attendance *a) {
    return a->motion;
}

bool attendance_finishes(const struct attendance *a) {
    return a->motion && a->motion->stance == STANCE__FINISHES;
}

static struct minute_book *book_of(struct attendance *a, const Occasion *occasion) {
    return occasion->stage == STAGE__PROLOGUE ? &a->prologue : &a->this_step;
}

/* ---- Speaking */

static void send_motion(struct attendance *a, Motion motion, const Occasion *occasion) {
    motion.occasion = (Occasion *)occasion;
    motion.worker = a->setup.id;
    motion.name = (char *)a->setup.name;
    motion.since = get_join_order(a);
    a->setup.send(a->setup.context, WIRE(MOTION, motion, &motion, a->generation, 0), NULL);
}

static size_t part_offset(size_t total_bytes, uint64_t part) {
    return MIN(total_bytes, part * meeting_part_bytes);
}

/* A worker that a plan leaves out may hold a state that the job has abandoned. */
static bool has_a_say(const struct attendance *a, const Occasion *occasion) {
    return a->generation && (a->is_planned || !occasion_needs_plan(occasion));
}

static void bring_up(struct attendance *a) {
    if (!a->motion || !has_a_say(a, &a->place))
        return;
    Motion part = *a->motion;
    size_t offset = part_offset(part.data.len, a->place.part);
    part.total_bytes = part.data.len;
    part.data.len = MIN(part.data.len - offset, meeting_part_bytes);
    part.data.data = part.data.len ? part.data.data + offset : NULL;
    send_motion(a, part, &a->place);
}

static void excuse(struct attendance *a, const Occasion *call, Stance stance) {
    send_motion(a,
                *PART(Motion, motion, .stance = stance,
                      .purpose = a->motion ? a->motion->purpose : "a training step"),
                call);
}

static void answer_past_call(struct attendance *a, const Occasion *call) {
    const Minutes *page = minute_book_find(book_of(a, call), call);
    if (page)
        a->setup.send(a->setup.context, WIRE(MINUTES, minutes, (Minutes *)page, a->generation, 0),
                      NULL);
    else if (minute_book_may_have_forgotten(book_of(a, call), call))
        excuse(a, call, STANCE__FORGETS);
    else if (call->part ||
             (call->stage != STAGE__PROLOGUE && occasion_compare(call, &a->absent_until) < 0))
        excuse(a, call, STANCE__ABSENT);
    else
        excuse(a, call, STANCE__ELSEWHERE);
}

/* False if the trainer may yet come. */
static bool answer_call(struct attendance *a, const Occasion *call) {
    bool as_joiner = a->is_joiner && call->stage != STAGE__PROLOGUE;
    if (occasion_compare(call, as_joiner ? &a->joins_at : &a->place) >= 0)
        return false;
    if (as_joiner)
        excuse(a, call, STANCE__ABSENT);
    else
        answer_past_call(a, call);
    return true;
}

static void drop_call(struct attendance *a, size_t index) {
    a->calls[index] = a->calls[--a->call_count];
}

static void answer_calls(struct attendance *a) {
    for (size_t i = a->call_count; i-- > 0;)
        if (answer_call(a, &a->calls[i]))
            drop_call(a, i);
}

static void forget_call(struct attendance *a, const Occasion *occasion) {
    for (size_t i = a->call_count; i-- > 0;)
        if (occasion_compare(&a->calls[i], occasion) == 0)
            drop_call(a, i);
}

static void take_call(struct attendance *a, const Occasion *call) {
    forget_call(a, call);
    a->calls = reserve(a->calls, &a->call_capacity, a->call_count + 1, sizeof *a->calls);
    a->calls[a->call_count++] = occasion_copy(call);
    answer_calls(a);
}

static bool is_at_hand(const struct attendance *a, const Occasion *call) {
    return !a->motion && call->step == a->place.step && occasion_needs_plan(call);
}

bool attendance_is_called(const struct attendance *a) {
    for (size_t i = 0; i < a->call_count; i++)
        if (is_at_hand(a, &a->calls[i]))
            return true;
    return false;
}

void attendance_decline(struct attendance *a) {
    for (size_t i = a->call_count; i-- > 0;)
        if (is_at_hand(a, &a->calls[i])) {
            excuse(a, &a->calls[i], STANCE__ELSEWHERE);
            drop_call(a, i);
        }
}

/* ---- Listening */

/* One that finishes where others go on is at fault alone, so that they can do without it. */
static void check_purposes(struct attendance *a, const Minutes *minutes) {
    for (size_t i = 0; i < minutes->n_motions && !a->discord.text[0]; i++) {
        const Motion *other = minutes->motions[i];
        if (other->stance != STANCE__FINISHES &&
            (other->stance != a->motion->stance || strcmp(other->purpose, a->motion->purpose) != 0))
            error_set(&a->discord,
                      "the workers' calls do not match: %s has come to %s, and %s to %s",
                      a->setup.name, a->motion->purpose, other->name, other->purpose);
    }
}

static void seat_voices(struct attendance *a, const Minutes *minutes) {
    a->voices = allocate(minutes->n_motions, sizeof *a->voices);
    a->parts = 1;
    for (size_t i = 0; i < minutes->n_motions; i++) {
        const Motion *motion = minutes->motions[i];
        if (motion->stance != STANCE__ATTENDS)
            continue;
        void *data = motion->total_bytes < GIB ? malloc(motion->total_bytes + 1) : NULL;
        if (!data) {
            error_set(&a->discord, "there is no memory for what %s brings to %s", motion->name,
                      motion->purpose);
            return;
        }
        a->voices[a->voice_count++] =
            (reknit_voice){motion->worker, copy_text(motion->name), data, motion->total_bytes};
        a->parts = MAX(a->parts, divide_up(motion->total_bytes, meeting_part_bytes));
        if (motion->worker == a->setup.id && !a->since)
            a->since = generation_number(minutes->held_in);
    }
}

static void find_own_name(struct attendance *a) {
    a->first_entry_count = a->voice_count;
    while (a->first_index < a->voice_count &&
           strcmp(a->voices[a->first_index].name, a->setup.name) != 0)
        a->first_index++;
}

static const Motion *motion_by(const Minutes *minutes, uint64_t worker) {
    for (size_t i = 0; i < minutes->n_motions; i++)
        if (minutes->motions[i]->worker == worker)
            return minutes->motions[i];
    return NULL;
}

/* Whoever is lost between two parts was never there. */
static void collect_part(struct attendance *a, const Minutes *minutes) {
    uint32_t kept = 0;
    for (const reknit_voice *voice = a->voices; voice < a->voices + a->voice_count; voice++) {
        const Motion *motion = motion_by(minutes, voice->worker);
        size_t offset = part_offset(voice->bytes, a->place.part);
        if (!motion || motion->data.len != MIN(voice->bytes - offset, meeting_part_bytes)) {
            free_voice(voice);
            continue;
        }
        if (motion->data.len)
            memcpy((char *)voice->data + offset, motion->data.data, motion->data.len);
        a->voices[kept++] = *voice;
    }
    a->voice_count = kept;
}

static void leave_meeting(struct attendance *a) {
    wire_free(a->motion);
    a->motion = NULL;
    a->place.number++;
    a->place.part = 0;
}

static void take_minutes(struct attendance *a, const Minutes *minutes) {
    forget_call(a, minutes->occasion);
    if (!a->motion || occasion_compare(minutes->occasion, &a->place) != 0)
        return;
    if (!a->place.part) {
        check_purposes(a, minutes);
        seat_voices(a, minutes);
        if (a->place.stage == STAGE__PROLOGUE && !a->place.number)
            find_own_name(a);
    }
    collect_part(a, minutes);
    /* A trainer that has gone wrong must not set the standard for those that come later. */
    if (!a->discord.text[0])
        minute_book_add(book_of(a, &a->place), minutes, a->is_passing);
    if (++a->place.part >= a->parts || !minutes->n_motions || a->discord.text[0])
        leave_meeting(a);
    answer_calls(a);
    bring_up(a);
}

void attendance_receive(struct attendance *a, const Message *message) {
    bool is_call = message->body_case == MESSAGE__BODY_CALL;
    if (!has_a_say(a, is_call ? message->call : message->minutes->occasion))
        return;
    if (is_call)
        take_call(a, message->call);
    else
        take_minutes(a, message->minutes);
}

/* ---- Moving on */

static void miss_meeting(struct attendance *a) {
    free_voices(a);
    leave_meeting(a);
    a->absent_until = a->place;
}

static void go_to(struct attendance *a, uint64_t step, Stage stage) {
    /* Everybody had a part in the commit, and so is past the meetings before it. */
    if (step != a->place.step)
        minute_book_clear(&a->this_step);
    a->place = *PART(Occasion, occasion, .step = step, .stage = stage);
}

/* Brings up the meeting that the trainer waits at, unless that can never be held. */
static void press_on(struct attendance *a) {
    if (attendance_finishes(a) && a->is_adjourned && a->place.stage != STAGE__EPILOGUE)
        go_to(a, a->joins_at.step, STAGE__EPILOGUE);
    if (a->motion && occasion_needs_plan(&a->place) && (a->is_joiner || a->is_adjourned))
        miss_meeting(a);
    answer_calls(a);
    bring_up(a);
}

void attendance_link(struct attendance *a, uint64_t generation) {
    a->generation = generation;
    a->is_planned = false;
    a->call_count = 0;
    bring_up(a);
}

void attendance_plan(struct attendance *a, bool is_joiner, uint64_t start_step) {
    a->is_planned = true;
    a->is_joiner = is_joiner;
    a->joins_at = *PART(Occasion, occasion, .step = start_step, .stage = STAGE__COMPUTING);
    press_on(a);
}

void attendance_caught_up(struct attendance *a) {
    a->is_joiner = false;
    minute_book_clear(&a->this_step);
    a->place = a->absent_until = a->joins_at;
}

void attendance_adjourn(struct attendance *a, uint64_t last_step) {
    if (a->is_adjourned)
        return;
    a->is_adjourned = true;
    a->is_joiner = false;
    a->joins_at = *PART(Occasion, occasion, .step = last_step, .stage = STAGE__EPILOGUE);
    press_on(a);
}

void attendance_move(struct attendance *a, uint64_t step, Stage stage) {
    /* A step begins again after a swap, and its trainer does not. */
    if ((step == a->place.step && stage <= a->place.stage) || a->motion)
        return;
    go_to(a, step, stage);
    answer_calls(a);
}

void attendance_bring(struct attendance *a, Motion *motion, bool is_passing) {
    free_voices(a);
    a->discord.text[0] = '\0';
    wire_free(a->motion);
    a->motion = motion;
    a->is_passing = is_passing;
    press_on(a);
}

bool attendance_outcome(const struct attendance *a, reknit_meeting *meeting, struct error *error) {
    *meeting = (reknit_meeting){.state = a->voice_count ? REKNIT_HELD : REKNIT_MISSED,
                                .count = a->voice_count,
                                .rank = -1,
                                .voices = a->voices};
    for (uint32_t i = 0; i < a->voice_count; i++)
        if (a->voices[i].worker == a->setup.id)
            meeting->rank = (int)i;
    return !a->discord.text[0] || fail(error, "%s", a->discord.text);
}
