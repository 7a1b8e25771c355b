/* The seed decides how many meetings each place of the program has, and what is said at them. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <xxhash.h>

#include "common/model/occasion.h"
#include "tests/sim/sim.h"

enum { MAX_MEETINGS = 3, MAX_SPEECH_BYTES = 200 };

struct agenda {
    struct stamp stamp;
    Stage stage;
    uint64_t next, count;
    bool is_waiting, is_quirky_here, has_finished;
    bool has_come, is_late, was_away;
    bool goes_on; /* it is in the latest plan, or was there at the adjournment */
    /* A hash of each answer, or 0. All but the prologue's are of `stamp`. */
    uint64_t answers[STAGE__EPILOGUE + 1][MAX_MEETINGS + 1];
};

struct agenda *agenda_new(void) {
    return allocate(1, sizeof(struct agenda));
}

static uint64_t dice(const struct agenda *agenda, uint64_t number, uint64_t salt) {
    const uint64_t place[] = {agenda->stamp.step, agenda->stage, number, salt};
    return XXH3_64bits_withSeed(place, sizeof place, world.seed);
}

static void forget_answers(struct agenda *agenda) {
    memset(agenda->answers + 1, 0, sizeof agenda->answers - sizeof *agenda->answers);
}

void agenda_open(struct process *worker, struct stamp stamp, Stage stage) {
    struct agenda *agenda = worker->agenda;
    const struct script *script = &world.script;
    /* A share that is given again is not a new turn of the trainer's loop. */
    if (!script->meets ||
        (stage == STAGE__COMPUTING && agenda->stage == stage && stamp_equal(agenda->stamp, stamp)))
        return;
    if (!stamp_equal(agenda->stamp, stamp))
        forget_answers(agenda);
    agenda->stamp = stamp;
    agenda->stage = stage;
    agenda->next = 0;
    agenda->count =
        dice(agenda, 0, 0) %
        (occasion_needs_plan(&(Occasion){.stage = stage}) ? MAX_MEETINGS : MAX_MEETINGS + 1);
    agenda->is_quirky_here =
        script->quirk && worker->index == script->quirky && dice(agenda, 0, 1) % 4 == 0;
    if (agenda->is_quirky_here && script->quirk == ADDS_A_MEETING)
        agenda->count++;
    if (agenda->is_quirky_here && script->quirk == SKIPS_A_MEETING && agenda->count)
        agenda->count--;
}

void agenda_note_load(struct process *worker) {
    struct agenda *agenda = worker->agenda;
    agenda->stage = STAGE__UPDATING;
    forget_answers(agenda);
}

static bool is_passing(const struct agenda *agenda) {
    return dice(agenda, agenda->next, 2) % 4 == 0;
}

static bool is_long(const struct agenda *agenda) {
    return dice(agenda, agenda->next, 3) % 4 == 0;
}

static size_t write_speech(const struct agenda *agenda, uint64_t worker, uint8_t *speech) {
    uint64_t random = dice(agenda, agenda->next, worker);
    size_t bytes = random_below(&random, is_long(agenda) ? MAX_SPEECH_BYTES : meeting_part_bytes);
    for (size_t i = 0; i < bytes; i++)
        speech[i] = (uint8_t)random_next(&random);
    return bytes;
}

/* The last meeting of a place is the one that a quirk adds or alters. */
static bool is_odd_meeting(const struct agenda *agenda) {
    return agenda->is_quirky_here && agenda->next + 1 == agenda->count &&
           (world.script.quirk == ADDS_A_MEETING || world.script.quirk == HAS_OTHER_PURPOSE);
}

static void speak(struct process *worker) {
    struct agenda *agenda = worker->agenda;
    char purpose[NAME_BYTES];
    snprintf(purpose, sizeof purpose, "%s %" PRIu64 ".%d.%" PRIu64,
             is_odd_meeting(agenda) ? "odd" : "meeting", agenda->stamp.step, agenda->stage,
             agenda->next);
    trace("process %" PRIu32 " comes to %s", worker->index, purpose);
    uint8_t speech[MAX_SPEECH_BYTES];
    if (reknit_meet(worker->core, purpose, speech, write_speech(agenda, worker->id, speech),
                    is_passing(agenda)) != REKNIT_OK)
        violation("the library failed: %s", reknit_error(worker->core));
    agenda->is_waiting = true;
}

static bool has_a_seat(const struct process *worker) {
    const struct agenda *agenda = worker->agenda;
    return agenda->has_come && !agenda->is_late && !agenda->was_away && !agenda->has_finished;
}

static bool is_live_worker(const struct process *process) {
    return process->role == WORKER && process->core;
}

static int voice_of(const reknit_meeting *meeting, uint64_t worker) {
    for (uint32_t i = 0; i < meeting->count; i++)
        if (meeting->voices[i].worker == worker)
            return (int)i;
    return -1;
}

static void check_answer(struct process *worker, const reknit_meeting *meeting) {
    struct agenda *agenda = worker->agenda;
    uint64_t answer = 0;
    for (const reknit_voice *voice = meeting->voices; voice < meeting->voices + meeting->count;
         voice++) {
        uint8_t speech[MAX_SPEECH_BYTES];
        if (voice->bytes != write_speech(agenda, voice->worker, speech) ||
            memcmp(voice->data, speech, voice->bytes) != 0)
            violation("a meeting's answer is not what %s brought", voice->name);
        answer = XXH3_64bits_withSeed(&voice->worker, sizeof voice->worker, answer);
    }
    agenda->answers[agenda->stage][agenda->next] = answer;
    if (meeting->rank != voice_of(meeting, worker->id))
        violation("a meeting gave a worker another's rank");
    for (size_t i = 0; i < world.process_count; i++) {
        const struct process *other = world.processes[i];
        if (!is_live_worker(other) || !has_a_seat(other))
            continue;
        if (voice_of(meeting, other->id) < 0)
            violation("a meeting was held without %zu, which was there", i);
        if (other != worker && is_odd_meeting(agenda))
            violation("a meeting was held though the purposes differ");
    }
}

static void check_miss(const struct agenda *agenda) {
    if (!agenda->was_away && !(agenda->is_late && (is_passing(agenda) || is_long(agenda))))
        violation("a worker missed a meeting though it was there");
}

/* Whoever sees the error quits, and so does its cause, so that the job can get on. */
static enum progress take_mismatch(struct process *worker) {
    const char *cause = reknit_error(worker->core);
    trace("process %" PRIu32 ": %s", worker->index, cause);
    if (!world.script.quirk || !strstr(cause, "do not match"))
        violation("a meeting failed: %s", cause);
    world.processes[world.script.quirky]->blown = true;
    return MUST_QUIT;
}

enum progress agenda_advance(struct process *worker) {
    struct agenda *agenda = worker->agenda;
    for (; agenda->next < agenda->count; agenda->next++) {
        if (!agenda->is_waiting)
            speak(worker);
        reknit_meeting meeting;
        if (reknit_await(worker->core, 0, &meeting) != REKNIT_OK)
            return take_mismatch(worker);
        if (meeting.state == REKNIT_PENDING)
            return WAITING;
        agenda->is_waiting = false;
        if (meeting.state == REKNIT_OVER) {
            agenda->count = 0;
            return JOB_IS_OVER;
        }
        if (meeting.state == REKNIT_HELD)
            check_answer(worker, &meeting);
        else
            check_miss(agenda);
        if (is_odd_meeting(agenda))
            return MUST_QUIT;
    }
    return agenda->is_quirky_here && world.script.quirk == FINISHES_ALONE ? MUST_FINISH : ALL_MET;
}

void agenda_note_finish(struct process *worker) {
    worker->agenda->has_finished = true;
}

bool agenda_was_away(const struct process *worker) {
    return worker->agenda->was_away;
}

static const Member *find_member(const Plan *plan, const struct process *worker) {
    for (size_t i = 0; i < plan->n_hosts; i++)
        for (size_t j = 0; j < plan->hosts[i]->n_members; j++)
            if (plan->hosts[i]->members[j]->id == worker->id)
                return plan->hosts[i]->members[j];
    return NULL;
}

static void note_joiner(struct agenda *agenda, const Plan *plan) {
    if (world.script.is_per_worker && !(world.script.features & REKNIT_EXTRAS) && plan->start->step)
        violation("a trainer was let in that cannot take over the loop");
    forget_answers(agenda);
}

void agendas_note_decision(const Message *message) {
    bool is_plan = message->body_case == MESSAGE__BODY_PLAN;
    bool adjourns = message->body_case == MESSAGE__BODY_ADJOURN;
    if (!world.script.meets ||
        (!is_plan && !adjourns && message->body_case != MESSAGE__BODY_MINUTES))
        return;
    for (size_t i = 0; i < world.process_count; i++) {
        const struct process *worker = world.processes[i];
        if (!is_live_worker(worker))
            continue;
        struct agenda *agenda = worker->agenda;
        bool is_here = history_is_in_swap(worker);
        if (is_here && !agenda->has_come) {
            agenda->has_come = true;
            agenda->is_late = world.has_begun;
        }
        const Member *member = is_plan ? find_member(message->plan, worker) : NULL;
        agenda->was_away |=
            agenda->has_come && (!is_here || (is_plan && (!member || member->joiner)));
        world.anyone_was_away |= agenda->was_away;
        if (member && member->joiner)
            note_joiner(agenda, message->plan);
        if (is_plan || adjourns)
            agenda->goes_on = member || (adjourns && is_here);
    }
    world.has_begun = true;
}

static bool answers_differ(const struct agenda *a, const struct agenda *b) {
    size_t stages = stamp_equal(a->stamp, b->stamp) ? COUNT_OF(a->answers) : 1;
    for (size_t stage = 0; stage < stages; stage++)
        for (size_t i = 0; i < COUNT_OF(*a->answers); i++)
            if (a->answers[stage][i] && b->answers[stage][i] &&
                a->answers[stage][i] != b->answers[stage][i])
                return true;
    return false;
}

static bool goes_on(const struct process *process) {
    return is_live_worker(process) && process->agenda->goes_on && history_is_in_swap(process);
}

void agendas_compare(void) {
    for (size_t i = 0; world.script.meets && i < world.process_count; i++)
        for (size_t j = 0; j < i && goes_on(world.processes[i]); j++)
            if (goes_on(world.processes[j]) &&
                answers_differ(world.processes[i]->agenda, world.processes[j]->agenda))
                violation("%zu and %zu go on with different answers to one meeting", j, i);
}

bool agendas_have_finished(void) {
    for (size_t i = 0; i < world.process_count && !world.script.quirk; i++)
        if (goes_on(world.processes[i]) && world.processes[i]->agenda->has_finished &&
            !world.processes[i]->agenda->was_away)
            return true;
    return false;
}
