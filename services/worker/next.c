/* reknit_next: carries out the core's tasks until one of them is the trainer's. */
#include <stdlib.h>

#include "common/io/clock.h"
#include "services/worker/drilled.h"
#include "services/worker/extras.h"
#include "services/worker/finite_check.h"
#include "services/worker/gpu.h"
#include "services/worker/values.h"

static void await_task(reknit *job, uint64_t deadline_ms) {
    pthread_mutex_lock(&job->lock);
    job->busy_since_ms = 0;
    do
        job->task = worker_next(job->core);
    while (job->task.kind == TASK_WAIT && session_wait(job, deadline_ms));

    job->busy_since_ms = clock_ms();
    pthread_mutex_unlock(&job->lock);
}

static void adopt_plan(reknit *job) {
    assignment_release(&job->assignment);
    job->assignment = *job->task.assignment;
    free(job->task.assignment);
    const struct bucketing bucketing =
        bucketing_of(&job->assignment.settings, job->assignment.ready_order);
    struct layout *layout = layout_arrange(&job->model, &bucketing);
    if (!session_fit_arena(job, layout)) {
        layout_free(layout);
        return;
    }
    layout_free(job->layout);
    job->layout = layout;
    if (job->gpu)
        gpu_prepare_path(job->gpu);
}

static void describe_work(const reknit *job, reknit_task what, uint64_t step, reknit_work *work) {
    const struct schedule *schedule = &job->schedule;
    *work =
        (reknit_work){.what = what,
                      .step = step,
                      .steps = schedule->steps,
                      .epoch = schedule_epoch(schedule, MAX(step, 1)),
                      .seed = schedule_seed(schedule, step, schedule->shares),
                      .shares = schedule->is_per_worker ? job->assignment.shares : schedule->shares,
                      .generation = generation_number(job->assignment.generation),
                      .rank = job->assignment.rank,
                      .workers = job->assignment.workers};
}

static reknit_status report_end(reknit *job, reknit_work *work) {
    describe_work(job, REKNIT_DONE, job->task.stamp.step, work);
    if (job->arena_failure.text[0])
        return session_refuse(job, REKNIT_FAILED, "%s", job->arena_failure.text);
    if (job->task.outcome == OUTCOME__FINISHED || job->task.outcome == OUTCOME__STOPPED)
        return REKNIT_OK;
    return session_refuse(job,
                          job->task.outcome == OUTCOME__REFUSED ? REKNIT_MISMATCH : REKNIT_FAILED,
                          "%s", job->task.verdict);
}

static bool carry_out(reknit *job, struct error *error) {
    switch (job->task.kind) {
    case TASK_ADOPT:
        adopt_plan(job);
        return true;
    case TASK_IMPORT:
        return duty_import(job, error);
    case TASK_BEGIN:
        job->offered_buckets = 0;
        values_begin_step(job->values);
        session_fit_memory(job);
        return finite_check_sample(job, error);
    case TASK_EXPORT:
        duty_export(job);
        return true;
    case TASK_AUDIT:
        return (!job->task.is_past_last_step || finite_check_all(job, error)) &&
               duty_audit(job, error);
    case TASK_SEND_VALUES:
        values_send(job->values, job->task.index);
        return true;
    case TASK_OFFER:
        share_offer(job, job->layout->bucket_count);
        return true;
    default:
        return true;
    }
}

/* False if the task is the library's own. */
static bool hand_to_trainer(reknit *job, reknit_work *work) {
    uint64_t step = job->task.stamp.step;
    switch (job->task.kind) {
    case TASK_WAIT:
        describe_work(job, REKNIT_WAIT, step, work);
        return true;
    case TASK_COMPUTE:
        describe_work(job, REKNIT_COMPUTE, step + 1, work);
        share_begin(job, work);
        if (job->drilled)
            drilled_note_share(job, work);
        return true;
    case TASK_UPDATE:
        describe_work(job, REKNIT_UPDATE, step, work);
        if (job->gpu)
            gpu_fetch_result(job->gpu);
        values_apply(job->values);
        return true;
    case TASK_EVALUATE:
        describe_work(job, REKNIT_EVALUATE, step, work);
        duty_forget_summary(job);
        return true;
    default:
        return false;
    }
}

static void describe_errand(reknit *job, reknit_work *work) {
    if (job->errand != ERRAND_LOAD)
        extra_list_clear(&job->extras->saved);
    describe_work(job, job->errand == ERRAND_LOAD ? REKNIT_LOAD : REKNIT_SAVE, job->task.stamp.step,
                  work);
}

/* Goes on with the task that the trainer has run an errand for. */
static bool end_errand(reknit *job, struct error *error) {
    if (job->errand == ERRAND_LOAD) {
        job->errand = ERRAND_SAVE_AFTER_LOAD;
        return true;
    }
    bool has_loaded = job->errand == ERRAND_SAVE_AFTER_LOAD;
    job->errand = ERRAND_NONE;
    extra_list_sort(&job->extras->saved);
    job->extras->is_current = true;
    if (has_loaded)
        return duty_finish_import(job, error);
    /* A trainer may find in REKNIT_SAVE that its state has changed since the iteration began. */
    pthread_mutex_lock(&job->lock);
    job->extras->is_current = worker_is_consistent(job->core);
    if (!job->extras->is_current)
        worker_decline_state_tasks(job->core, job->task.generation);
    pthread_mutex_unlock(&job->lock);
    return !job->extras->is_current || carry_out(job, error);
}

static bool may_go_on(reknit *job) {
    if (!job->core)
        return false;
    pthread_mutex_lock(&job->lock);
    const struct attendance *attendance = worker_attendance(job->core);
    bool may = worker_has_ended(job->core) || attendance_finishes(attendance) ||
               (job->has_started && (!attendance_is_waiting(attendance) || job->is_interrupted));
    pthread_mutex_unlock(&job->lock);
    return may;
}

reknit_status reknit_next(reknit *job, void *stream, int timeout_ms, reknit_work *work) {
    if (!may_go_on(job))
        return session_refuse(job, REKNIT_INVALID,
                              "reknit_next comes after reknit_start, and not during a meeting");
    uint64_t deadline_ms = deadline_after(timeout_ms);
    job->queue->ops->adopt(job->queue, stream);
    if (job->drilled && job->task.kind == TASK_UPDATE)
        drilled_note_state(job);
    if (!job->has_failed && job->task.kind == TASK_COMPUTE && job->share.is_spoiled)
        reknit_abandon(job);
    if (!job->has_failed && job->task.kind == TASK_COMPUTE)
        job->has_failed = !share_end(job, &job->error);
    if (!job->has_failed && job->errand)
        job->has_failed = !end_errand(job, &job->error);
    while (!job->has_failed) {
        if (job->errand) {
            describe_errand(job, work);
            return REKNIT_OK;
        }
        await_task(job, deadline_ms);
        if (job->task.kind == TASK_END)
            return report_end(job, work);
        if (job->drilled)
            drilled_before_task(job);
        if (hand_to_trainer(job, work)) {
            if (job->extras && work->what != REKNIT_WAIT)
                job->extras->is_current = false;
            if (work->what == REKNIT_UPDATE)
                job->has_failed = !finite_check_register_trained(job, &job->error);
            return job->has_failed ? REKNIT_FAILED : REKNIT_OK;
        }
        if (duty_needs_extras(job))
            job->errand = ERRAND_SAVE;
        else
            job->has_failed = !carry_out(job, &job->error);
    }
    job->task.kind = TASK_WAIT;
    return REKNIT_FAILED;
}

bool reknit_peek(reknit *job, uint64_t step, uint32_t index, reknit_work *work) {
    describe_work(job, REKNIT_COMPUTE, step, work);
    if (!step || step > job->schedule.steps || index >= job->assignment.hand.shares)
        return false;
    if (!job->peeked_samples)
        job->peeked_samples = allocate(schedule_share_capacity(&job->schedule), sizeof(uint64_t));
    share_describe(job, index, job->peeked_samples, work);
    return true;
}

const uint64_t *reknit_members(const reknit *job) {
    return job->assignment.members;
}

void reknit_defer_joiners(reknit *job, bool defers) {
    pthread_mutex_lock(&job->lock);
    if (job->core)
        worker_defer_joiners(job->core, defers);
    pthread_mutex_unlock(&job->lock);
}

int reknit_bucket(const reknit *job, int id) {
    return session_has_slot(job, id) ? (int)job->layout->entries[job->layout->entry_of[id]].bucket
                                     : -1;
}
