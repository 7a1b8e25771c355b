/* libreknit: elastic data-parallel training with the same bits whatever fails.
 *
 *     reknit_open(&job);
 *     reknit_declare(job, "weight", REKNIT_PARAM, &weight, &id);      for every tensor
 *     reknit_start(job, dataset_size);
 *     while (reknit_next(job, NULL, -1, &work) == REKNIT_OK && work.what != REKNIT_DONE) {
 *         if (work.what == REKNIT_COMPUTE) { write reknit_slot; call reknit_gradient }
 *         if (work.what == REKNIT_UPDATE)  { read reknit_result; run the optimiser }
 *     }
 *     reknit_close(job);
 *
 * There are no callbacks, and declared tensors are read and written only inside reknit_start and
 * reknit_next. A fault elsewhere in the job is never an error here: it shows as more work. */
#ifndef REKNIT_H
#define REKNIT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

typedef struct reknit reknit;

typedef enum {
    REKNIT_OK,
    REKNIT_INVALID,  /* The call was wrong. Nothing changed. */
    REKNIT_MISMATCH, /* This worker does not fit the job, and was turned away. */
    REKNIT_FAILED    /* This worker, or the whole job, cannot go on. */
} reknit_status;

typedef enum {
    REKNIT_F32,
    REKNIT_F64,
    REKNIT_F16,
    REKNIT_BF16,
    REKNIT_I32,
    REKNIT_I64,
    REKNIT_U8,
    REKNIT_BOOL,
    /* These are only copied: a buffer of one has the policy `first` or `local`. */
    REKNIT_I8,
    REKNIT_I16,
    REKNIT_U16,
    REKNIT_U32,
    REKNIT_U64,
    REKNIT_F8_E4M3,
    REKNIT_F8_E5M2
} reknit_dtype;

typedef enum {
    REKNIT_PARAM,  /* Has a gradient. Changed only in REKNIT_UPDATE. */
    REKNIT_BUFFER, /* Changed in REKNIT_COMPUTE, like batch-norm statistics; merged by policy. */
    REKNIT_STATE   /* Anything else that a step depends on, such as frozen weights and an
                    * optimiser's moments. Changed only in REKNIT_UPDATE. */
} reknit_kind;

/* In the memory of the job's device (see reknit_device). */
typedef struct {
    void *data;
    reknit_dtype dtype;
    int ndim;
    int64_t shape[8];
    int64_t strides[8]; /* in elements; all 0 means row-major */
} reknit_tensor;

typedef enum {
    REKNIT_COMPUTE,  /* Run forward and backward over `samples`. A share may be given again. */
    REKNIT_UPDATE,   /* The step is committed: read the results and run the optimiser, once. */
    REKNIT_EVALUATE, /* Training is over: measure the model, change nothing, reknit_summarize. */
    REKNIT_WAIT,     /* The timeout passed. Call again. */
    REKNIT_DONE      /* Stop. The tensors hold the final state only if `step` equals `steps`. */
} reknit_task;

/* Two more tasks, which come only with REKNIT_EXTRAS, and may come between any two others. They are
 * outside the enum so that other trainers' switches need no case for them. */

/* Call reknit_put_extra for everything that is not declared, and change nothing. */
#define REKNIT_SAVE ((reknit_task)5)
/* The declared tensors have been replaced. Take the rest from reknit_get_extra. */
#define REKNIT_LOAD ((reknit_task)6)

typedef enum {
    /* State that cannot be declared at the start, such as an optimiser's that appears later. */
    REKNIT_EXTRAS = 1,
    REKNIT_NAMED_METRICS = 2,
    /* After the last step the job stays, for meetings, until its trainers call reknit_finish. */
    REKNIT_EPILOGUE = 4
} reknit_feature;

typedef struct {
    reknit_task what;
    uint64_t step, steps; /* from 1 to `steps` */
    uint64_t epoch;       /* from 0 */
    uint64_t seed;        /* for all randomness in this piece of work */
    uint32_t share, shares;
    const uint64_t *samples; /* indices into the data set, valid until the next reknit_next */
    size_t sample_count;
    /* These change when the group does, so they are for logs only. */
    uint64_t generation;
    uint32_t rank, workers;
} reknit_work;

/* Such as "0.2.0". */
const char *reknit_version(void);

/* Finds its host through the environment that `reknit run` made. `*job` is set even on failure, so
 * that reknit_error can say why; close it either way. */
reknit_status reknit_open(reknit **job);

/* The value in effect, or NULL for an unknown key; valid until the next call. Sizes are in bytes,
 * durations in milliseconds, booleans 1 or 0, and lists joined by commas. A reload shows between
 * one step's update and the next step, on every worker alike. */
const char *reknit_setting(reknit *job, const char *key);
/* The same as a number; NaN if it is none. */
double reknit_number(reknit *job, const char *key);

/* The CUDA device on which this worker must keep its tensors, or -1 for host memory. */
int reknit_device(const reknit *job);

/* These six come before reknit_start, in the same order on every worker. */

/* Sets `seed`, `steps`, `epochs`, `device`, `reducer.bucket_size`, `reducer.compression` or a key
 * under `batch`, unless the user has; before the first meeting, also `workers.on_failure`. */
reknit_status reknit_propose(reknit *job, const char *key, const char *value);
/* Turns on any of reknit_feature. */
reknit_status reknit_use(reknit *job, unsigned features);

/* The memory stays the caller's. A second name for the same memory ties the two: it is one tensor,
 * with one id. Parameters in forward order make for good buckets from the first step. */
reknit_status reknit_declare(reknit *job, const char *name, reknit_kind kind,
                             const reknit_tensor *tensor, int *id);
/* Leaves a tensor to each worker: it has no slot, and is neither copied, merged, compared nor
 * saved. The job file's `ignore` does the same by name. */
reknit_status reknit_ignore(reknit *job, int id);
/* A number that shares report with reknit_log, such as the loss. */
reknit_status reknit_declare_metric(reknit *job, const char *name, int *id);
/* Names whatever else decides this trainer's bits, such as its BLAS kernels. A worker that names
 * something else for the same kind of device is turned away. */
reknit_status reknit_describe(reknit *job, const char *compute);
/* Adds `bytes` bytes at `sample` to a hash that identifies the training data: a few samples with
 * their labels, or a checksum. The job rejects a worker, and refuses to resume from a checkpoint,
 * whose hash differs. A worker that never calls this is not compared. Call it before reknit_start.
 */
reknit_status reknit_describe_data(reknit *job, const void *sample, size_t bytes);

/* Reserves memory and asks to join. Tensors must hold their initial values, with no GPU work on
 * them pending. A `dataset_size` of 0 means that the trainer makes up its data from each share's
 * seed. */
reknit_status reknit_start(reknit *job, uint64_t dataset_size);

/* These two come after reknit_start. */
bool reknit_ignored(const reknit *job, int id);
/* A tensor has moved, and kept its type, shape and strides. */
reknit_status reknit_rebind(reknit *job, int id, void *data);

/* Ends the previous work and waits for more; a negative timeout waits for ever. Each share starts
 * from the committed buffers. On a GPU, `stream` is the cudaStream_t that orders the trainer's work
 * until the next call; on a CPU it is NULL. */
reknit_status reknit_next(reknit *job, void *stream, int timeout_ms, reknit_work *work);

/* For loading ahead: the `index`th share that this worker would get in any step, if the group stays
 * as it is. False if it gets fewer; `work` then describes just the step. The samples are valid
 * until the next call. */
bool reknit_peek(reknit *job, uint64_t step, uint32_t index, reknit_work *work);
/* The ids of the `workers` of the latest work, by `rank`. Valid until the next reknit_next. */
const uint64_t *reknit_members(const reknit *job);
/* From now, and between calls from then on, the trainer counts as stuck after this long rather than
 * after membership.stall. 0 goes back to that. */
void reknit_allow(reknit *job, uint64_t patience_ms);
/* In batch.mode per_worker: while set, the next commit is no place for a joiner to come in, as when
 * one turn of the trainer's loop takes several steps. */
void reknit_defer_joiners(reknit *job, bool defers);
/* The bucket that a parameter is in now, by order of launch; or -1. */
int reknit_bucket(const reknit *job, int id);

/* These seven are for REKNIT_COMPUTE, and may be called from any thread. */

/* Sets the share's weight, before its first gradient; 0 may also come later. The default is its
 * sample count over that of the step's largest share. */
reknit_status reknit_weigh(reknit *job, double weight);
/* While set, gradients are totals so far and no reduction begins. Clear it for the last pass. */
reknit_status reknit_more_passes(reknit *job, bool more);
/* Where to write a parameter's gradient so that it needs no copy: 64-byte aligned, holding old
 * values, and valid for this share. NULL if `id` is no parameter or no share is running. */
void *reknit_slot(reknit *job, int id);
/* Gives the share's total gradient for a parameter, which lets its reduction begin. `data` is the
 * slot, or memory laid out like it, which is free again on return (on a GPU, in stream order).
 * Given again, it replaces the earlier total. NULL, or no call at all, means absent, which is not
 * zero. */
reknit_status reknit_gradient(reknit *job, int id, const void *data);
/* The same for several different parameters, with any strides. On a GPU their copies share a
 * launch. */
reknit_status reknit_gradients(reknit *job, size_t count, const int *ids,
                               const reknit_tensor *gradients);
/* The step's value of a metric is the weighted mean over the shares that logged it. */
reknit_status reknit_log(reknit *job, int id, double value);
/* The same with REKNIT_NAMED_METRICS, for up to 256 names a step that need no declaring. If only
 * shares of weight 0 log a name, its value is their plain mean. */
reknit_status reknit_log_named(reknit *job, const char *name, double value);

/* In REKNIT_COMPUTE: the share has failed. Nothing of it counts, and it will be given again. After
 * workers.crash_limit times in one step, this worker fails. */
reknit_status reknit_abandon(reknit *job);

/* In REKNIT_COMPUTE, with batch.mode fixed: requests slots on every worker for float tensors that
 * were declared as REKNIT_STATE. The share is discarded and will be given again. A tensor is then
 * used like a parameter in any work in which reknit_bucket is not -1 for it. A restart or a resume
 * may take the slots away: request them whenever a share needs one that it lacks. */
reknit_status reknit_unfreeze(reknit *job, size_t count, const int *ids);

/* How a parameter's slot and result are laid out: like the parameter if its elements fill their
 * memory, and otherwise row-major. */
reknit_tensor reknit_view(const reknit *job, int id, void *slot_or_result);

/* In REKNIT_UPDATE: the step's gradient, writable until reknit_next. NULL if no share gave one. */
void *reknit_result(reknit *job, int id);
/* The same for several parameters, for a language in which calls are dear. */
void reknit_results(reknit *job, size_t count, const int *ids, void **results);
/* In REKNIT_UPDATE: the step's value of a metric. NaN if no share logged it. */
double reknit_metric(reknit *job, int id);
/* In REKNIT_UPDATE: the `index`th metric that was logged by name. NULL past the last. */
const char *reknit_named_metric(reknit *job, size_t index, double *value);

/* In REKNIT_SAVE. An extra is row-major, in host memory that stays as it is until the next work of
 * another kind. Extras are saved, compared and sent to joiners like declared state, so they too
 * change only in REKNIT_UPDATE. After REKNIT_LOAD they must be exactly what was loaded. */
reknit_status reknit_put_extra(reknit *job, const char *name, const reknit_tensor *tensor);
/* In REKNIT_LOAD: the `index`th extra's name, or NULL past the last. Its memory is read-only. */
const char *reknit_get_extra(reknit *job, size_t index, reknit_tensor *tensor);
/* In REKNIT_LOAD: the checkpoint's step if the job resumes, or 0 if this worker joins live ones. */
uint64_t reknit_get_resumed_step(const reknit *job);

/* A meeting gathers some bytes from every live worker, and gives all survivors the same answer
 * whatever fails. Workers must come to their meetings in the same order: before reknit_start,
 * between two reknit_next, or in the epilogue. A joiner is told what came of those before
 * reknit_start. */

typedef struct {
    uint64_t worker; /* as in reknit_members */
    const char *name;
    const void *data;
    size_t bytes;
} reknit_voice;

typedef struct {
    enum {
        REKNIT_PENDING, /* The timeout passed. Call again. */
        REKNIT_HELD,
        REKNIT_MISSED, /* The job has gone on without this worker, or has forgotten the meeting. */
        REKNIT_OVER,   /* The job has ended for this worker, and reknit_next says how. */
        /* Only with fixed ranks: the share in progress is discarded, since the job needs the state.
         * Call reknit_next with a timeout of 0 until it gives a share or REKNIT_WAIT; then wait
         * again. */
        REKNIT_INTERRUPTED
    } state;
    uint32_t count;
    int rank;                   /* its own voice; -1 if the meeting was held before it came */
    const reknit_voice *voices; /* eldest first, and valid until the next reknit_meet */
} reknit_meeting;

/* Copies the data. A passing meeting is not kept for joiners. */
reknit_status reknit_meet(reknit *job, const char *purpose, const void *data, size_t bytes,
                          bool is_passing);
/* REKNIT_INVALID if the workers' purposes differ. A negative timeout waits for ever. Once the job
 * has ended it gives REKNIT_OVER, with or without a meeting. */
reknit_status reknit_await(reknit *job, int timeout_ms, reknit_meeting *meeting);
/* The trainer's program ends here, which ends the job if everybody's does. Otherwise this worker
 * fails. Go on calling reknit_next, which gives no more shares, until REKNIT_DONE. */
reknit_status reknit_finish(reknit *job);

/* Fixed ranks: with workers.on_failure replace and batch.mode per_worker, the job meets and steps
 * only with all its ranks. The first meeting assigns them, and must precede reknit_start. With
 * REKNIT_EXTRAS a dead rank is replaced; without, all ranks restart. REKNIT_EPILOGUE is refused. */

bool reknit_has_fixed_ranks(reknit *job);
/* A replacement has its predecessor's. -1 before the first meeting, and for a worker that came
 * after it: all ranks then restart with a larger world size. */
int reknit_get_fixed_rank(reknit *job);
/* Whether the declared tensors and the extras are equal on all ranks and can be resumed from, as at
 * the start of an iteration. Every commit sets it to false, and REKNIT_SAVE may. While it is false,
 * audits and checkpoints are postponed, and a replacement makes all ranks restart. */
void reknit_set_consistent(reknit *job, bool is_consistent);
/* Asks for a checkpoint of the first consistent state after the next commit. */
void reknit_request_checkpoint(reknit *job);
typedef enum {
    REKNIT_NO_STATE_TASK,
    REKNIT_AUDIT_STATE,
    REKNIT_CHECKPOINT_STATE
} reknit_state_task;
/* In REKNIT_UPDATE: what the next reknit_next does with the updated state, if it is consistent. */
reknit_state_task reknit_get_state_task(reknit *job);

/* In REKNIT_EVALUATE, or later until reknit_finish: adds a number to the run's summary.json. */
reknit_status reknit_summarize(reknit *job, const char *name, double value);

/* Asks to leave with nothing lost: REKNIT_DONE follows. Safe in a signal handler. */
void reknit_leave(reknit *job);
/* If SIGTERM has its default action, reknit_start installs a handler that calls reknit_leave, and
 * reknit_close removes it. Call this before reknit_start to keep the default action instead. */
void reknit_disable_sigterm_handler(void);

/* The last failure, as one line. */
const char *reknit_error(const reknit *job);

/* Before REKNIT_DONE this counts as a death. Accepts NULL. A forked child may make this call, which
 * then does nothing, and no other. */
void reknit_close(reknit *job);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif
