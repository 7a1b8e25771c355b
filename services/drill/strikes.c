#include <dirent.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/io/checkpoint_files.h"
#include "common/io/clock.h"
#include "common/io/files.h"
#include "services/drill/backstage.h"

/* After this many, the board's count of workers is from after the fault. */
enum { SETTLING_COMMITS = 3 };

static const struct fault *fault_of(const struct stage *stage, const struct strike *strike) {
    return &stage->scenario->faults[strike->fault];
}

static size_t number_of(const struct stage *stage, const struct strike *strike) {
    return (size_t)(strike - stage->performance->strikes) + 1;
}

/* Its path, for the caller to free; or NULL. */
static char *newest_checkpoint(const struct stage *stage) {
    char *folder = file_path(stage->production->directory, CHECKPOINT_FOLDER);
    uint64_t newest = 0, step;
    DIR *listing = opendir(folder);
    for (const struct dirent *entry; listing && (entry = readdir(listing));)
        if (checkpoint_name_step(entry->d_name, &step))
            newest = MAX(newest, step);
    if (listing)
        closedir(listing);
    char *path = newest ? checkpoint_path(folder, newest) : NULL;
    free(folder);
    return path;
}

static struct hindrance hindrance_of(const struct fault *fault, const struct actor *victim) {
    struct hindrance hindrance = {.direction = fault->direction,
                                  .delay_ms = fault->by_ms,
                                  .end_ms = clock_ms() + fault->for_ms};
    SET_TEXT(hindrance.process, victim->name);
    SET_TEXT(hindrance.peer, fault->peer);
    return hindrance;
}

/* ---- Aiming */

/* Where a role leaves the choice, it falls on the witness or its host, and then on the oldest. */
static struct actor *choose_victim(const struct stage *stage, const struct fault *fault,
                                   struct actor *witness) {
    char process[NAME_BYTES];
    enum target_role role = target_parse(fault->target, process);
    if (action_is_inward(fault->action) || role == TARGET_DONOR || role == TARGET_JOINER)
        return witness && !witness->is_down ? witness : NULL;
    role = role == TARGET_HOST ? TARGET_REDUCER : role;
    struct actor *nearest = NULL;
    if (witness && !*process)
        nearest = cast_pick(&stage->cast, role,
                            role == TARGET_REDUCER ? witness->host : witness->name, fault->peer);
    return nearest ? nearest : cast_pick(&stage->cast, role, process, fault->peer);
}

bool strike_aim(const struct stage *stage, const struct fault *fault, struct actor *witness,
                struct actor **victim) {
    if (fault->action == ACTION_TEAR_CHECKPOINT) {
        char *path = newest_checkpoint(stage);
        bool exists = path;
        free(path);
        return exists;
    }
    if (!*fault->target)
        return true;
    *victim = choose_victim(stage, fault, witness);
    if (!*victim || !action_is_on_links(fault->action))
        return *victim;
    const struct hindrance hindrance = hindrance_of(fault, *victim);
    return relay_has_link(stage->relay, &hindrance);
}

/* ---- Striking */

static void signal_target(struct stage *stage, const struct strike *strike,
                          const struct actor *victim, int signal) {
    char unused[NAME_BYTES];
    bool whole_host = target_parse(fault_of(stage, strike)->target, unused) == TARGET_HOST;
    for (size_t i = 0; i < stage->cast.count; i++) {
        struct actor *actor = &stage->cast.actors[i];
        if (actor != victim && !(whole_host && strcmp(actor->host, victim->name) == 0))
            continue;
        actor_signal(actor, signal);
        actor->struck_by = number_of(stage, strike);
    }
}

static void tear_newest_checkpoint(struct stage *stage, struct strike *strike) {
    char *path = newest_checkpoint(stage);
    struct stat status;
    strike->is_void = !path || stat(path, &status) != 0 || truncate(path, status.st_size / 2) != 0;
    free(path);
}

/* The job is no longer to get back to the size that it had. */
static void forget_sizes(struct performance *performance) {
    for (size_t i = 0; i < performance->strike_count; i++)
        performance->strikes[i].healed_workers = 0;
}

static void act_on_job(struct stage *stage, struct strike *strike, const struct fault *fault) {
    if (fault->action == ACTION_JOIN || fault->action == ACTION_RELOAD) {
        strike->is_void = true;
        strike->end_ms = UINT64_MAX;
    }
    if (fault->action == ACTION_JOIN) {
        stage_start_joiner(stage, &strike->helper);
        return;
    }
    forget_sizes(stage->performance);
    if (fault->action == ACTION_RELOAD) {
        stage_start_reload(stage, &strike->helper, fault->set);
        return;
    }
    stage_kill_everything(stage);
    if (fault->action == ACTION_TEAR_CHECKPOINT)
        tear_newest_checkpoint(stage, strike);
    stage_start_run(stage);
}

static void act_on_process(struct stage *stage, struct strike *strike, const struct fault *fault,
                           struct actor *victim) {
    const struct hindrance hindrance = hindrance_of(fault, victim);
    switch (fault->action) {
    case ACTION_TERMINATE:
        signal_target(stage, strike, victim, SIGTERM);
        break;
    case ACTION_FREEZE:
        signal_target(stage, strike, victim, SIGSTOP);
        break;
    case ACTION_LEAVE:
        actor_signal(victim, SIGTERM);
        forget_sizes(stage->performance);
        break;
    case ACTION_PARTITION:
    case ACTION_DELAY:
        relay_hinder(stage->relay, &hindrance);
        break;
    case ACTION_RESET:
        relay_reset(stage->relay, &hindrance);
        break;
    default:
        signal_target(stage, strike, victim, SIGKILL);
        break;
    }
}

/* A slowed worker is dealt with at each call. */
static void act_within(const struct strike *strike, const struct fault *fault,
                       struct caller *caller) {
    if (fault->action == ACTION_HANG)
        caller->answer_ms = MAX(caller->answer_ms, strike->end_ms);
    else if (fault->action == ACTION_ERROR)
        caller->answer |= ANSWER_ABANDON;
    else if (fault->action == ACTION_FLIP_BIT)
        caller->answer |= ANSWER_FLIP_BIT;
}

void strike_deal(struct stage *stage, size_t fault_index, struct actor *victim,
                 struct caller *caller) {
    const struct fault *fault = &stage->scenario->faults[fault_index];
    struct performance *performance = stage->performance;
    performance->strikes = reserve(performance->strikes, &performance->strike_capacity,
                                   performance->strike_count + 1, sizeof *performance->strikes);
    struct strike *strike = &performance->strikes[performance->strike_count++];
    *strike = (struct strike){
        .fault = fault_index,
        .time = clock_unix_seconds(),
        .step = caller ? caller->call.step : stage->board->step + 1,
        .end_ms = fault->lives > 1 ? UINT64_MAX : clock_ms() + fault->for_ms + fault->grace_ms,
        .lives_left = fault->lives ? fault->lives - 1 : 0,
        .is_void = fault->lives > 1,
        .healed_workers = stage->scenario->job.workers.restart ? stage->board->workers : 0,
    };
    SET_TEXT(strike->target, victim ? victim->name : "");
    if (!victim)
        act_on_job(stage, strike, fault);
    else if (caller && action_is_inward(fault->action))
        act_within(strike, fault, caller);
    else
        act_on_process(stage, strike, fault, victim);

    bool has_phase = fault->at.phase != PHASE_NONE;
    display_line(stage->production->display, "step %" PRIu64 "%s%s: %s%s%s", strike->step,
                 has_phase ? ", " : "", has_phase ? phase_names[fault->at.phase] : "",
                 action_names[fault->action], victim ? " " : "", strike->target);
}

/* ---- Lasting and healing */

static void take_effect(struct strike *strike) {
    strike->is_void = false;
    strike->end_ms = 0;
}

void strikes_hear(struct stage *stage, struct caller *caller, struct actor *actor) {
    enum point point = caller->call.point;
    for (size_t i = 0; i < stage->performance->strike_count; i++) {
        struct strike *strike = &stage->performance->strikes[i];
        const struct fault *fault = fault_of(stage, strike);
        if (strike->stage != STRIKE_LASTING)
            continue;
        bool is_victim = strcmp(strike->target, actor->name) == 0;
        if (is_victim && fault->action == ACTION_SLOW && point == POINT_FORWARD)
            caller->answer_ms = MAX(caller->answer_ms, clock_ms() + fault->by_ms);
        if (is_victim && strike->lives_left && point == POINT_START) {
            actor_signal(actor, SIGKILL);
            if (!--strike->lives_left)
                take_effect(strike);
        }
        if (fault->action == ACTION_JOIN && point == POINT_RECEIVE &&
            process_descends_from(actor->pid, strike->helper.pid))
            take_effect(strike);
    }
}

void strikes_note_exit(struct stage *stage, pid_t pid, int wait_status) {
    for (size_t i = 0; i < stage->performance->strike_count; i++) {
        struct strike *strike = &stage->performance->strikes[i];
        if (strike->helper.pid != pid)
            continue;
        process_release(&strike->helper);
        strike->helper.pid = 0;
        strike->end_ms = 0;
        if (fault_of(stage, strike)->action == ACTION_RELOAD && wait_status == 0)
            take_effect(strike);
    }
}

static bool victims_have_gone(const struct stage *stage, const struct strike *strike) {
    for (size_t i = 0; i < stage->cast.count; i++)
        if (stage->cast.actors[i].struck_by == number_of(stage, strike) &&
            actor_is_alive(&stage->cast.actors[i]))
            return false;
    return true;
}

static void end_strike(struct stage *stage, struct strike *strike) {
    const struct fault *fault = fault_of(stage, strike);
    for (size_t i = 0; i < stage->cast.count; i++)
        if (stage->cast.actors[i].struck_by == number_of(stage, strike))
            actor_signal(&stage->cast.actors[i],
                         fault->action == ACTION_FREEZE ? SIGCONT : SIGKILL);
    if (fault->for_ms || fault->grace_ms || fault->lives)
        strike->end_time = clock_unix_seconds();
    strike->stage = STRIKE_HEALING;
    strike->healed_commits = stage->board->commits + SETTLING_COMMITS;
}

void strikes_tick(struct stage *stage, uint64_t now_ms) {
    for (size_t i = 0; i < stage->performance->strike_count; i++) {
        struct strike *strike = &stage->performance->strikes[i];
        if (strike->stage == STRIKE_LASTING &&
            (now_ms >= strike->end_ms ||
             (fault_of(stage, strike)->grace_ms && victims_have_gone(stage, strike))))
            end_strike(stage, strike);
        if (strike->stage == STRIKE_HEALING && stage->board->commits >= strike->healed_commits &&
            stage->board->workers >= strike->healed_workers)
            strike->stage = STRIKE_OVER;
    }
}
