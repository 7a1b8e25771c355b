/* What trainer.c shares with fixed_rank_trainer.c. */
#ifndef REKNIT_SIM_TRAINER_H
#define REKNIT_SIM_TRAINER_H

#include "tests/sim/sim.h"

/* The position of a trainer with a fixed rank in its program. */
struct rank_program {
    enum rank_phase {
        PHASE_ASSIGN_RANKS,
        PHASE_PROLOGUE,
        PHASE_AWAIT_RESTART,
        PHASE_AWAIT_SHARE,
        PHASE_BEFORE_COMMIT,
        PHASE_AWAIT_COMMIT,
        PHASE_AFTER_COMMIT,
        PHASE_CAPTURE,
        PHASE_EPILOGUE,
        PHASE_AWAIT_END,
    } phase;
    uint64_t step;                             /* of its state */
    uint32_t allgather_index, allgather_count; /* in this phase */
    bool is_in_allgather, is_interrupted, needs_share;
    bool is_replacement, has_had_share;
    bool is_captured;              /* it has every rank's per-rank state as of `step` */
    bool is_modified;              /* since then, so that REKNIT_SAVE must decline */
    const struct attempt *attempt; /* NULL before the first all-gather's result */
};

struct trainer {
    struct toy toy;
    reknit_work work;
    uint64_t seed; /* of the share */
    int gradients_given;
    bool is_wrong[PARAMETER_COUNT]; /* it was given too early, and is to be corrected */
    bool is_skipped_late;           /* the share's weight becomes 0 only after its gradients */
    bool is_scheduled, has_started, has_finished;
    uint64_t hang_us;
    struct stamp applied;
    struct rank_program program;
};

void expect_ok(reknit *job, reknit_status status);
void begin_share(reknit *job, struct trainer *trainer);
bool give_gradients(reknit *job, struct trainer *trainer);
void finish_update(reknit *job, struct trainer *trainer);
void save_extras(reknit *job, struct toy *toy);
void load_extras(reknit *job, struct toy *toy);

/* Makes one call of the library. True if the trainer must then wait for a message. */
bool fixed_rank_advance(struct process *worker);

#endif
