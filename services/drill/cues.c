#include <string.h>

#include "common/io/clock.h"
#include "services/drill/backstage.h"

static const enum phase phase_at[POINT_COUNT] = {
    [POINT_FORWARD] = PHASE_FORWARD,   [POINT_BACKWARD] = PHASE_BACKWARD,
    [POINT_REDUCE] = PHASE_REDUCE,     [POINT_UPDATE] = PHASE_UPDATE,
    [POINT_DONATE] = PHASE_TRANSFER,   [POINT_RECEIVE] = PHASE_TRANSFER,
    [POINT_PREPARED] = PHASE_PREPARED, [POINT_CHECKPOINT] = PHASE_CHECKPOINT,
    [POINT_COMMIT] = PHASE_COMMIT,     [POINT_SWAP] = PHASE_SWAP,
};

/* Whether all holds that does not depend on where a process is. */
static bool is_due(const struct stage *stage, size_t index, uint64_t now_ms) {
    const struct fault *fault = &stage->scenario->faults[index];
    const struct cue *cue = &stage->cues[index];
    if (cue->fired && (!fault_repeats(fault) || cue->fired == fault->times))
        return false;
    if (!fault->at.during && !cue->offset_ms)
        return true;
    uint64_t origin_ms = fault->at.during ? stage->cues[fault->at.during - 1].first_fired_ms
                                          : stage->first_commit_ms;
    return origin_ms && now_ms >= origin_ms + cue->offset_ms;
}

static void arm(struct stage *stage, uint64_t now_ms) {
    const struct scenario *scenario = stage->scenario;
    uint64_t from_step[POINT_COUNT] = {0};
    for (enum point point = 0; point < POINT_START; point++)
        from_step[point] = point == POINT_RECEIVE ? 0 : UINT64_MAX;

    bool brakes = false;
    for (size_t i = 0; i < scenario->fault_count; i++) {
        const struct cue *cue = &stage->cues[i];
        brakes |= !cue->fired && cue->step <= stage->board->step;
        for (enum point point = 0; point < POINT_START; point++)
            if (phase_at[point] == scenario->faults[i].at.phase && is_due(stage, i, now_ms))
                from_step[point] = MIN(from_step[point], cue->step);
    }
    for (size_t i = 0; i < stage->performance->strike_count; i++) {
        const struct strike *strike = &stage->performance->strikes[i];
        const struct fault *fault = &scenario->faults[strike->fault];
        /* Faults that go on to the end would otherwise always spoil the goodput. */
        brakes |= strike->stage != STRIKE_OVER && !fault_repeats(fault);
        if (strike->stage == STRIKE_LASTING && fault->action == ACTION_SLOW)
            from_step[POINT_FORWARD] = 0;
    }
    for (enum point point = 0; point < POINT_COUNT; point++)
        stage->board->armed_from_step[point] = from_step[point];
    stage->board->is_braking = brakes;
}

void cues_begin(struct stage *stage) {
    for (size_t i = 0; i < stage->scenario->fault_count; i++) {
        const struct trigger *at = &stage->scenario->faults[i].at;
        stage->cues[i] = (struct cue){.step = at->step ? at->step : at->every_steps,
                                      .offset_ms = at->time_ms ? at->time_ms : at->every_ms};
    }
    arm(stage, clock_ms());
}

static void fire(struct stage *stage, size_t index, struct actor *witness, struct caller *caller) {
    const struct fault *fault = &stage->scenario->faults[index];
    struct actor *victim = NULL;
    if (!strike_aim(stage, fault, witness, &victim))
        return;
    struct cue *cue = &stage->cues[index];
    uint64_t now_ms = clock_ms();
    if (!cue->fired++)
        cue->first_fired_ms = now_ms;
    if (caller && fault->at.every_steps)
        cue->step += round_up(caller->call.step + 1 - cue->step, fault->at.every_steps);
    while (fault->at.every_ms && is_due(stage, index, now_ms))
        cue->offset_ms += fault->at.every_ms;
    /* First, so that a fault during this one's recovery cannot miss it. */
    arm(stage, now_ms);
    strike_deal(stage, index, victim, caller);
}

/* A target that could reach the point itself must be the one that does. */
static bool is_its_moment(const struct fault *fault, const struct cue *cue,
                          const struct point_call *call, const struct actor *witness) {
    if (phase_at[call->point] != fault->at.phase || call->step < cue->step ||
        call->detail < fault->at.bucket)
        return false;
    char process[NAME_BYTES];
    enum target_role role = target_parse(fault->target, process);
    if (role == TARGET_DONOR || role == TARGET_JOINER)
        return call->point == (role == TARGET_DONOR ? POINT_DONATE : POINT_RECEIVE);
    bool is_alike = witness->role == (role == TARGET_HOST ? TARGET_REDUCER : role);
    return !is_alike || !*process || strcmp(process, witness->name) == 0;
}

void cues_hear(struct stage *stage, struct caller *caller) {
    const struct point_call *call = &caller->call;
    if (stage->relay && call->point == POINT_LISTEN)
        relay_note_listener(stage->relay, call->name, call->detail);
    if (stage->relay && call->point == POINT_DIAL)
        caller->answer = relay_route(stage->relay, call->name, call->detail);
    struct actor *witness = call->point == POINT_START
                                ? cast_admit(&stage->cast, call->name, caller->pid)
                                : cast_find(&stage->cast, caller->pid);
    if (!witness)
        return;
    for (size_t i = 0; call->point < POINT_START && i < stage->scenario->fault_count; i++)
        if (is_due(stage, i, clock_ms()) &&
            is_its_moment(&stage->scenario->faults[i], &stage->cues[i], call, witness))
            fire(stage, i, witness, caller);
    strikes_hear(stage, caller, witness);
    arm(stage, clock_ms());
}

void cues_tick(struct stage *stage, uint64_t now_ms) {
    if (!stage->first_commit_ms && stage->board->commits)
        stage->first_commit_ms = now_ms;
    /* After the last commit there is no training left to disturb. */
    bool trains = stage->run.pid && stage->board->step < stage->board->steps;
    for (size_t i = 0; trains && i < stage->scenario->fault_count; i++)
        if (stage->scenario->faults[i].at.phase == PHASE_NONE && is_due(stage, i, now_ms))
            fire(stage, i, NULL, NULL);
    strikes_tick(stage, now_ms);
    arm(stage, now_ms);
}
