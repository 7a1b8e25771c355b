/* What a `reknit` is. Two threads use it: the trainer's, inside the library's calls, and the agent,
 * which keeps the lease and answers swaps however long the trainer takes. */
#ifndef REKNIT_WORKER_SESSION_H
#define REKNIT_WORKER_SESSION_H

#include <jansson.h>
#include <pthread.h>

#include "common/model/samples.h"
#include "services/worker/core.h"
#include "services/worker/reknit.h"

struct reknit {
    /* Fixed by reknit_open and reknit_start. */
    pid_t process;
    uint64_t id;
    char name[NAME_BYTES];
    unsigned ordinal;
    uint64_t attempt;
    uint32_t host_worker_count;
    char *compute;
    uint64_t data_hash; /* from reknit_describe_data, or 0 */
    Model model;
    void **data; /* by tensor */
    size_t tensor_capacity, data_capacity, proposal_capacity;
    json_t *ids_by_address; /* finds tied tensors, however many there are */
    struct schedule schedule;
    uint32_t max_shares;
    struct device *device;
    struct arena_map map;
    struct block *control, *host_tensors;
    size_t populated_bytes; /* of host_tensors, on a CPU */
    struct arena arena;     /* where the trainer's gradients are: on the GPU if it has one */
    struct gpu *gpu;        /* NULL on a CPU */
    /* The ready order that the arena has grown for, or NULL. Growing changes the above too. */
    ReadyOrder *arena_order;
    struct error arena_failure; /* why it could not grow, or empty */
    struct agent *agent;
    struct drilled *drilled; /* NULL outside a drill */

    /* Shared with the agent. */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct worker_core *core; /* NULL until reknit_start or the first meeting */
    bool has_started;
    _Atomic uint64_t busy_since_ms; /* 0 while the trainer waits for us */
    _Atomic uint64_t patience_ms;   /* in place of membership.stall, or 0 */
    atomic_bool asked_to_leave;

    /* The trainer's. It sees a plan, and its settings, only between pieces of work. */
    struct assignment assignment;
    struct layout *layout;
    struct readiness *readiness;
    struct queue *queue;
    struct state *state;
    struct values *values;
    struct finite_check *finite_check; /* NULL until the first update */
    struct extras *extras;             /* NULL unless the model uses them */
    struct task task;                  /* that it has been given; TASK_WAIT for none */
    /* What the trainer does for a task that is the library's, and is not finished. */
    enum { ERRAND_NONE, ERRAND_SAVE, ERRAND_LOAD, ERRAND_SAVE_AFTER_LOAD } errand;
    uint64_t *samples, *peeked_samples, *hashes;
    Number **summary;
    size_t summary_count, summary_capacity;
    struct {
        uint64_t step, times;
    } abandoned;
    bool has_failed;
    bool is_interrupted; /* reknit_await has returned REKNIT_INTERRUPTED */
    struct error error;
    char setting[PATH_MAX];

    /* The share in progress, which several of the trainer's threads may fill. */
    pthread_mutex_t share_lock;
    struct share {
        uint32_t slot;
        bool is_last; /* of the hand */
        bool has_gradients, more_passes, is_in_last_backward;
        bool is_spoiled; /* by a drill: backward is taken to have failed at this point */
    } share;
    uint32_t offered_buckets; /* in this step and generation */
};

static inline bool session_has(const reknit *job, int id, Kind kind) {
    return id >= 0 && (size_t)id < job->model.n_tensors && job->model.tensors[id]->kind == kind;
}

static inline bool session_has_slot(const reknit *job, int id) {
    return job->layout && id >= 0 && (size_t)id < job->model.n_tensors &&
           layout_has_tensor(job->layout, (uint32_t)id);
}

/* Sets the error and returns the status. */
reknit_status session_refuse(reknit *job, reknit_status status, const char *format, ...)
    PRINTF_LIKE(3, 4);
bool session_open_device(reknit *job, struct error *error);

/* start.c */
/* As a step begins: the slots that it needs have their pages, or the generation is given up. */
void session_fit_memory(reknit *job);
void session_release_memory(reknit *job);

/* unfreeze.c */
/* Grows the arena if the plan's `layout` needs that. False if it stays too small: the plan then has
 * no step, or this worker is leaving. */
bool session_fit_arena(reknit *job, const struct layout *layout);

/* liaison.c */
/* From the trainer's thread, without the lock: sends unless the message's generation has ended. */
void session_send(reknit *job, const Message *message, struct block *image);

/* Something that has been sent is out of date: the generation ends without a commit, and what the
 * finished shares have to say is sent again. */
void session_redo(reknit *job, const char *reason);

/* Makes the core, if there is none, for a worker that has yet to start. */
void session_become_guest(reknit *job);
/* Makes the core, or enrols the guest, and tells the reducer. */
void session_introduce(reknit *job, struct worker_setup *setup);
/* With the lock. False at the deadline. */
bool session_wait(reknit *job, uint64_t deadline_ms);
uint64_t deadline_after(int timeout_ms);

/* declare.c */
bool declarations_close(reknit *job, struct error *error);
void declarations_free(reknit *job);
const int64_t *strides_given(const reknit_tensor *tensor); /* NULL for row-major */
/* A wire_copy, or NULL. */
Tensor *tensor_from_given(const char *name, Kind kind, const reknit_tensor *given,
                          struct error *error);
reknit_tensor tensor_as_given(const Tensor *tensor, const int64_t *strides, void *data);
bool has_shape_of(const reknit_tensor *given, const Tensor *tensor);

/* share.c */
/* Fills in what depends on the share, with the samples in `room`. */
void share_describe(const reknit *job, uint32_t index, uint64_t *room, reknit_work *work);
void share_begin(reknit *job, reknit_work *work);
bool share_end(reknit *job, struct error *error);
/* Forgets the share in progress, if there is one, and restores the committed buffers. */
void share_discard(reknit *job);
/* Hands over the leading buckets of the task's step. */
void share_offer(reknit *job, uint32_t buckets);

/* duties.c: what the library does with the state between the trainer's pieces of work. */
bool duty_needs_extras(const reknit *job);
/* With extras, this leaves the trainer the errand of loading them, and the next call follows. */
bool duty_import(reknit *job, struct error *error);
bool duty_finish_import(reknit *job, struct error *error);
void duty_export(reknit *job);
bool duty_audit(reknit *job, struct error *error);
bool duty_hash_initial_state(reknit *job, uint64_t *hash, struct error *error);
void duty_forget_summary(reknit *job);

#endif
