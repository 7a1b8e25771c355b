#include "services/worker/gpu.h"

#include <stdlib.h>
#include <string.h>

#include "common/io/clock.h"
#include "common/io/log.h"
#include "common/io/shared_memory.h"
#include "services/worker/agent.h"
#include "services/worker/lane.h"

/* An offer that waits for the side stream to reach it. */
struct fence {
    uint64_t generation, step;
    uint32_t buckets;
    uint64_t placed_ms;
};

struct gpu {
    reknit *job;
    struct arena_map map; /* a copy, since the job's may grow while the lane reads this */
    struct block *tensors;
    struct queue *side;
    struct block *pinned_host_tensors; /* NULL until a plan stages through them */
    bool control_is_pinned;

    /* Under the job's lock. */
    struct fence *fences;
    size_t fence_count, fence_capacity;
    struct lane *lane;   /* NULL if NCCL is not to be had, or not wanted */
    uint64_t generation; /* of the lane's plan, or 0 */
    uint64_t first_step;
    uint64_t stall_ms, launched_ms; /* the latter is 0 unless a reduction is under way */
    bool lane_is_stuck;

    atomic_size_t fences_passed; /* and not yet offered */
    atomic_bool has_failed;
};

static void wake_agent(void *context) {
    struct gpu *gpu = context;
    agent_wake(gpu->job->agent);
}

static bool open_lane(struct gpu *gpu, bool pooled, struct error *error) {
    reknit *job = gpu->job;
    const struct lane_setup setup = {
        .device = job->device,
        .model = &job->model,
        .arena = {&gpu->map, job->control->data, gpu->tensors->data},
        .tensors = gpu->tensors,
        .pooled = pooled,
        .timeout_ms = job->assignment.settings.gpu.timeout_ms,
        .wake = wake_agent,
        .context = gpu,
    };
    gpu->lane = lane_new(&setup, error);
    return gpu->lane;
}

static bool reserve_device(struct gpu *gpu, struct error *error) {
    reknit *job = gpu->job;
    struct device *device = job->device;
    const struct settings *settings = &job->assignment.settings;
    bool needs_nccl = settings->gpu.path == GPU_PATH_NCCL;
    bool may_use_nccl = needs_nccl || settings->gpu.path == GPU_PATH_AUTO;
    if (may_use_nccl && !device->ops->collectives(device, error)) {
        if (needs_nccl)
            return false;
        log_line("going on without NCCL: %s", error->text);
        may_use_nccl = false;
    }
    bool pooled = may_use_nccl && settings->gpu.pool;
    gpu->tensors = device->ops->allocate(device, gpu->map.tensor_bytes, pooled, error);
    if (!gpu->tensors || (may_use_nccl && !open_lane(gpu, pooled, error)))
        return false;
    gpu->side = device->ops->queue_new(device, error);
    gpu->control_is_pinned =
        gpu->side &&
        (job->gpu || device->ops->pin(device, job->control->data, job->control->bytes, error));
    if (job->gpu && gpu->control_is_pinned)
        job->gpu->control_is_pinned = false; /* its replacement unpins the block */
    return gpu->control_is_pinned;
}

struct gpu *gpu_new(reknit *job, const struct arena_map *map, struct error *error) {
    struct gpu *gpu = allocate(1, sizeof *gpu);
    gpu->job = job;
    gpu->map = *map;
    if (reserve_device(gpu, error))
        return gpu;
    gpu_free(gpu);
    return NULL;
}

bool gpu_free(struct gpu *gpu) {
    if (!gpu)
        return true;
    if (!lane_free(gpu->lane))
        return false;
    reknit *job = gpu->job;
    struct error ignored;
    if (gpu->side) {
        gpu->side->ops->wait(gpu->side, &ignored);
        gpu->side->ops->free(gpu->side);
    }
    if (gpu->control_is_pinned)
        job->device->ops->unpin(job->device, job->control->data);
    if (gpu->pinned_host_tensors)
        job->device->ops->unpin(job->device, gpu->pinned_host_tensors->data);
    block_drop(gpu->tensors);
    free(gpu->fences);
    free(gpu);
    return true;
}

struct block *gpu_tensors(const struct gpu *gpu) {
    return gpu ? gpu->tensors : NULL;
}

void gpu_halt(struct gpu *gpu, Report *report) {
    if (!gpu || !gpu->lane)
        return;
    struct lane_standing standing = lane_halt(gpu->lane);
    gpu->generation = gpu->launched_ms = 0;
    report->group = standing.group;
    report->launches = standing.launches;
    report->has_nccl = !gpu->lane_is_stuck;
}

void gpu_planned(struct gpu *gpu, const Plan *plan, const struct assignment *assignment,
                 const struct hand *hands) {
    if (!gpu || !gpu->lane)
        return;
    if (plan->path != PATH__NCCL || plan->order->rest) {
        lane_retire(gpu->lane);
        return;
    }
    const struct settings *settings = &assignment->settings;
    gpu->generation = assignment->generation;
    gpu->stall_ms = settings->membership.stall_ms;
    gpu->first_step = plan->start->step + 1;
    lane_begin(gpu->lane,
               &(struct lane_plan){.generation = assignment->generation,
                                   .group = plan->group,
                                   .rank = assignment->rank,
                                   .ranks = assignment->workers,
                                   .hands = hands,
                                   .bucketing = bucketing_of(settings, assignment->ready_order),
                                   .compress = settings->reducer.compression == COMPRESSION_BF16,
                                   .any_order = settings->reducer.order == SUM_ORDER_ANY});
}

void gpu_direct(struct gpu *gpu, const Message *message) {
    if (!gpu || !gpu->generation)
        return;
    if (message->body_case == MESSAGE__BODY_LAUNCH) {
        gpu->launched_ms = clock_ms();
        lane_launch(gpu->lane, message->step, message->launch->buckets, message->launch->weight);
    } else if (message->group_id->id.len == LANE_ID_BYTES) {
        lane_give_id(gpu->lane, message->group_id->id.data);
    }
}

bool gpu_is_quiet(struct gpu *gpu) {
    return !gpu || !gpu->lane || lane_quiet(gpu->lane);
}

/* Exiting could cost the only copy of the state. Leaving does not: membership lets go of a worker
 * only once the state is safe elsewhere. */
static void bow_out(struct worker_core *core, const char *cause) {
    log_line("%s, so this worker is leaving", cause);
    worker_leave(core);
    worker_trouble(core, worker_generation(core), cause);
}

static void take_lane_event(struct gpu *gpu, struct worker_core *core, struct lane_event *event) {
    switch (event->kind) {
    case LANE_ID_MADE: {
        GroupId *id = PART(GroupId, group_id, .id = {LANE_ID_BYTES, event->id});
        worker_send(core, WIRE(GROUP_ID, group_id, id, gpu->generation, gpu->first_step), NULL);
        break;
    }
    case LANE_REDUCED:
        gpu->launched_ms = 0;
        worker_send(core, WIRE(REDUCED, reduced, SIGNAL_PART, gpu->generation, event->step), NULL);
        break;
    case LANE_FAILED:
        worker_trouble(core, gpu->generation, event->error.text);
        break;
    case LANE_QUIET:
        worker_became_quiet(core);
        break;
    case LANE_STUCK:
        gpu->lane_is_stuck = true;
        bow_out(core, event->error.text);
        break;
    }
}

void gpu_attend(struct gpu *gpu, struct worker_core *core) {
    size_t passed = atomic_exchange(&gpu->fences_passed, 0);
    if (gpu->has_failed) {
        /* After a fault the slots hold garbage, which must never be offered. */
        worker_fail(core, "work on its GPU has failed");
        pthread_cond_signal(&gpu->job->changed);
    } else if (passed) {
        /* Offers are cumulative, and one for an earlier step or generation is void. */
        const struct fence *last = &gpu->fences[passed - 1];
        worker_offer(core, last->generation, last->step, last->buckets);
        gpu->fence_count -= passed;
        memmove(gpu->fences, gpu->fences + passed, gpu->fence_count * sizeof *gpu->fences);
    }
    for (struct lane_event event; gpu->lane && lane_poll(gpu->lane, &event);)
        take_lane_event(gpu, core, &event);
    /* NCCL has no timeout of its own. */
    if (gpu->launched_ms && clock_ms() - gpu->launched_ms > gpu->stall_ms)
        worker_trouble(core, gpu->generation, "NCCL has made no progress for membership.stall");
}

uint64_t gpu_busy_ms(const struct gpu *gpu) {
    return gpu->fence_count ? clock_ms() - gpu->fences->placed_ms : 0;
}

static bool is_staged(const struct gpu *gpu) {
    return gpu->job->assignment.path == PATH__HOST_MEMORY;
}

void gpu_prepare_path(struct gpu *gpu) {
    reknit *job = gpu->job;
    struct block *host = job->host_tensors;
    if (!is_staged(gpu) || job->assignment.rests || gpu->pinned_host_tensors)
        return;
    struct error error;
    if (shared_memory_populate(host, &error) &&
        job->device->ops->pin(job->device, host->data, host->bytes, &error)) {
        gpu->pinned_host_tensors = host;
        return;
    }
    error_prefix(&error, "cannot stage through host memory");
    pthread_mutex_lock(&job->lock);
    bow_out(job->core, error.text);
    pthread_mutex_unlock(&job->lock);
}

/* To the same place in the host's copy of the arena. */
static void stage_bucket(struct gpu *gpu, uint32_t bucket) {
    const reknit *job = gpu->job;
    const struct hand *hand = &job->assignment.hand;
    struct span span = layout_span(job->layout, bucket, 0, SIZE_MAX);
    struct operand operands[MAX_TREE_DEPTH];
    size_t count = arena_operands(&job->arena, hand, hand->shares, &span, operands);
    for (const struct operand *operand = operands; operand < operands + count; operand++) {
        const char *data = operand->input.data;
        if (memchr(operand->present, true, span.entry_count))
            gpu->side->ops->copy(gpu->side, job->host_tensors->data + (data - job->arena.tensors),
                                 data, span.elements * dtype_bytes(operand->input.dtype));
    }
}

static void pass_fence(void *context, bool succeeded) {
    struct gpu *gpu = context;
    if (!succeeded)
        gpu->has_failed = true;
    gpu->fences_passed++;
    wake_agent(gpu);
}

bool gpu_offer_when_ready(struct gpu *gpu, uint32_t first, uint32_t end) {
    reknit *job = gpu->job;
    /* Even an event would make the GPU switch to this process, away from whoever is using it. */
    struct error ignored;
    if (!is_staged(gpu) && job->queue->ops->idle(job->queue) &&
        job->queue->ops->wait(job->queue, &ignored))
        return false;
    gpu->side->ops->follow(gpu->side, job->queue);
    for (uint32_t bucket = first; is_staged(gpu) && bucket < end; bucket++)
        stage_bucket(gpu, bucket);

    pthread_mutex_lock(&job->lock);
    gpu->fences =
        reserve(gpu->fences, &gpu->fence_capacity, gpu->fence_count + 1, sizeof *gpu->fences);
    gpu->fences[gpu->fence_count++] =
        (struct fence){job->task.generation, job->task.stamp.step + 1, end, clock_ms()};
    pthread_mutex_unlock(&job->lock);
    gpu->side->ops->notify(gpu->side, pass_fence, gpu);
    return true;
}

void gpu_fetch_result(struct gpu *gpu) {
    const reknit *job = gpu->job;
    for (uint32_t i = 0; is_staged(gpu) && i < job->layout->bucket_count; i++) {
        const struct bucket *bucket = &job->layout->buckets[i];
        if (memchr(arena_result_presence(&job->arena) + bucket->first_entry, true,
                   bucket->entry_count))
            job->queue->ops->copy(job->queue, job->arena.tensors + bucket->offset,
                                  job->host_tensors->data + bucket->offset,
                                  bucket->elements * dtype_bytes(bucket->dtype));
    }
    job->queue->ops->flush(job->queue);
}
