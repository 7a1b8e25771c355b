/* The simulation of workers.on_failure: replace. */
#ifndef REKNIT_SIM_FIXED_RANKS_H
#define REKNIT_SIM_FIXED_RANKS_H

#include "tests/sim/sim.h"

/* One result of the first all-gather. */
struct attempt {
    uint64_t id; /* a hash of the workers in that result */
    uint64_t number;
    uint32_t world_size;
    uint64_t resumed_step; /* from the trainer's own checkpoint, if it has no extras */
};

/* fixed_ranks.c: the job, and the invariants about it. */
void fixed_ranks_choose_job(struct settings *settings);
bool fixed_ranks_have_extras(void);
/* Whether the trainers' loop runs to its end, as opposed to being left with `break`. */
bool fixed_ranks_request_last_checkpoint(void);
enum {
    SALT_LAUNCH,
    SALT_ITERATION,
    SALT_MODIFIES,
    SALT_BREAKS,
    SALT_WAITS,
    SALT_COUNT = 10,   /* plus the phase */
    SALT_PAYLOAD = 100 /* times the phase, plus the all-gather's index */
};
/* A random number that all ranks and attempts agree on. */
uint64_t fixed_ranks_hash(uint64_t step, uint64_t salt);
bool fixed_ranks_is_iteration_start(uint64_t step);
/* The step of the job after which a trainer in `attempt` ends. */
uint64_t fixed_ranks_get_last_step(const struct attempt *attempt);
const struct attempt *fixed_ranks_check_assignment(const struct process *worker,
                                                   const reknit_meeting *result);
void fixed_ranks_save_own_checkpoint(const struct attempt *attempt, uint64_t step);
void fixed_ranks_check_sent(struct process *sender, const Message *message);
/* Whether a later attempt than this worker's has begun. */
bool fixed_ranks_is_superseded(const struct process *worker);
void fixed_ranks_check_resume(uint64_t lost_step_count);
void fixed_ranks_check_record(const char *event, const char *reason);
void fixed_ranks_check_commit(void);
void fixed_ranks_check_summary(uint64_t step_count);
bool fixed_ranks_is_expected_failure(const char *reason);
void fixed_ranks_check_stop(void);

/* rank_supervisor.c: one supervisor for each host, as in services/cli/ranks.c. */
void supervisor_start(uint32_t machine);
void supervisor_handle_exit(const struct process *process);
void supervisor_handle_progress(uint32_t machine, const Progress *progress);
/* The loss of a host, a rank that stays frozen, a drain or a stop. In the other fault modes, a join
 * or a stop. */
void supervisor_inject_fault(void);

#endif
