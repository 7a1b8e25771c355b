/* The places where a drill can stop a process. Outside a drill each is one branch, never taken.
 *
 * A drill names a folder in the environment. In it lies a board, which every process maps and which
 * says from which step on each point is armed. A process that reaches an armed point calls the
 * drill and waits for its answer, so that whatever the drill does meanwhile lands exactly there. */
#ifndef REKNIT_IO_FAULT_POINT_H
#define REKNIT_IO_FAULT_POINT_H

#include <stdatomic.h>

#include "common/base/basics.h"
#include "common/base/error.h"

#define ENV_DRILL "REKNIT_RUN_DRILL"
#define BOARD_FILE "drill-board"
#define LEDGER_FILE "ledger.jsonl"

enum point {
    /* A worker's. */
    POINT_FORWARD,  /* a share is about to be handed out */
    POINT_BACKWARD, /* a gradient has come, and `detail` buckets have left */
    POINT_REDUCE,   /* bucket `detail` has left */
    POINT_UPDATE,   /* the update is about to be handed out */
    POINT_DONATE,   /* its state is about to be copied for a joiner */
    POINT_RECEIVE,  /* it is about to load a state */
    /* A reducer's. */
    POINT_PREPARED,   /* its workers hold the result, and membership has not heard */
    POINT_CHECKPOINT, /* the file is written, and not yet in place */
    /* Membership's. */
    POINT_COMMIT, /* the line is written, and nobody has heard */
    POINT_SWAP,   /* a host has reported, and there is no plan yet */
    /* These are armed from step 0 on. */
    POINT_START,
    POINT_LISTEN, /* on port `detail` */
    POINT_DIAL,   /* port `detail`; the answer is another port to dial in its place, or 0 */
    POINT_COUNT
};

/* What a worker is asked to do to itself, as the bits of an answer. */
enum { ANSWER_ABANDON = 1, ANSWER_FLIP_BIT = 2 };

struct board {
    /* Written by the drill. */
    char channel[NAME_BYTES];
    _Atomic uint64_t armed_from_step[POINT_COUNT];
    uint64_t pace_ms;       /* that is added to every step */
    atomic_bool is_braking; /* the last steps wait, because a fault is not over */
    /* Written by the job. */
    _Atomic uint64_t step, commits; /* the last step committed, and how many commits there were */
    _Atomic uint64_t steps, workers;
};

/* The answer is one uint32_t. */
struct point_call {
    uint64_t step;
    uint32_t point, detail;
    char name[NAME_BYTES];
};

extern struct board *drill_board; /* NULL outside a drill */

/* Before any other thread reaches a point. Outside a drill it does nothing. */
bool fault_points_open(const char *process_name, struct error *error);
uint32_t fault_point_reach(enum point point, uint64_t step, uint32_t detail);

/* The drill's answer, or 0. A `step` of 0 stands for the one in progress. */
static inline uint32_t fault_point(enum point point, uint64_t step, uint32_t detail) {
    return __builtin_expect(drill_board != NULL, 0) ? fault_point_reach(point, step, detail) : 0;
}

/* Maps a folder's board, making an empty one if asked to. */
struct board *board_map(const char *folder, bool create, struct error *error);

#endif
