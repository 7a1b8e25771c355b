/* What a drill file says. docs/drills.md describes every key. */
#ifndef REKNIT_DRILL_SCENARIO_H
#define REKNIT_DRILL_SCENARIO_H

#include <stdio.h>

#include "common/settings/settings.h"

enum { MAX_FAULTS = 256, MAX_FLOORS = 16, SCENARIO_TEXT_BYTES = 256 };

#define UNLIMITED UINT64_MAX

enum phase {
    PHASE_NONE = -1, /* whenever its time comes */
    PHASE_FORWARD,
    PHASE_BACKWARD,
    PHASE_REDUCE,
    PHASE_PREPARED,
    PHASE_COMMIT,
    PHASE_UPDATE,
    PHASE_SWAP,
    PHASE_TRANSFER,
    PHASE_CHECKPOINT,
};

enum action {
    ACTION_NONE = -1,
    ACTION_KILL,
    ACTION_TERMINATE,
    ACTION_FREEZE,
    ACTION_CRASH_LOOP,
    ACTION_HANG,
    ACTION_SLOW,
    ACTION_ERROR,
    ACTION_FLIP_BIT,
    ACTION_PARTITION,
    ACTION_DELAY,
    ACTION_RESET,
    ACTION_LEAVE,
    ACTION_JOIN,
    ACTION_RELOAD,
    ACTION_KILL_ALL,
    ACTION_TEAR_CHECKPOINT,
};

enum target_role {
    TARGET_NONE = -1,
    TARGET_WORKER,
    TARGET_REDUCER,
    TARGET_HOST, /* a reducer and its workers */
    TARGET_BUFFERS,
    TARGET_MEMBERSHIP,
    TARGET_DONOR,
    TARGET_JOINER,
};

enum direction { DIRECTION_BOTH, DIRECTION_IN, DIRECTION_OUT };

/* Each ends with NULL. */
extern const char *const phase_names[], *const action_names[], *const target_names[];

/* Every condition that is not 0 must hold. */
struct trigger {
    uint64_t step, bucket;
    uint64_t time_ms; /* after the first commit, or after the fault that `during` names */
    uint64_t every_steps, every_ms;
    uint64_t during; /* a fault's number, from 1 */
    int phase;
};

struct fault {
    struct trigger at;
    int action, direction;
    char target[NAME_BYTES], peer[NAME_BYTES];
    uint64_t for_ms, by_ms, grace_ms, lives, times;
    char set[SCENARIO_TEXT_BYTES];
};

struct expectations {
    uint64_t recovery_ms, steps_lost; /* or UNLIMITED */
    double goodput;
    char stop[SCENARIO_TEXT_BYTES]; /* a part of the reason, if the job is to stop */
    size_t floor_count;
    struct metric_floor {
        char name[NAME_BYTES];
        double least;
    } floors[MAX_FLOORS];
};

struct campaign {
    uint64_t seed, budget_ms, rounds; /* a budget of 0 means that there is none to run */
};

/* A plain value: it may be copied, and owns nothing. */
struct scenario {
    char name[SCENARIO_TEXT_BYTES];
    uint64_t deadline_ms, pace_ms;
    struct settings job;
    size_t fault_count;
    struct fault faults[MAX_FAULTS];
    struct expectations expect;
    struct campaign random;
};

/* The overrides are for the job. An error names the file, the line and the key. */
bool scenario_load(struct scenario *scenario, const char *path, const char *const *overrides,
                   size_t override_count, struct error *error);
/* As a drill file that needs no other. The caller frees it. */
char *scenario_dump(const struct scenario *scenario);

/* With no trigger, action or target. */
extern const struct fault BLANK_FAULT;

/* Checks that the parts of the `number`th fault go together, and fills in its defaults. On failure
 * `*key` is the part to blame. */
bool fault_settle(struct fault *fault, size_t number, const struct settings *job, const char **key,
                  struct error *error);
/* The role that a target stands for, and the name of its process, which is empty if any will do. */
enum target_role target_parse(const char *target, char process[NAME_BYTES]);

static inline bool fault_repeats(const struct fault *fault) {
    return fault->at.every_steps || fault->at.every_ms;
}

/* It happens inside a worker's library. */
static inline bool action_is_inward(enum action action) {
    return action >= ACTION_HANG && action <= ACTION_FLIP_BIT;
}

static inline bool action_is_on_links(enum action action) {
    return action >= ACTION_PARTITION && action <= ACTION_RESET;
}

#endif
