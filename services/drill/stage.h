/* Runs a job once through `reknit run`, and does a scenario's faults to it. */
#ifndef REKNIT_DRILL_STAGE_H
#define REKNIT_DRILL_STAGE_H

#include "common/command/display.h"
#include "common/command/output.h"
#include "common/command/process.h"
#include "services/drill/scenario.h"

struct production {
    const struct scenario *scenario;
    const char *const *command; /* of a worker; NULL for the built-in trainer */
    const char *directory;      /* absolute; it becomes the run directory */
    uint64_t deadline_ms;       /* on clock_ms */
    struct display *display;
};

/* One time that a fault fired. */
struct strike {
    size_t fault;          /* index in the scenario */
    double time, end_time; /* Unix seconds; the second is 0 if it had no length, or never ended */
    uint64_t step;
    char target[NAME_BYTES];
    bool is_void; /* a host that has not joined, a reload that was not applied, or a life spared */

    /* While the job runs. */
    enum { STRIKE_LASTING, STRIKE_HEALING, STRIKE_OVER } stage;
    uint64_t end_ms, lives_left;
    uint64_t healed_commits, healed_workers; /* that the job has once it is over the fault */
    struct process helper;                   /* `reknit reload` or the run that joins; or pid 0 */
};

struct performance {
    int wait_status;
    bool timed_out, left_processes;
    char last_line[LAST_LINE_BYTES]; /* that `reknit run` printed */
    struct strike *strikes;          /* in order of time; the caller frees them */
    size_t strike_count, strike_capacity;
};

/* No process is left on return. False only if the tool itself failed. */
bool stage_perform(const struct production *production, struct performance *performance,
                   struct error *error);

#endif
