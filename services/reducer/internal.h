/* What outlives a swap in a reducer. All reduction state is in the round, which does not. */
#ifndef REKNIT_REDUCER_INTERNAL_H
#define REKNIT_REDUCER_INTERNAL_H

#include "common/model/arena.h"
#include "common/model/samples.h"
#include "common/wire/uplink.h"
#include "services/reducer/core.h"

struct worker {
    void *handle;
    Attach *card; /* NULL until it has attached; a guest's has no model */
    uint64_t model_digest;
    struct arena_map map;
    struct block *control, *host_tensors, *gpu_tensors;

    uint64_t heard_ms;
    bool evicted; /* silent or stuck; it is let back in when that ends */
    uint64_t
        kill_deadline_ms; /* with a fixed rank: when the supervisor must replace it, if evicted */
    bool leaving;
    bool dismissed;
    bool finishes; /* its program has come to its end */

    /* In this generation. */
    bool asked;
    Report *report;
    bool member;
};

/* Whether a finished job is its own, as opposed to one that it came too late for. */
static inline bool worker_takes_part(const struct worker *worker) {
    return worker->member || worker->finishes;
}

/* Another reducer, or the buffers service. Links outlive a swap. */
struct contact {
    Host *card;
    uint64_t heard_ms, dialed_ms;
    bool unheard;
};

struct reducer {
    struct reducer_ports ports;
    uint64_t id;
    char name[NAME_BYTES], address[ADDRESS_BYTES];
    char *token;
    bool keeps_checkpoints, only_keeps;
    struct queue *host_queue;
    char *own_settings, *job_settings; /* as text: at the start, and in the last plan */
    struct settings settings;          /* in effect on this host */
    uint64_t now_ms, dropped;
    uint64_t sent_bytes, received_bytes;

    struct uplink uplink;
    Urgency urgency;
    struct error reason;
    struct error failure; /* of its device, or empty */

    struct worker **workers; /* in order of arrival */
    size_t worker_count, worker_capacity;
    uint32_t contacted;
    uint64_t attempt;     /* the highest that membership has announced */
    bool is_resize;       /* it was begun to change the world size */
    Survivors *survivors; /* NULL unless some have yet to attach */
    uint64_t survivors_since_ms;
    Crash *crashes[MAX_WORKERS_PER_HOST];
    size_t crash_count;

    struct contact *contacts; /* by id */
    size_t contact_count;

    uint64_t generation;         /* of the last swap that it took part in */
    uint64_t highest_generation; /* that it or its workers have seen */
    uint64_t known_model_digest; /* membership's */
    enum { BETWEEN_PLANS, REPORTING, AWAITING_PLAN, PLANNED } stage;
    struct round *round;
    struct parcel *early, **early_end; /* from peers that got a plan or a commit before us */

    Model *model;
    uint64_t model_digest, plans;
    struct schedule schedule;
    uint64_t committed_step;
    uint32_t job_workers;

    uint32_t saves;
    struct stamp bad_checkpoint;
    struct error bad_checkpoint_cause; /* or empty */

    bool draining, ended;
    bool retains_workers; /* it has ended, and left them running for an emergency checkpoint */
    Outcome outcome;
    struct error verdict;
};

/* core.c */
void reducer_send_up(struct reducer *r, const Message *message);
void reducer_send_progress(struct reducer *r, char *notice);
/* With AT_ONCE, the round is over too: it is freed at the next call of reducer_work. */
void reducer_want_swap(struct reducer *r, Urgency urgency, const char *format, ...)
    PRINTF_LIKE(3, 4);
/* After this, nothing of the generation can write to a worker's memory. */
void reducer_drop_round(struct reducer *r);

/* workers.c */
struct worker *workers_find_id(const struct reducer *r, uint64_t id);
void workers_send(struct reducer *r, const struct worker *worker, const Message *message);
void workers_end(struct reducer *r, struct worker *worker, Outcome outcome, const char *reason);
/* To every worker that has been told of this generation, though its report may be on its way. */
void workers_send_to_all(struct reducer *r, const Message *message);
void workers_tell_lease(struct reducer *r);
void workers_ask_for_reports(struct reducer *r, const Message *swap);
uint64_t workers_expire_leases(struct reducer *r, bool overslept); /* returns the next expiry */
/* Fills in what the supervisor does about failed workers. `names` has room for every worker. */
void workers_describe_recovery(const struct reducer *r, Progress *progress, char **names);
void workers_forget_crashes(struct reducer *r);
void workers_free(struct reducer *r);

/* survivors.c */
uint32_t survivors_count_pending(const struct reducer *r);
/* Tells membership once all have attached or exited, or a lease has passed. */
void survivors_expire(struct reducer *r, bool overslept);

/* report.c */
void report_if_complete(struct reducer *r);

/* contacts.c */
void contacts_follow_plan(struct reducer *r, const Plan *plan);
void contacts_take_ping(struct reducer *r, uint64_t route, const Ping *ping);
void contacts_ping(struct reducer *r);
uint64_t contacts_watch(struct reducer *r, bool overslept); /* returns when to look again */
void contacts_send_heartbeat(struct reducer *r);
void contacts_free(struct reducer *r);

#endif
