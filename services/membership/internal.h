/* What the parts of the membership core share. */
#ifndef REKNIT_MEMBERSHIP_INTERNAL_H
#define REKNIT_MEMBERSHIP_INTERNAL_H

#include "common/base/pace.h"
#include "services/membership/core.h"
#include "services/membership/ranks.h"

/* A reducer or a buffers service that is being heard from. */
struct peer {
    uint64_t route, heard_ms;
    Heartbeat *card;       /* who it is, and whom it cannot hear */
    bool asked;            /* for a report, in this generation */
    HostReport *report;    /* NULL until it comes */
    bool fits;             /* its fixed settings are the job's */
    uint64_t worker_count; /* the workers.count that it was started with */
    bool planned;          /* the plan names it */
    bool had_members;      /* it, or the reducer that it replaces, had workers in the last plan */
    uint32_t reconnecting_count; /* as in its last heartbeat */
    bool benched;
    bool awaited; /* its Prepared is, for this step */
    bool saving;  /* its Saved is */
};

enum phase {
    SWAPPING, /* also while every report is in and no plan can be made: the job is paused */
    RUNNING,
    RESTING, /* the plan has no step, only an audit and a checkpoint */
    ENDED,
};

/* The hashes of one state, compared as they come. */
struct audit {
    uint64_t offset, bytes;
    bool for_draft, evaluates, has_one_holder, is_declined;
    uint32_t awaited, agreeing, differing;
    uint64_t *hashes; /* the first to come */
    size_t hash_count, hash_capacity;
    uint64_t first_worker, differing_worker;
    size_t differing_piece;
};

/* A checkpoint is put in place only when it is both written and vouched for by an audit. */
struct draft {
    bool open, audited, saved;
    uint64_t keeper, opened_ms;
    struct image_label label;
};

struct checkpoint_stall {
    uint64_t start_ms;      /* 0 unless the job is waiting for a checkpoint */
    struct error reason;    /* empty until the wait has been reported */
    uint32_t failure_count; /* of writes during this wait */
    struct error last_failure;
};

struct membership {
    struct membership_ports ports;
    struct settings settings;
    uint64_t now_ms, started_ms, dropped;
    struct pace pace;

    struct peer **peers; /* by name */
    size_t peer_count, peer_capacity;

    enum phase phase;
    uint32_t tag;
    uint64_t generation, highest_number, plans;
    struct stamp position;      /* the last commit; the step in progress follows it */
    struct error boundary_swap; /* the reason for one, or empty */
    uint64_t doubt_until_ms;    /* a better state may be on its way back */
    uint64_t fault_ms;          /* when commits were last interrupted, or 0 */
    bool has_planned;
    bool is_minimum_explicit; /* the user has set workers.min */
    bool has_reported_incomplete_start;
    uint64_t loss_step; /* in progress when a worker was last lost */
    struct error pause; /* why there is no plan, as last announced */

    struct ranks ranks;
    struct {
        struct absent_host *hosts;
        size_t count, capacity;
        size_t planned_host_count; /* with workers, in the last plan */
        struct stamp position;     /* when a host was last added */
        bool is_state_awaited;     /* so that new workers must not start without those hosts */
        json_t *stored_roster;
    } absent;

    struct {
        json_t *periods;           /* [{first_step, values}], in ascending order */
        json_t *latest_values;     /* of all the job's settings, as last stored */
        json_t *planned_values;    /* of the last plan's period */
        uint64_t next_change_step; /* the first step of the period after that one, or 0 */
    } settings_log;

    Model *model;
    uint64_t model_digest;
    uint64_t data_hash; /* that workers must report, or 0 while it is unknown */
    struct schedule schedule;
    ReadyOrder *ready_order; /* NULL until backward has been seen to need one */
    char *compute[2];        /* what CPU and GPU workers must describe themselves as */

    /* The plan in force. */
    uint32_t members, hosts_awaited;
    uint64_t keeper, deputy;
    bool joiners_await_export;
    struct error export_failure; /* why they could not be served, or empty */
    bool image_was_checkpoint;   /* what its joiners were given */
    const char *path_reason;
    uint64_t roster_hash, group;
    uint32_t fruitless_groups; /* NCCL plans for this roster that have led to no commit */

    struct audit audit;
    uint64_t audit_cursor, audited_ms;
    struct draft draft;
    struct checkpoint_stall checkpoint_stall;
    uint64_t failed_checkpoint_step, retry_checkpoint_ms;
    uint64_t
        last_checkpoint_ms; /* when the last draft that was adopted or that failed was opened */
    char digest[DIGEST_TEXT_BYTES]; /* from the last whole-state audit */

    struct {
        uint64_t step;
        uint32_t deaths[MAX_SHARES];
        bool repeated;
    } crashes;

    struct {
        struct settings settings;
        uint64_t route; /* of the requester; 0 when none is waiting */
    } reload;

    bool stopping;
    bool is_state_invalid; /* diverged or not finite, so it must not be saved */
    Outcome outcome;
    struct error verdict;

    Prepared *metrics; /* the latest step's */
    Audit *evaluation;

    struct meeting *meetings;   /* that somebody is waiting at, in this generation */
    bool has_begun_epilogue;    /* unlike is_adjourned, it outlasts the start of a swap */
    struct error epilogue_loss; /* as in Progress */
    struct stamp final_state;   /* once it has been audited and saved; its step is 0 until then */
    bool is_adjourned;          /* in this generation: no plan will come */
    Motion *last_word;          /* once all trainers have come to their end */
    uint64_t scheduled_steps;   /* before that cut the schedule short */
};

/* Walks the workers of all reports. Zero all but the first field to begin. */
struct worker_cursor {
    bool with_guests;
    struct peer *host;
    Report *worker;
    size_t next_host, next_worker;
};

/* roster.c */
void roster_heartbeat(struct membership *m, uint64_t route, const Message *message);
struct peer *roster_find(const struct membership *m, uint64_t route);
struct peer *roster_buffers(const struct membership *m);
bool roster_next_worker(const struct membership *m, struct worker_cursor *cursor);
const char *roster_worker_name(const struct membership *m, uint64_t id);
bool peer_cannot_hear(const struct peer *peer, const struct peer *other);
void roster_lose(struct membership *m, struct peer *peer, const char *what_happened);
void roster_remove(struct membership *m, struct peer *peer);
void roster_confirm_lease(struct membership *m, const struct peer *peer);
void roster_renew_leases(struct membership *m);
uint64_t roster_expire_leases(struct membership *m); /* returns when the next one ends */
/* Takes the worker out of its host's report, so that this generation does without it. */
void roster_omit_worker(struct worker_cursor *cursor);
bool roster_has_reported(const struct membership *m);
/* Eldest first, and by name among those that came together. `since` is as in a Motion. */
int compare_seniority(uint64_t since, const char *name, uint64_t other_since,
                      const char *other_name);
/* Sends End, and takes the worker out of its host's report, or the host out of the roster. */
void roster_dismiss_worker(struct membership *m, struct worker_cursor *cursor, Outcome outcome,
                           const char *reason);
void roster_dismiss_host(struct membership *m, struct peer *host, Outcome outcome,
                         const char *reason);

/* swap.c */
void swap_request(struct membership *m, Urgency urgency, const char *format, ...) PRINTF_LIKE(3, 4);
void swap_take_report(struct membership *m, struct peer *host, const HostReport *report);
void swap_try_to_finish(struct membership *m);
/* Records and prints why there is no plan, unless the reason is unchanged. */
void pause_job(struct membership *m, const char *format, ...) PRINTF_LIKE(2, 3);

/* gathering.c: the absent hosts and workers that a swap waits for. */
/* Whether all the hosts and workers that the job expects at its start have reported. */
bool gathering_is_complete(const struct membership *m);
bool gathering_may_start_incomplete(const struct membership *m);
/* Reports missing hosts after workers.start_timeout, and fails the job if they never join. */
void gathering_check_start(struct membership *m);

/* winner.c: the state that a generation starts from. */
struct winner {
    struct stamp stamp;
    const Report *holder; /* a worker that has it, if any does */
    bool in_checkpoint;
};
struct winner winner_find(const struct membership *m);
bool winner_held_by(const struct winner *winner, const Report *worker);

/* absent_hosts.c: hosts of the last plan that are disconnected, and may have live workers. */
void absent_hosts_load(struct membership *m);
void absent_hosts_free(struct membership *m);
void absent_hosts_handle_loss(struct membership *m, const struct peer *peer);
void absent_hosts_handle_join(struct membership *m, struct peer *peer);
void absent_hosts_handle_plan(struct membership *m);
void absent_hosts_handle_end(struct membership *m);
/* For when all ranks restart, so that no worker's state will be used. */
void absent_hosts_forget_all(struct membership *m);
/* For when membership itself has been stalled. */
void absent_hosts_extend_deadlines(struct membership *m);
void absent_hosts_expire(struct membership *m);
/* True, and reported, while an absent worker may hold a later state than `winner`. */
bool absent_hosts_await_state(struct membership *m, const struct winner *winner);
/* True for as long as a healthy host or worker takes to reconnect after a service's death. */
bool absent_hosts_may_reconnect(const struct membership *m);
/* True while a plan would leave out a live worker of a per_worker job. */
bool absent_hosts_await_members(const struct membership *m, const struct winner *winner);

/* settings_log.c: the settings that each step had when it was first computed. */
void settings_log_load(struct membership *m);
void settings_log_free(struct membership *m);
/* Records any change, and returns the settings of the step after `position`. The caller frees it.
 */
char *settings_log_dump_for_plan(struct membership *m);
/* Requests a swap after the step in progress if the one after it had other settings. */
void settings_log_request_swap(struct membership *m);

/* admission.c */
bool admission_adopt_model(struct membership *m, const Report *example);
/* These are true if anyone went, or in the first case must wait for another plan. */
bool admission_defer_joiners(struct membership *m, const struct winner *winner);
bool admission_screen(struct membership *m, const struct winner *winner);
bool admission_release_leavers(struct membership *m);

/* strays.c */
/* Removes the workers whose all-gather results contradict the job's. Returns the winner of the
 * remaining ones. */
struct winner strays_dismiss_all(struct membership *m);

/* partition.c */
void partition_bench(struct membership *m, const struct winner *winner);

/* planner.c */
/* Makes a state the position, on record. */
void planner_move_to(struct membership *m, struct stamp start);
void planner_announce(struct membership *m, const struct winner *winner, bool rest);

/* commit.c */
void commit_await_step(struct membership *m);
void commit_take_prepared(struct membership *m, struct peer *host, const Prepared *prepared);
/* Commits the step, or ends the rest, if nothing is awaited any more. */
void commit_if_ready(struct membership *m);
/* Writes the summary and ends the job. */
void commit_finish_job(struct membership *m);

/* meetings.c */
void meetings_take_motion(struct membership *m, const Motion *motion);
void meetings_take_minutes(struct membership *m, const Minutes *minutes);
/* Concludes those that wait for nobody any more. */
void meetings_conclude(struct membership *m);
void meetings_forget(struct membership *m);
/* Whether a member has come to its end, and some have yet to answer that. */
bool meetings_await_finish(const struct membership *m);
/* Of the workers that have reported, with a model or without. */
struct turnout {
    uint32_t workers, guests;
    bool has_met; /* one of them has been to a meeting */
};
struct turnout meetings_turnout(const struct membership *m);

/* closing.c: the end of the trainers' programs. */
/* All trainers have come to their end at this meeting. */
void closing_finish(struct membership *m, const Minutes *minutes);
/* Takes that back if its state has been lost. */
void closing_reconsider(struct membership *m, const struct winner *winner);
/* True if training is over and the workers only meet from now on, which it then tells them. */
bool closing_adjourn(struct membership *m, const struct winner *winner);

/* safekeeping.c: audits and checkpoints. */
/* False with fixed ranks and no extras: such a trainer resumes from files of its own. */
bool checkpoint_is_enabled(const struct membership *m);
/* NULL if there is none, or the job uses none. */
const struct image_label *checkpoint_get_best(const struct membership *m);
bool checkpoint_holds(const struct membership *m, struct stamp stamp);
bool checkpoint_is_due(const struct membership *m, uint64_t step);
/* Whether a share of the next step has killed twice, and may kill every worker that holds this
 * state. */
bool checkpoint_must_come_first(const struct membership *m, struct stamp stamp);
bool checkpoint_in_progress(const struct membership *m);
void checkpoint_drop_draft(struct membership *m);
/* Decides what workers do with the state at `position`, and begins to wait for it. */
Order safekeeping_order(struct membership *m, bool rest, uint32_t holders);
void safekeeping_take_audit(struct membership *m, const Audit *audit);
/* That worker is in the middle of an iteration, and has neither exported nor hashed its state. */
void safekeeping_handle_decline(struct membership *m, uint64_t worker_id);
void safekeeping_take_no_image(struct membership *m, const Saved *failed);
void safekeeping_take_saved(struct membership *m, struct peer *host, const Saved *saved);

/* checkpoint_stall.c */
void checkpoint_stall_record_failure(struct membership *m, const char *cause);
void checkpoint_stall_update(struct membership *m);

/* non_finite.c */
/* False for a malformed report. */
bool non_finite_handle_report(struct membership *m, const NonFinite *report);

/* core.c */
/* Frees the model and all that follows from it, so that the next swap adopts another. */
void membership_forget_model(struct membership *m);
void membership_send(struct membership *m, const struct peer *peer, const Message *message);
/* To every host that was asked for a report, and so to its workers. */
void membership_tell_workers(struct membership *m, const Message *message);
void membership_record(struct membership *m, const char *event, const char *json_format, ...);
void membership_notify(struct membership *m, const char *format, ...) PRINTF_LIKE(2, 3);
void membership_end(struct membership *m, Outcome outcome, const char *reason);
/* Ends the job once its state is in a checkpoint. */
void membership_wind_up(struct membership *m, Outcome outcome, const char *reason);
void membership_apply_reload(struct membership *m, uint64_t first_step);

#endif
