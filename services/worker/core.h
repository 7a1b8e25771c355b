/* A worker's side of the protocol: its stamp, what it tells a swap, and what its trainer does next.
 *
 * There is no clock, socket, thread or tensor here. Messages come from one thread and tasks go to
 * another, under the caller's lock. A task is carried out with the lock released, so a swap may
 * come meanwhile; whatever the task then reports for its own generation is ignored. */
#ifndef REKNIT_WORKER_CORE_H
#define REKNIT_WORKER_CORE_H

#include "common/model/arena.h"
#include "common/settings/settings.h"
#include "services/worker/attendance.h"

/* A worker's part in a plan. */
struct assignment {
    uint64_t generation;
    struct settings settings;
    Path path;
    bool rests;     /* the plan has no step */
    bool is_resume; /* every member loads the checkpoint */
    uint32_t rank, workers, shares;
    uint64_t *members; /* by rank */
    struct hand hand;
    ReadyOrder *ready_order; /* or NULL */
};

void assignment_release(struct assignment *assignment);

struct worker_ports {
    void *context;
    void (*send)(void *context, const Message *message, struct block *image);
    /* The generation is over. Fills in what the report says of NCCL. */
    void (*halt)(void *context, Report *report);
    void (*planned)(void *context, const Plan *plan, const struct assignment *assignment,
                    const struct hand *hands);
    void (*direct)(void *context, const Message *message); /* a Launch or a GroupId */
    /* False while something from an earlier generation may still write to the result. */
    bool (*is_quiet)(void *context);
};

struct worker_setup {
    uint64_t id, model_digest, initial_hash, data_hash;
    const char *name, *compute, *gpu; /* borrowed */
    const struct settings *settings;  /* copied */
    const Model *model;               /* borrowed */
    struct arena_notes *notes;        /* NULL for a guest, which has only an id and a name */
    bool has_fixed_rank;
    uint64_t attempt;
    uint32_t host_worker_count;
};

struct worker_core *worker_new(const struct worker_ports *ports, const struct worker_setup *setup);
/* A guest has declared its model. */
void worker_enrol(struct worker_core *core, const struct worker_setup *setup);
struct attendance *worker_attendance(struct worker_core *core);
/* Whether the job is over for this worker, and no meeting will end any more. */
bool worker_has_ended(const struct worker_core *core);
void worker_free(struct worker_core *core);

/* `image` is what came with the message, or NULL; the core holds it if it needs it. */
void worker_receive(struct worker_core *core, const Message *message, struct block *image);
void worker_disconnected(struct worker_core *core);
void worker_fail(struct worker_core *core, const char *cause);
void worker_leave(struct worker_core *core);
void worker_defer_joiners(struct worker_core *core, bool defers);
/* Fills in `storage` and returns it, or NULL if ranks are not fixed. */
FixedRank *worker_get_fixed_rank(const struct worker_core *core, FixedRank *storage);
/* As reknit_set_consistent and reknit_request_checkpoint. */
void worker_set_consistent(struct worker_core *core, bool is_consistent);
bool worker_is_consistent(const struct worker_core *core);
void worker_request_checkpoint(struct worker_core *core);
/* Whether the step's directive has an export or an audit that the trainer has yet to reach. */
bool worker_has_state_tasks(const struct worker_core *core);
reknit_state_task worker_get_state_task(const struct worker_core *core);
/* Tells membership that the state will be neither exported nor hashed for this directive. */
void worker_decline_state_tasks(struct worker_core *core, uint64_t generation);
/* This generation cannot go on; with `generation` out of date it does nothing. */
void worker_trouble(struct worker_core *core, uint64_t generation, const char *cause);
void worker_pulse(struct worker_core *core, uint64_t busy_ms);
/* The highest seen. */
uint64_t worker_generation(const struct worker_core *core);

struct task {
    enum {
        TASK_WAIT,
        TASK_UPDATE,   /* apply the result of `stamp`'s step */
        TASK_ADOPT,    /* `assignment`, which is now the caller's, holds from here on */
        TASK_IMPORT,   /* verify `image`, which is now the caller's; then see worker_take_image */
        TASK_BEGIN,    /* the last result is no longer needed */
        TASK_EXPORT,   /* send an image of the state */
        TASK_EVALUATE, /* let the trainer measure the final state */
        TASK_AUDIT,    /* hash the range and send it */
        TASK_COMPUTE,  /* the `index`th share of the hand; then call worker_computed */
        TASK_SEND_VALUES, /* of the `index`th share */
        TASK_OFFER,       /* everything: every share is in */
        TASK_END,
    } kind;
    uint64_t generation;
    struct stamp stamp; /* the step in progress is the one after */
    uint32_t index;
    bool rests, is_past_last_step;
    uint64_t audit_offset, audit_bytes;
    bool follows_export; /* of an audit: with nothing of the trainer's in between */
    struct assignment *assignment;
    struct block *image;
    Outcome outcome;
    const char *verdict;
};

/* The previous task must have been carried out. */
struct task worker_next(struct worker_core *core);

/* With a `flaw`, reports the image as bad. Otherwise, true if it is still wanted: the worker then
 * has its stamp, and the caller must load it. */
bool worker_take_image(struct worker_core *core, const struct task *task, const char *flaw);
void worker_computed(struct worker_core *core);
/* Instead: the share has failed. The step is done again, in a new generation. */
void worker_abandon(struct worker_core *core, const struct task *task);

/* Sends something of a task's, unless its generation has ended. */
void worker_send(struct worker_core *core, const Message *message, struct block *image);
/* The leading buckets of every node are where the plan's path reads them. */
void worker_offer(struct worker_core *core, uint64_t generation, uint64_t step, uint32_t buckets);
void worker_became_quiet(struct worker_core *core);

#endif
