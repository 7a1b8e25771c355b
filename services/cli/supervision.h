/* The state that the parts of the supervisor share.
 *
 * The loop's callbacks only take note. Then each turn advances the clock, reads the lifelines,
 * reaps, decides about deaths and the end, and starts what is due, in that order, so that no
 * decision is made while something that bears on it is waiting to be read. */
#ifndef REKNIT_CLI_SUPERVISION_H
#define REKNIT_CLI_SUPERVISION_H

#include "common/command/display.h"
#include "common/command/output.h"
#include "common/command/process.h"
#include "common/command/run_directory.h"
#include "common/io/channel.h"
#include "common/io/loop.h"
#include "services/cli/echo.h"
#include "services/cli/fork_server.h"
#include "services/cli/hangup.h"
#include "services/cli/launch_output.h"
#include "services/cli/ranks.h"
#include "services/cli/supervisor.h"

/* The services come first. A reloader is `reknit reload`, run for a SIGHUP. */
enum role { ROLE_MEMBERSHIP, ROLE_BUFFERS, ROLE_REDUCER, ROLE_WORKER, ROLE_RELOADER, ROLE_COUNT };

enum child_state {
    CHILD_IDLE, /* nothing runs, and nothing will */
    CHILD_DUE,  /* to be started at `due_ms` */
    CHILD_RUNNING,
    CHILD_EXITED /* reaped; what that means is not decided yet */
};

/* How far the job has been seen to come. The counts only rise. */
struct headway {
    uint64_t commits; /* times that the step was seen to rise */
    uint64_t highest_step;
};

/* One process of a child, from its start to its end. */
struct life {
    struct process process;
    uint64_t started_ms, exited_ms;
    struct headway at_start, at_exit;
    int wait_status;
    bool doomed;      /* the supervisor has killed it, and has said why if that matters */
    bool asked_to_go; /* with SIGTERM */
    uint64_t asked_ms;
    uint64_t group_deadline_ms; /* nonzero if its process group is outliving the leader */
    struct error rejection;     /* why the job rejected this worker, or empty */
    struct output output;

    /* Of a worker. */
    struct output standard_output; /* where that is not its log, under `reknit launch` */
    bool has_external_log;         /* its log is a file of --redirects or --tee */
    uint64_t exit_index;           /* orders the exits */
    bool is_exit_claimed;          /* by ranks.c, so deaths.c does not consider it */
    bool is_unresponsive, needs_replacement;

    struct channel *lifeline; /* of a service */
    struct watch *watch;
    bool readable, heard;
    uint64_t heard_ms;           /* its last message */
    uint64_t storage_blocked_ms; /* as in its last Progress */
    uint64_t overdue_ms;         /* when its silence will count as a freeze */
};

/* A place that one process after another fills. */
struct child {
    enum role role;
    char name[NAME_BYTES];
    struct host *host; /* of a reducer or a worker */
    unsigned ordinal;  /* of a worker */
    bool wanted;

    enum child_state state;
    uint64_t due_ms;
    struct life life;

    bool founder;         /* its process is one that the run began with */
    unsigned lives;       /* of a worker, so far */
    unsigned short_lives; /* in a row; sets the pause before the next */
    unsigned fruitless;   /* lives in a row in which the job got nowhere */
    bool failure_shown;
    bool is_listed_unresponsive; /* in its reducer's last Progress */

    End *end; /* the first that this service sent, or NULL */
    uint64_t end_ms;
};

struct host {
    char label[NAME_BYTES]; /* the part that its names share */
    char channel[NAME_BYTES];
    struct child *reducer;
    struct child **workers;
    size_t worker_count, worker_capacity;
    bool has_attached_worker; /* by its reducer's last Progress */
    uint64_t attached_ms;     /* since when */
};

struct verdict {
    bool reached;
    Outcome outcome;
    enum exit_status status;
    struct error reason;
};

struct watching {
    uint64_t loaded, seen; /* fingerprints of the job file */
    uint64_t next_ms;
};

struct descriptor_monitor {
    uint64_t next_poll_ms;
    uint64_t exhausted_since_ms; /* 0 while every service has free descriptors */
};

struct supervisor {
    const struct launch *launch;
    struct settings settings;
    char *settings_text;
    bool job_settings_known; /* a host that joins learns them from its first Reload */
    bool in_job; /* a host that joins has been in a plan, and may have something to hand over */
    char programs[ROLE_COUNT][PATH_MAX];
    struct run_directory directory;
    char listen_address[ADDRESS_BYTES], dial_address[ADDRESS_BYTES];
    int reservation;            /* of membership's port, or -1 */
    struct address own_address; /* from which a run that joins reaches membership */
    uint64_t unreachable_ms; /* since when there is no way to membership, by the real clock; or 0 */
    uint64_t answered_ms;    /* when a buffers service that runs alone last heard from membership */

    struct loop *loop;
    struct display display;
    struct echo echo;
    struct launch_output launch_output;
    /* Counts only the time in which the supervisor was able to listen. */
    uint64_t now_ms;
    uint64_t wake_ms; /* the earliest deadline that this turn has come across */

    struct child **children;
    size_t child_count, child_capacity;
    struct child *membership, *reloader; /* NULL in a run that joins */
    struct child *buffers;               /* likewise, unless it is all that the run is for */
    struct host *hosts;
    size_t host_count, workers_per_host;
    unsigned next_ordinal;
    bool processes_changed;
    uint64_t exit_count;
    struct ranks ranks;
    struct fork_server fork_server;

    uint64_t step, headway_ms;
    struct headway headway;
    uint32_t job_workers, untold_hosts;
    bool contacted;       /* by any local worker, ever */
    struct error refusal; /* how the last worker that was turned away ended, or empty */
    struct error crash;   /* how a founder that crashed since the last commit ended, or empty */
    uint64_t loss_step;   /* as in Progress; that worker may exit much later */
    struct error epilogue_loss; /* as in Progress */

    uint64_t highest_committed_step; /* by this run, unlike headway.highest_step */
    struct descriptor_monitor descriptor_monitor;
    struct hangup_filter hangup_filter;
    uint64_t next_request_poll_ms;
    bool is_stop_requested; /* by a signal or by `reknit stop` */

    struct watching watching;
    bool reload_wanted;
    bool stopping;
    uint64_t stop_asked_ms, stop_grace_ms;
    uint64_t unsafe_ms; /* in a stop: when the job was last seen to need this run */
    struct verdict verdict;
    bool is_force_stopped; /* by a second Ctrl-C */
    bool is_stop_blocked;  /* by storage, so an emergency checkpoint completes the stop */
    uint64_t emergency_checkpoint_step; /* or 0 */
    bool over;
};

static inline bool is_service(const struct child *child) {
    return child->role < ROLE_WORKER;
}

/* True once the time has come. Until then, it makes the loop wake for it. */
static inline bool deadline_passed(struct supervisor *s, uint64_t deadline_ms) {
    if (s->now_ms >= deadline_ms)
        return true;
    s->wake_ms = MIN(s->wake_ms, deadline_ms);
    return false;
}

/* setup.c: all that can be refused before a process starts. */
enum exit_status setup_run(struct supervisor *s, struct error *error);

/* children.c: who there is. */
void children_create(struct supervisor *s);
void children_free(struct supervisor *s);
/* Adds or retires workers until each host has this many. */
void children_resize(struct supervisor *s, size_t workers_per_host);
/* Starts it, or, if it is on its way out, replaces it when it has gone. Returns it. */
struct child *child_want(struct child *child);
/* It will not be started again. What runs of it is left alone. */
void child_retire(struct child *child);
void child_kill(struct child *child);
/* Sends SIGTERM, once a life. */
void child_ask_to_go(struct supervisor *s, struct child *child);
/* True if none of its workers runs, or is about to. */
bool host_is_empty(const struct host *host);
/* Writes the list that `reknit status` shows. */
void children_publish(struct supervisor *s);

/* starting.c */
/* False, having put it off, while it has to wait for membership's name or a route to there, or
 * for the fork server. */
bool child_can_start(struct supervisor *s, struct child *child);
bool child_start(struct supervisor *s, struct child *child, struct error *error);
bool start_fork_server(struct supervisor *s, int socket, struct error *error);

/* lifelines.c: what the services say, and their silence. */
void lifeline_open(struct supervisor *s, struct child *child, int descriptor);
void lifeline_read(struct supervisor *s, struct child *child);
void lifeline_close(struct child *child);
void lifeline_check_silence(struct supervisor *s, struct child *child);
void note_step(struct supervisor *s, uint64_t step);

/* survivors.c */
void survivors_send(const struct host *host);

/* watching.c */
void watching_advance(struct supervisor *s);

/* descriptor_limit.c */
void descriptor_limit_poll(struct supervisor *s);

/* deaths.c: whether and when a process is replaced. */
void deaths_reap(struct supervisor *s);
/* As opposed to being killed or drained from outside. */
bool crashed(const struct life *life);
/* Its name and its fate, and if asked the last line that it wrote. */
void describe_exit(const struct child *child, bool with_log, struct error *text);
void deaths_record_rejection(struct supervisor *s, const WorkerRejection *rejection);
/* The number of failures in a row, with no progress, that are retried. */
unsigned deaths_get_retry_limit(const struct supervisor *s);
uint64_t deaths_get_backoff_ms(unsigned failure_count);
/* True if the exit shows that COMMAND cannot work here, so that trying again is no use. */
bool deaths_is_fatal(const struct supervisor *s, const struct child *worker);
/* True until its reducer has sent a message that is newer than its exit. */
bool deaths_may_news_follow(const struct child *worker);
void death_consider(struct supervisor *s, struct child *child);
void death_before_start(struct supervisor *s, struct child *child, const struct error *error);

/* emergency_checkpoint.c */
/* True if the host has failed, and its workers must stay alive until the end of the run. */
bool emergency_is_pending(const struct supervisor *s, const struct host *host);
/* Call during a stop. Ends the run if storage is blocked and local workers hold the state. */
void emergency_check_blocked_stop(struct supervisor *s);
/* Call once the run is over, before its processes are killed. It amends the verdict's reason. */
void emergency_save_checkpoint(struct supervisor *s);
/* Runs the loop once. False at the deadline, which is by clock_ms, and after a forced stop. */
bool emergency_poll_until(struct supervisor *s, uint64_t deadline_ms);

/* ending.c: when the run is over, and what it comes to. */
void ending_advance(struct supervisor *s);
/* True once no new worker could be of use on this host. */
bool host_is_ending(const struct supervisor *s, const struct host *host);
/* True once every service that has to send End has. */
bool services_have_ended(const struct supervisor *s);
/* Asks the job to checkpoint and stop, or this host to drain. Once that is done, the workers have
 * at most `grace_ms` to exit. */
void ending_request_stop(struct supervisor *s, uint64_t grace_ms);
/* Call once every process has exited. Fails a stop that left committed steps in no checkpoint. */
void ending_count_lost_steps(struct supervisor *s);
/* Ends the run at once, as the service said. */
void ending_accept(struct supervisor *s, const End *end);
/* Ends the run at once. The first reason that is given stands. */
void ending_abort(struct supervisor *s, enum exit_status status, const struct error *reason);
/* The same, but lets the workers that are left save their state first. */
void ending_give_up(struct supervisor *s, enum exit_status status, const struct error *reason);

#endif
