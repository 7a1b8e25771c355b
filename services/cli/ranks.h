/* The supervisor's handling of workers whose ranks are fixed: those of `reknit launch`, and those
 * of `reknit run` once a reducer has reported a recovery mode other than RESTART_WORKER. */
#ifndef REKNIT_CLI_RANKS_H
#define REKNIT_CLI_RANKS_H

#include "common/base/error.h"
#include "common/wire/wire.h"

struct supervisor;
struct child;

/* A restart or replacement, from the failure until its line has been printed. */
struct rank_recovery {
    bool is_unreported;
    struct child *replaced_worker; /* NULL for a restart of all ranks */
    struct error cause;
    uint64_t step;         /* the last that was committed before the failure, or 0 */
    uint64_t failed_ns;    /* by the real clock */
    uint64_t restarted_ns; /* when the last new process was started, or 0 */
    bool is_failure;       /* as opposed to a change of the world size */
};

struct ranks {
    RecoveryMode mode;
    uint64_t attempt;
    bool is_restarting;          /* the workers have been killed, and some have yet to exit */
    bool follows_replacement;    /* this restart recovers from the same failure as that did */
    bool is_resizing;            /* the job has begun this restart to change its world size */
    uint64_t restart_count;      /* restarts and replacements after failures */
    unsigned unproductive_count; /* failures in a row at no later step than the one before */
    uint64_t last_failure_step;
    struct stamp start_position; /* the last commit before the workers were started */
    struct rank_recovery recovery;

    int stop_signal; /* that has been passed to the workers, or 0 */
    uint64_t stop_deadline_ms;
    uint64_t notification_deadline_ms; /* for other nodes to learn of `failure`, or 0 */
    struct error failure;              /* why the run must not end with status 0, or empty */
};

/* ranks.c */
void ranks_initialize(struct supervisor *s);
bool ranks_are_fixed(const struct supervisor *s);
size_t ranks_get_local_rank(const struct supervisor *s, const struct child *worker);
/* Only the local rank, where ranks are assigned by the first all-gather. */
uint64_t ranks_get_rank(const struct supervisor *s, const struct child *worker);
/* The worker's name, its rank if that is known, its exit status and its last error line. */
void ranks_describe_exit(const struct supervisor *s, const struct child *worker,
                         struct error *text);
void ranks_handle_progress(struct supervisor *s, const struct child *reducer,
                           const Progress *progress);
/* False if this notice of the job's would only repeat or contradict the supervisor's own lines. */
bool ranks_should_show_notice(const struct supervisor *s, const char *notice);
/* Call once an iteration, after reaping. It claims the exits that are not for deaths.c. */
void ranks_advance(struct supervisor *s);

/* rank_recovery.c: what a recovery has cost. */
/* The last step that has been committed since the workers were started, or 0. */
uint64_t recovery_get_new_step(const struct supervisor *s);
void recovery_mark_start(struct supervisor *s);
void recovery_begin(struct supervisor *s, struct child *replaced_worker);
/* Prints the recovery's line if its cost is known. */
void recovery_advance(struct supervisor *s);
/* Prints it now, if it has not been printed. */
void recovery_report(struct supervisor *s);

/* rank_shutdown.c: how such a run ends. */
/* Restarts nothing more, and ends the run with a failure. */
void ranks_fail(struct supervisor *s, const struct error *reason);
/* False if the signal is instead a request to write a checkpoint and stop. */
bool ranks_forward_signal(struct supervisor *s, int signal);
/* False while the workers alone decide when the run ends, so that ending.c must not. */
bool ranks_advance_shutdown(struct supervisor *s);
/* Call when the run is over. Turns a success into a failure if a rank has failed. */
void ranks_amend_verdict(struct supervisor *s);
/* Prints the last line of a successful run. False if the job's summary is that line. */
bool ranks_report_success(struct supervisor *s);

#endif
