/* One share: its slot, its beginning and its end. */
#include <inttypes.h>
#include <string.h>

#include "common/io/fault_point.h"
#include "services/worker/gpu.h"
#include "services/worker/readiness.h"
#include "services/worker/values.h"

/* Before the `index`th share, the finished siblings on top of the stack become their parent. */
static void merge_siblings(reknit *job, uint32_t index) {
    if (!index || index % 2)
        return;
    const struct arena *arena = &job->arena;
    uint32_t parent = arena_slot_of(index) - 1;
    struct operand operands[MAX_TREE_DEPTH];
    size_t count = 0;
    for (uint32_t bucket = 0; bucket < job->layout->bucket_count; bucket++) {
        struct span span = layout_span(job->layout, bucket, 0, SIZE_MAX);
        count = arena_operands(arena, &job->assignment.hand, index, &span, operands) - parent;
        void *sum = arena_sum(arena, parent, &span);
        reduce(job->queue,
               &(struct reduction){.span = span,
                                   .operands = operands + parent,
                                   .operand_count = count,
                                   .outputs = &sum,
                                   .output_count = 1,
                                   .output_dtype = dtype_wide(span.bucket->dtype),
                                   .divisor = 1,
                                   .compress = job->assignment.settings.reducer.compression ==
                                               COMPRESSION_BF16});
        reduce_presence(&span, operands + parent, count,
                        arena_slot_presence(arena, parent) + span.first_entry);
    }
    arena_notes(arena)->weights[parent] = reduce_weight(operands + parent, count);
}

void share_describe(const reknit *job, uint32_t index, uint64_t *room, reknit_work *work) {
    const struct schedule *schedule = &job->schedule;
    work->share = hand_share(&job->assignment.hand, index);
    work->seed = schedule_seed(schedule, work->step, work->share);
    work->samples = room;
    if (schedule->is_per_worker)
        return;
    work->sample_count = schedule_share_size(schedule, work->step, work->share);
    schedule_share_samples(schedule, work->step, work->share, room);
}

void share_begin(reknit *job, reknit_work *work) {
    const struct schedule *schedule = &job->schedule;
    uint32_t index = job->task.index;
    share_describe(job, index, job->samples, work);
    merge_siblings(job, index);
    values_begin_share(job->values);
    job->queue->ops->flush(job->queue);

    job->share = (struct share){.slot = arena_slot_of(index),
                                .is_last = index + 1 == job->assignment.hand.shares};
    memset(arena_slot_presence(&job->arena, job->share.slot), 0, job->layout->entry_count);
    readiness_begin_share(job->readiness, job->layout);

    struct arena_notes *notes = arena_notes(&job->arena);
    notes->weights[job->share.slot] =
        schedule->is_per_worker
            ? 1
            : (double)work->sample_count / (double)schedule_share_size(schedule, work->step, 0);
    notes->computing_share = work->share;
    notes->computing_step = work->step;
}

/* Share 0 speaks for all, so that there is one opinion whoever computes it. */
static void propose_order(reknit *job) {
    const struct task *task = &job->task;
    uint32_t *order = readiness_better_order(job->readiness, !job->assignment.ready_order);
    ReadyOrder *proposal =
        PART(ReadyOrder, ready_order, .tensors = order, .n_tensors = job->layout->entry_count);
    if (order)
        session_send(
            job, WIRE(READY_ORDER, ready_order, proposal, task->generation, task->stamp.step + 1),
            NULL);
}

bool share_end(reknit *job, struct error *error) {
    struct arena_notes *notes = arena_notes(&job->arena);
    if (!values_end_share(job->values, job->task.index, notes->weights[job->share.slot], error))
        return false;
    notes->computing_step = 0;
    if (notes->computing_share == 0)
        propose_order(job);
    pthread_mutex_lock(&job->lock);
    worker_computed(job->core);
    pthread_mutex_unlock(&job->lock);
    return true;
}

void share_discard(reknit *job) {
    if (job->task.kind != TASK_COMPUTE)
        return;
    values_abandon_share(job->values);
    arena_notes(&job->arena)->computing_step = 0;
    job->task.kind = TASK_WAIT;
}

reknit_status reknit_abandon(reknit *job) {
    if (job->task.kind != TASK_COMPUTE)
        return session_refuse(job, REKNIT_INVALID, "there is no share to abandon");
    /* A share that always fails is as bad as one that always kills, and is dealt with as one. */
    uint64_t step = job->task.stamp.step + 1;
    job->abandoned.times = job->abandoned.step == step ? job->abandoned.times + 1 : 1;
    job->abandoned.step = step;
    if (job->abandoned.times >= job->assignment.settings.workers.crash_limit) {
        job->has_failed = true;
        return session_refuse(job, REKNIT_FAILED,
                              "step %" PRIu64 " has been abandoned workers.crash_limit times",
                              step);
    }
    share_discard(job);
    pthread_mutex_lock(&job->lock);
    worker_abandon(job->core, &job->task);
    pthread_mutex_unlock(&job->lock);
    return REKNIT_OK;
}

void share_offer(reknit *job, uint32_t buckets) {
    uint32_t first = job->offered_buckets;
    if (buckets <= first)
        return;
    job->offered_buckets = buckets;
    uint64_t step = job->task.stamp.step + 1;
    if (!job->gpu || !gpu_offer_when_ready(job->gpu, first, buckets)) {
        pthread_mutex_lock(&job->lock);
        worker_offer(job->core, job->task.generation, step, buckets);
        pthread_mutex_unlock(&job->lock);
    }
    fault_point(POINT_REDUCE, step, buckets - 1);
}
