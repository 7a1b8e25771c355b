/* Which triggers, actions, targets and options go together. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/settings/scalars.h"
#include "services/drill/scenario.h"

enum { USUAL_GRACE_MS = 10000, USUAL_LIVES = 3 };

const char *const phase_names[] = {"forward", "backward", "reduce",   "prepared",   "commit",
                                   "update",  "swap",     "transfer", "checkpoint", NULL};
const char *const action_names[] = {
    "kill",  "terminate", "freeze",    "crash_loop",      "hang",  "slow",
    "error", "flip_bit",  "partition", "delay",           "reset", "leave",
    "join",  "reload",    "kill_all",  "tear_checkpoint", NULL};
const char *const target_names[] = {"worker",     "reducer", "host",   "buffers",
                                    "membership", "donor",   "joiner", NULL};

#define BIT(number) (1U << (number))
#define WORKERS (BIT(TARGET_WORKER) | BIT(TARGET_DONOR) | BIT(TARGET_JOINER))
#define HOSTS (BIT(TARGET_REDUCER) | BIT(TARGET_HOST))
#define SERVICES (HOSTS | BIT(TARGET_BUFFERS) | BIT(TARGET_MEMBERSHIP))
#define WORKER_PHASES                                                                              \
    (BIT(PHASE_FORWARD) | BIT(PHASE_BACKWARD) | BIT(PHASE_REDUCE) | BIT(PHASE_UPDATE) |            \
     BIT(PHASE_TRANSFER))

enum option { FOR, BY, SET, GRACE, LIVES, PEER, DIRECTION };
/* These have no default. */
#define REQUIRED_OPTIONS (BIT(FOR) | BIT(BY) | BIT(SET))

/* As bits. With no phases any will do; otherwise the first is the default. */
static const struct rule {
    unsigned targets, options, phases;
} rules[] = {
    [ACTION_KILL] = {WORKERS | SERVICES, 0, 0},
    [ACTION_TERMINATE] = {WORKERS | SERVICES, BIT(GRACE), 0},
    [ACTION_FREEZE] = {WORKERS | SERVICES, BIT(FOR), 0},
    [ACTION_CRASH_LOOP] = {(WORKERS | SERVICES) & ~BIT(TARGET_HOST), BIT(LIVES), 0},
    [ACTION_HANG] = {WORKERS, BIT(FOR), WORKER_PHASES},
    [ACTION_SLOW] = {BIT(TARGET_WORKER), BIT(FOR) | BIT(BY), BIT(PHASE_FORWARD)},
    [ACTION_ERROR] = {BIT(TARGET_WORKER), 0, BIT(PHASE_BACKWARD)},
    [ACTION_FLIP_BIT] = {BIT(TARGET_WORKER), 0, BIT(PHASE_FORWARD) | BIT(PHASE_UPDATE)},
    [ACTION_PARTITION] = {SERVICES, BIT(FOR) | BIT(PEER) | BIT(DIRECTION), 0},
    [ACTION_DELAY] = {SERVICES, BIT(FOR) | BIT(BY) | BIT(PEER) | BIT(DIRECTION), 0},
    [ACTION_RESET] = {SERVICES, BIT(PEER), 0},
    [ACTION_LEAVE] = {HOSTS, 0, 0},
    [ACTION_JOIN] = {0, 0, 0},
    [ACTION_RELOAD] = {0, BIT(SET), 0},
    [ACTION_KILL_ALL] = {0, 0, 0},
    [ACTION_TEAR_CHECKPOINT] = {0, 0, 0},
};

/* A reload of any other would change the bits, and the reference would not follow. */
static const char *const reloadable[] = {"workers.count",
                                         "workers.crash_limit",
                                         "membership.lease",
                                         "membership.stall",
                                         "checkpoint.every",
                                         "checkpoint.interval",
                                         "checkpoint.keep",
                                         "reducer.budget",
                                         "reducer.bucket_size",
                                         "reducer.chunk_size",
                                         NULL};

static void append_names(struct error *error, const char *const *names, unsigned chosen) {
    const char *separator = " ";
    for (unsigned i = 0; names[i]; i++)
        if (chosen & BIT(i)) {
            text_append(error->text, sizeof error->text, "%s%s", separator, names[i]);
            separator = ", ";
        }
}

enum target_role target_parse(const char *target, char process[NAME_BYTES]) {
    *process = '\0';
    for (int role = 0; target_names[role]; role++) {
        size_t length = strlen(target_names[role]);
        if (strncmp(target, target_names[role], length) != 0)
            continue;
        if (target[length])
            snprintf(process, NAME_BYTES, "%s%s",
                     role == TARGET_REDUCER ? "host" : target_names[role], target + length);
        return role;
    }
    return TARGET_NONE;
}

/* The name is spelled again from its numbers, so that no other spelling of them passes. */
static bool job_has_process(const struct settings *job, const char *process) {
    char name[NAME_BYTES], *rest;
    uint64_t host = strtoull(process + strcspn(process, "0123456789"), &rest, 10);
    uint64_t worker = *rest ? strtoull(rest + 1, NULL, 10) : 0;
    if (*rest)
        snprintf(name, sizeof name, "worker-%" PRIu64 "-%" PRIu64, host, worker);
    else
        snprintf(name, sizeof name, "host-%" PRIu64, host);
    return strcmp(name, process) == 0 && host < job->hosts &&
           (!*rest || worker < job->workers.count);
}

static bool check_target(const struct fault *fault, const struct settings *job,
                         struct error *error) {
    unsigned roles = rules[fault->action].targets;
    const char *action = action_names[fault->action];
    if (!roles)
        return !*fault->target || fail(error, "%s takes none", action);
    char process[NAME_BYTES];
    enum target_role role = target_parse(fault->target, process);
    if (role != TARGET_NONE && roles & BIT(role) && (!*process || job_has_process(job, process)))
        return true;
    error_set(error, "\"%s\" is not one for %s, which takes", scalar_excerpt(fault->target).text,
              action);
    append_names(error, target_names, roles);
    if (roles & BIT(TARGET_WORKER) && job->workers.count)
        text_append(error->text, sizeof error->text, ", worker-0-0 to worker-%" PRIu64 "-%" PRIu64,
                    job->hosts - 1, job->workers.count - 1);
    if (roles & HOSTS)
        text_append(error->text, sizeof error->text, ", host-N or reducer-N with N up to %" PRIu64,
                    job->hosts - 1);
    return false;
}

static bool check_peer(const char *peer, const struct settings *job, struct error *error) {
    return !*peer || strcmp(peer, "membership") == 0 || strcmp(peer, "buffers") == 0 ||
           (*peer == 'h' && job_has_process(job, peer)) ||
           fail(error, "\"%s\" is not membership, buffers, or host-N with N up to %" PRIu64,
                scalar_excerpt(peer).text, job->hosts - 1);
}

static bool check_reload(const char *assignment, const struct settings *job, struct error *error) {
    bool is_reloadable = false;
    for (const char *const *key = reloadable; *key; key++)
        is_reloadable |=
            strncmp(assignment, *key, strlen(*key)) == 0 && assignment[strlen(*key)] == '=';
    if (!is_reloadable) {
        error_set(error, "expected KEY=VALUE, with a key that leaves the bits as they are:");
        append_names(error, reloadable, ~0U);
        return false;
    }
    char *text = settings_dump(job);
    struct settings reloaded;
    const struct settings_sources sources = {.file_text = text,
                                             .file_bytes = strlen(text),
                                             .overrides = &assignment,
                                             .override_count = 1};
    bool valid = settings_resolve(&reloaded, &sources, error);
    free(text);
    return valid;
}

static bool settle_options(struct fault *fault, const char **key, struct error *error) {
    const struct {
        const char *key;
        bool is_given;
    } options[] = {
        [FOR] = {"for", fault->for_ms},
        [BY] = {"by", fault->by_ms},
        [SET] = {"set", *fault->set},
        [GRACE] = {"grace", fault->grace_ms},
        [LIVES] = {"lives", fault->lives},
        [PEER] = {"peer", *fault->peer},
        [DIRECTION] = {"direction", fault->direction},
    };
    unsigned taken = rules[fault->action].options;
    for (unsigned i = 0; i < COUNT_OF(options); i++) {
        *key = options[i].key;
        if (options[i].is_given && !(taken & BIT(i)))
            return fail(error, "%s has no use for it", action_names[fault->action]);
        if (!options[i].is_given && taken & REQUIRED_OPTIONS & BIT(i))
            return fail(error, "%s needs it", action_names[fault->action]);
    }
    if (taken & BIT(GRACE) && !fault->grace_ms)
        fault->grace_ms = USUAL_GRACE_MS;
    if (taken & BIT(LIVES) && !fault->lives)
        fault->lives = USUAL_LIVES;
    *key = "times";
    return !fault->times || fault_repeats(fault) || fail(error, "it goes with `every`");
}

static enum phase usual_phase(const struct fault *fault, unsigned phases) {
    const struct trigger *at = &fault->at;
    if (phases)
        return __builtin_ctz(phases);
    if (at->bucket)
        return PHASE_REDUCE;
    if (at->step || at->every_steps)
        return PHASE_FORWARD;
    return at->during && !at->time_ms && !at->every_ms ? PHASE_SWAP : PHASE_NONE;
}

static bool settle_trigger(struct fault *fault, size_t number, const struct settings *job,
                           struct error *error) {
    struct trigger *at = &fault->at;
    char process[NAME_BYTES];
    enum target_role role = target_parse(fault->target, process);
    bool in_transfer = role == TARGET_DONOR || role == TARGET_JOINER;
    unsigned phases = in_transfer ? BIT(PHASE_TRANSFER) : rules[fault->action].phases;
    if (!at->step && !at->time_ms && !at->during && !fault_repeats(fault) &&
        at->phase == PHASE_NONE)
        return fail(error, "say when, with step, phase, time, every or during");
    if (at->phase == PHASE_NONE)
        at->phase = usual_phase(fault, phases);
    if (phases && !(phases & BIT(at->phase))) {
        error_set(error, "for %s on a %s, the phase is one of:", action_names[fault->action],
                  target_names[role]);
        append_names(error, phase_names, phases);
        return false;
    }
    if (at->bucket && at->phase != PHASE_REDUCE && at->phase != PHASE_BACKWARD)
        return fail(error, "a bucket goes with the phase reduce or backward");
    if (job->steps && at->step > job->steps)
        return fail(error, "step %" PRIu64 " is after the job's last, %" PRIu64, at->step,
                    job->steps);
    return at->during < number ||
           fail(error, "during: it must be the number of an earlier fault, and this is number %zu",
                number);
}

bool fault_settle(struct fault *fault, size_t number, const struct settings *job, const char **key,
                  struct error *error) {
    *key = "do";
    if (fault->action == ACTION_NONE) {
        error_set(error, "it is missing, and is one of");
        append_names(error, action_names, ~0U);
        return false;
    }
    *key = "target";
    if (!check_target(fault, job, error) || !settle_options(fault, key, error))
        return false;
    *key = "peer";
    if (!check_peer(fault->peer, job, error))
        return false;
    *key = "set";
    if (*fault->set && !check_reload(fault->set, job, error))
        return false;
    *key = "at";
    return settle_trigger(fault, number, job, error);
}
