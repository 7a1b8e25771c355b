/* What a trainer tells the library during a share, from any of its threads. */
#include <math.h>
#include <string.h>

#include "common/io/fault_point.h"
#include "common/model/strides.h"
#include "services/worker/readiness.h"
#include "services/worker/values.h"

static bool is_computing(const reknit *job, int id, Kind kind) {
    return job->task.kind == TASK_COMPUTE && session_has(job, id, kind);
}

/* For a weight that becomes 0 after gradients, or buffers, may have been submitted with another. */
static void retract_share(reknit *job) {
    if (job->offered_buckets)
        session_redo(job, "a share was skipped after some of its buckets had been submitted");
    values_retract_early_part(job->values, "a share was skipped after its buffers had been sent");
    memset(arena_slot_presence(&job->arena, job->share.slot), 0, job->layout->entry_count);
}

reknit_status reknit_weigh(reknit *job, double weight) {
    reknit_status status = REKNIT_OK;
    pthread_mutex_lock(&job->share_lock);
    if (job->task.kind != TASK_COMPUTE || (job->share.has_gradients && weight != 0))
        status = session_refuse(job, REKNIT_INVALID, "weigh a share before its first gradient");
    else if (weight != 0 && !(weight >= 1e-30 && weight <= 1e30))
        status = session_refuse(job, REKNIT_INVALID, "a weight is 0 or from 1e-30 to 1e30, not %g",
                                weight);
    else
        arena_notes(&job->arena)->weights[job->share.slot] = fabs(weight);
    if (status == REKNIT_OK && job->share.has_gradients)
        retract_share(job);
    pthread_mutex_unlock(&job->share_lock);
    return status;
}

reknit_status reknit_more_passes(reknit *job, bool more) {
    if (job->task.kind != TASK_COMPUTE)
        return session_refuse(job, REKNIT_INVALID, "passes belong to a share");
    pthread_mutex_lock(&job->share_lock);
    job->share.more_passes = more;
    pthread_mutex_unlock(&job->share_lock);
    return REKNIT_OK;
}

void *reknit_slot(reknit *job, int id) {
    if (job->task.kind != TASK_COMPUTE || !session_has_slot(job, id))
        return NULL;
    return arena_slot(&job->arena, job->share.slot) +
           layout_offset(job->layout, job->layout->entry_of[id]);
}

reknit_tensor reknit_view(const reknit *job, int id, void *slot_or_result) {
    if (!session_has(job, id, KIND__PARAM) && !session_has_slot(job, id))
        return (reknit_tensor){0};
    const Tensor *parameter = job->model.tensors[id];
    return tensor_as_given(parameter, slot_strides(parameter), slot_or_result);
}

static void note_gradient(reknit *job, uint32_t id, bool counts) {
    uint32_t entry = job->layout->entry_of[id];
    bool is_final = !job->share.more_passes;
    if (is_final && !job->share.is_in_last_backward)
        values_forward_done(job->values);
    job->share.is_in_last_backward |= is_final;
    job->share.has_gradients = true;

    if (job->layout->entries[entry].bucket < job->offered_buckets)
        session_redo(job, "a gradient changed after its bucket had left");
    arena_slot_presence(&job->arena, job->share.slot)[entry] = counts;
    readiness_note(job->readiness, id, is_final);
}

/* A large model's slot is out of the cache before anybody reads it, and a plain copy would first
 * fetch each line that it overwrites. The fold of one input is a copy that does not. */
static void copy_in(reknit *job, const Tensor *parameter, void *slot, const void *data,
                    const int64_t *strides) {
    enum { LEAST_STREAMED_BYTES = 64 * KIB, CACHED_SLOT_BYTES = 8 * MIB };
    size_t bytes = tensor_bytes(parameter);
    if (job->gpu || bytes < LEAST_STREAMED_BYTES || job->layout->leaf_bytes <= CACHED_SLOT_BYTES ||
        !strides_equal(parameter, strides, slot_strides(parameter))) {
        copy_tensor(job->queue, parameter, slot, slot_strides(parameter), data, strides);
        return;
    }
    const struct fold_input input = {.data = data, .dtype = parameter->dtype, .weight = 1};
    job->queue->ops->fold(job->queue,
                          &(struct fold_task){.elements = bytes / dtype_bytes(input.dtype),
                                              .inputs = &input,
                                              .input_count = 1,
                                              .outputs = &slot,
                                              .output_count = 1,
                                              .output_dtype = input.dtype,
                                              .divisor = 1,
                                              .bypass_cache = true});
}

/* With NULL `data`, the gradient is absent after all. */
static void store_gradient(reknit *job, uint32_t id, const void *data, const int64_t *strides) {
    const Tensor *parameter = job->model.tensors[id];
    bool counts = data && arena_notes(&job->arena)->weights[job->share.slot] > 0;
    /* A spoiled share's trainer does not know, and may give the slot when it is asked again. */
    if (!job->share.is_spoiled)
        note_gradient(job, id, counts);
    void *slot = reknit_slot(job, (int)id);
    if (counts && data != slot)
        copy_in(job, parameter, slot, data, strides);
}

static void offer_complete_buckets(reknit *job) {
    job->queue->ops->flush(job->queue);
    if (fault_point(POINT_BACKWARD, job->task.stamp.step + 1, job->offered_buckets) &
        ANSWER_ABANDON)
        job->share.is_spoiled = true;
    if (job->share.is_last && !job->share.is_spoiled)
        share_offer(job, readiness_complete_buckets(job->readiness));
}

static reknit_status check_parameter(reknit *job, int id) {
    if (job->task.kind == TASK_COMPUTE && (session_has_slot(job, id) || reknit_ignored(job, id)))
        return REKNIT_OK;
    return session_refuse(job, REKNIT_INVALID, "give gradients of parameters, during a share");
}

reknit_status reknit_gradient(reknit *job, int id, const void *data) {
    pthread_mutex_lock(&job->share_lock);
    reknit_status status = check_parameter(job, id);
    if (status == REKNIT_OK && !reknit_ignored(job, id)) {
        store_gradient(job, (uint32_t)id, data, slot_strides(job->model.tensors[id]));
        offer_complete_buckets(job);
    }
    pthread_mutex_unlock(&job->share_lock);
    return status;
}

static reknit_status check_gradient(reknit *job, int id, const reknit_tensor *gradient) {
    reknit_status status = check_parameter(job, id);
    if (status != REKNIT_OK || reknit_ignored(job, id) || !gradient->data)
        return status;
    const Tensor *parameter = job->model.tensors[id];
    if (!has_shape_of(gradient, parameter))
        return session_refuse(job, REKNIT_INVALID, "the gradient of %s has another type or shape",
                              parameter->name);
    if (gradient->data == reknit_slot(job, id) &&
        !strides_equal(parameter, strides_given(gradient), slot_strides(parameter)))
        return session_refuse(job, REKNIT_INVALID,
                              "the gradient of %s lies in its slot, but with other strides",
                              parameter->name);
    return REKNIT_OK;
}

reknit_status reknit_gradients(reknit *job, size_t count, const int *ids,
                               const reknit_tensor *gradients) {
    reknit_status status = REKNIT_OK;
    pthread_mutex_lock(&job->share_lock);
    for (size_t i = 0; i < count && status == REKNIT_OK; i++)
        status = check_gradient(job, ids[i], &gradients[i]);
    for (size_t i = 0; i < count && status == REKNIT_OK; i++)
        if (!reknit_ignored(job, ids[i]))
            store_gradient(job, (uint32_t)ids[i], gradients[i].data, strides_given(&gradients[i]));
    if (count && status == REKNIT_OK)
        offer_complete_buckets(job);
    pthread_mutex_unlock(&job->share_lock);
    return status;
}

reknit_status reknit_log(reknit *job, int id, double value) {
    reknit_status status = REKNIT_OK;
    pthread_mutex_lock(&job->share_lock);
    if (is_computing(job, id, KIND__METRIC))
        values_log(job->values, id, value);
    else
        status = session_refuse(job, REKNIT_INVALID, "log a declared metric, during a share");
    pthread_mutex_unlock(&job->share_lock);
    return status;
}

reknit_status reknit_log_named(reknit *job, const char *name, double value) {
    reknit_status status = REKNIT_OK;
    pthread_mutex_lock(&job->share_lock);
    json_t *as_text = name && *name ? json_string(name) : NULL;
    if (job->task.kind != TASK_COMPUTE || !model_uses(&job->model, FEATURE_NAMED_METRICS))
        status = session_refuse(job, REKNIT_INVALID,
                                "log by name with REKNIT_NAMED_METRICS, during a share");
    else if (!as_text || !values_log_named(job->values, name, value))
        status = session_refuse(job, REKNIT_INVALID,
                                "a step has at most %d metrics, named in 1 to %d bytes of UTF-8",
                                MAX_NUMBERS, NUMBER_NAME_BYTES - 1);
    json_decref(as_text);
    pthread_mutex_unlock(&job->share_lock);
    return status;
}
