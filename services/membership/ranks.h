/* Fixed ranks (workers.on_failure: replace): the job meets and steps only with all of them.
 *
 * The first all-gather of an attempt assigns the ranks, in order of worker name, and a replacement
 * takes the rank of its name. Restarting all ranks begins the next attempt. Workers report their
 * attempt and rank, so a restarted membership rebuilds this state from its first swap. */
#ifndef REKNIT_MEMBERSHIP_RANKS_H
#define REKNIT_MEMBERSHIP_RANKS_H

#include "common/base/error.h"
#include "common/model/image.h"

struct membership;

struct ranks {
    bool is_fixed;
    bool has_extras; /* the trainers can load a snapshot, so the job has checkpoints */
    uint64_t attempt;
    uint32_t world_size;          /* 0 until a worker reports the first all-gather's result */
    uint32_t required_host_count; /* in the next attempt's first all-gather; 0 before the first */
    uint64_t worker_count;        /* the value of workers.count when the ranks were assigned */

    /* In this generation. */
    bool is_complete;    /* every rank has reported, or enough workers for the first all-gather */
    bool has_all_models; /* and each has called reknit_start */
    uint64_t waiting_since_ms;  /* when it became incomplete, or 0 */
    struct error resize_reason; /* why the world size must change, or empty */

    uint64_t requested_checkpoint_step; /* by a trainer, until one has passed its audit; or 0 */
    struct stamp declined_state; /* that a trainer could not export while the job was quiesced */
};

/* Reads the reports of a swap. False if the swap has nothing more to decide yet. */
bool ranks_survey(struct membership *m);
/* Whether the job must checkpoint and then end, or restart with another world size. */
bool ranks_must_leave_attempt(const struct membership *m);
/* Whether a step may be taken to reach a state that the trainers can export. */
bool ranks_can_step(const struct membership *m);
/* False under a plan that lacks a rank, unless all ranks have called reknit_finish. */
bool ranks_can_allgather(const struct membership *m);
/* Whether a rank has been missing for less than a lease, as while its reducer is replaced. */
bool ranks_may_reconnect(const struct membership *m);
/* Whether a trainer has requested a checkpoint of the state after `step`, or of an earlier one. */
bool ranks_is_checkpoint_requested(const struct membership *m, uint64_t step);
/* Begins the next attempt: supervisors restart all ranks, which resume from a checkpoint. */
void ranks_restart(struct membership *m, const char *reason);

#endif
