#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "services/worker/drilled.h"
#include "services/worker/finite_check.h"
#include "services/worker/state.h"

enum { MAX_SUMMARY_NUMBERS = 4096 };

static struct image_label label_of_task(const reknit *job) {
    struct image_label label = image_label_of(&job->model, &job->schedule, job->task.stamp);
    label.data_hash = job->data_hash;
    return label;
}

static void release_image(reknit *job) {
    if (job->extras)
        extra_list_clear(&job->extras->loaded);
    block_drop(job->task.image);
}

/* Windows are audited often, so only an audit of everything covers the extras. */
static bool audits_extras(const reknit *job) {
    return job->extras && job->task.kind == TASK_AUDIT && job->task.audit_bytes == AUDIT_EVERYTHING;
}

bool duty_needs_extras(const reknit *job) {
    return job->extras && !job->extras->is_current &&
           (job->task.kind == TASK_EXPORT || audits_extras(job));
}

/* Only a whole, verified image touches the trainer's tensors, so a joiner that is interrupted still
 * has the state that it came with. */
bool duty_import(reknit *job, struct error *error) {
    const struct image_label label = label_of_task(job);
    struct error flaw;
    bool is_whole = state_verify(job->state, job->task.image, &label,
                                 job->extras ? &job->extras->loaded : NULL, &flaw);
    pthread_mutex_lock(&job->lock);
    bool is_wanted = worker_take_image(job->core, &job->task, is_whole ? NULL : flaw.text);
    pthread_mutex_unlock(&job->lock);
    bool works = !is_wanted || state_import(job->state, job->task.image, error);
    if (job->drilled && is_wanted)
        drilled_note_state(job);
    if (job->extras && is_wanted && works)
        job->errand = ERRAND_LOAD;
    else
        release_image(job);
    return works;
}

/* Loading may have cast or dropped something. */
bool duty_finish_import(reknit *job, struct error *error) {
    bool is_faithful = extras_are_as_loaded(job->extras, error);
    release_image(job);
    return is_faithful;
}

/* Having no room for a copy of the state is no reason to give up the original. */
void duty_export(reknit *job) {
    const struct task *task = &job->task;
    const struct image_label label = label_of_task(job);
    struct error error;
    struct block *image =
        state_export(job->state, &label, job->extras ? &job->extras->saved : NULL, &error);
    Stamp *stamp = STAMP_PART(task->stamp);
    uint64_t step = task->stamp.step + 1;
    Saved *failed = PART(Saved, saved, .stamp = stamp, .failure = error.text);
    if (!image || finite_check_snapshot(job))
        session_send(job,
                     image ? WIRE(IMAGE, image, stamp, task->generation, step)
                           : WIRE(NO_IMAGE, no_image, failed, task->generation, step),
                     image);
    block_drop(image);
}

/* A checkpoint's maker has just hashed everything, and then vouches for the very bytes saved. */
static bool hash_for_audit(reknit *job, size_t *count, struct error *error) {
    const struct task *task = &job->task;
    bool is_of_image = task->follows_export && task->audit_bytes == AUDIT_EVERYTHING;
    if (is_of_image && (*count = state_exported_hashes(job->state, job->hashes)))
        return true;
    if (!state_hash(job->state, task->audit_offset, task->audit_bytes, job->hashes, count, error))
        return false;
    if (audits_extras(job))
        job->hashes[(*count)++] = extra_list_hash(&job->extras->saved);
    return true;
}

bool duty_audit(reknit *job, struct error *error) {
    const struct task *task = &job->task;
    Audit *audit = PART(Audit, audit, .worker = job->id, .hashes = job->hashes,
                        .summary = job->summary, .n_summary = job->summary_count);
    if (!hash_for_audit(job, &audit->n_hashes, error))
        return false;
    session_send(job, WIRE(AUDIT, audit, audit, task->generation, task->stamp.step + 1), NULL);
    return true;
}

bool duty_hash_initial_state(reknit *job, uint64_t *hash, struct error *error) {
    size_t count = 0;
    if (!state_hash(job->state, 0, model_state_bytes(&job->model), job->hashes, &count, error))
        return false;
    *hash = XXH3_64bits(job->hashes, count * sizeof *job->hashes);
    return true;
}

void duty_forget_summary(reknit *job) {
    while (job->summary_count)
        wire_free(job->summary[--job->summary_count]);
}

reknit_status reknit_summarize(reknit *job, const char *name, double value) {
    if (job->task.kind == TASK_COMPUTE || job->summary_count == MAX_SUMMARY_NUMBERS)
        return session_refuse(job, REKNIT_INVALID, "summarize outside a share, at most %d numbers",
                              MAX_SUMMARY_NUMBERS);
    Tensor *as_metric = PART(Tensor, tensor, .name = name ? (char *)name : "", .kind = KIND__METRIC,
                             .dtype = DTYPE_F64);
    if (!tensor_check(as_metric, &job->error))
        return REKNIT_INVALID;
    job->summary =
        reserve(job->summary, &job->summary_capacity, job->summary_count + 1, sizeof(Number *));
    job->summary[job->summary_count++] =
        wire_copy(PART(Number, number, .name = as_metric->name, .value = value));
    return REKNIT_OK;
}
