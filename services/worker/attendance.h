/* A worker's side of meetings: where its trainer is in its program, what it brings to the meeting
 * that it waits at, and how it answers the calls of others. Part of the core, under the same lock.
 */
#ifndef REKNIT_WORKER_ATTENDANCE_H
#define REKNIT_WORKER_ATTENDANCE_H

#include "common/base/block.h"
#include "common/base/error.h"
#include "common/model/occasion.h"
#include "services/worker/reknit.h"

struct attendance_setup {
    void *context;
    void (*send)(void *context, const Message *message, struct block *image);
    uint64_t id;
    const char *name; /* borrowed */
};

struct attendance *attendance_new(const struct attendance_setup *setup);
void attendance_free(struct attendance *attendance);

/* ---- What happens to the worker */

/* With fixed ranks, results are in order of name alone, so a replacement keeps its position. */
void attendance_set_fixed_ranks(struct attendance *attendance, bool has_fixed_ranks);

/* It has reported in this generation; or, with 0, is cut off. */
void attendance_link(struct attendance *attendance, uint64_t generation);
/* A joiner is absent from everything before the step after `start_step`, and misses what its
 * trainer meets until it has caught up. */
void attendance_plan(struct attendance *attendance, bool is_joiner, uint64_t start_step);
void attendance_caught_up(struct attendance *attendance);
/* No plan will come any more, so only the epilogue's meetings are held. */
void attendance_adjourn(struct attendance *attendance, uint64_t last_step);
/* A call or minutes, of the linked generation. */
void attendance_receive(struct attendance *attendance, const Message *message);

/* ---- What its trainer does */

void attendance_move(struct attendance *attendance, uint64_t step, Stage stage);
/* Takes the motion, a wire_copy that holds all its data. Whose and when it is are filled in. */
void attendance_bring(struct attendance *attendance, Motion *motion, bool is_passing);
bool attendance_is_waiting(const struct attendance *attendance);
bool attendance_finishes(const struct attendance *attendance);
/* Of the last meeting, once it is over. False if the workers came for different purposes. */
bool attendance_outcome(const struct attendance *attendance, reknit_meeting *meeting,
                        struct error *error);

/* Whether others wait for the trainer at a meeting in the step that it is in. */
bool attendance_is_called(const struct attendance *attendance);
/* Tells them that it will not come. */
void attendance_decline(struct attendance *attendance);

/* Sets the world size, and the rank of this worker's name, from the first all-gather's result. */
void attendance_get_rank(const struct attendance *attendance, FixedRank *fixed_rank);

/* Fills in what a report says of meetings, which is borrowed. */
void attendance_report(const struct attendance *attendance, Report *report);

#endif
