/* Gradient slots for tensors that were declared as state.
 *
 * The plan's ready order lists the tensors that have a slot. A worker proposes a longer order, and
 * each worker whose arena is too small for a plan allocates a larger one and attaches again. */
#include <stdlib.h>

#include "common/io/log.h"
#include "common/io/shared_memory.h"
#include "services/worker/agent.h"
#include "services/worker/gpu.h"

reknit_status reknit_unfreeze(reknit *job, size_t count, const int *ids) {
    if (job->task.kind != TASK_COMPUTE || job->schedule.is_per_worker)
        return session_refuse(job, REKNIT_INVALID,
                              "reknit_unfreeze: call it in REKNIT_COMPUTE, with batch.mode fixed");
    const struct layout *layout = job->layout;
    ReadyOrder *order = PART(ReadyOrder, ready_order,
                             .tensors = allocate(layout->entry_count + count, sizeof(uint32_t)));
    for (uint32_t i = 0; i < layout->entry_count; i++)
        order->tensors[order->n_tensors++] = layout->entries[i].tensor;
    for (size_t i = 0; i < count; i++)
        order->tensors[order->n_tensors++] = (uint32_t)ids[i];

    bool is_valid = count && ready_order_fits(&job->model, order->tensors, order->n_tensors);
    if (is_valid) {
        uint64_t step = job->task.stamp.step + 1;
        session_send(job, WIRE(READY_ORDER, ready_order, order, job->task.generation, step), NULL);
        share_discard(job);
        session_redo(job, "unfrozen parameters need gradient slots");
    }
    free(order->tensors);
    return is_valid ? REKNIT_OK
                    : session_refuse(job, REKNIT_INVALID,
                                     "reknit_unfreeze: ids must be one or more distinct float "
                                     "tensors of kind REKNIT_STATE that have no slot");
}

/* The control block keeps its size, and session_fit_memory populates the new slots. */
static bool grow_arena(reknit *job, const struct layout *layout, struct error *error) {
    struct arena_map map = job->map;
    arena_map_resize(&map, layout, job->max_shares);
    struct block *host_tensors = shared_memory_new("reknit-slots", map.tensor_bytes, error);
    struct gpu *gpu = NULL;
    /* Work on the queue may still read the last result. */
    if (!host_tensors || !job->queue->ops->wait(job->queue, error) ||
        !(job->gpu ? (gpu = gpu_new(job, &map, error)) != NULL
                   : shared_memory_fits(host_tensors, map.tensor_bytes, error))) {
        block_drop(host_tensors);
        return fail_within(error, "cannot allocate gradient slots for unfrozen parameters");
    }

    struct block *old_host_tensors = job->host_tensors;
    struct gpu *old_gpu = job->gpu;
    pthread_mutex_lock(&job->lock);
    job->map = map;
    job->host_tensors = host_tensors;
    job->populated_bytes = 0;
    job->gpu = gpu;
    job->arena.tensors = (gpu ? gpu_tensors(gpu) : host_tensors)->data;
    wire_free(job->arena_order);
    job->arena_order = wire_copy(job->assignment.ready_order);
    session_attach(job);
    pthread_mutex_unlock(&job->lock);
    gpu_free(old_gpu);
    block_drop(old_host_tensors);
    return true;
}

bool session_fit_arena(reknit *job, const struct layout *layout) {
    if (arena_map_fits(&job->map, layout))
        return true;
    if (job->assignment.rests)
        return false;
    if (grow_arena(job, layout, &job->arena_failure))
        return true;
    /* Every worker may lack the memory, and one that leaves stays until the state is saved. */
    log_line("%s, so this worker is leaving", job->arena_failure.text);
    pthread_mutex_lock(&job->lock);
    worker_leave(job->core);
    worker_trouble(job->core, job->task.generation, job->arena_failure.text);
    pthread_mutex_unlock(&job->lock);
    return false;
}
