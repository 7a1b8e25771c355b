/* The trainer's calls for meetings. */
#include <string.h>

#include "common/io/clock.h"
#include "services/worker/session.h"

enum { MAX_PURPOSE_BYTES = 256 };

static reknit_status bring(reknit *job, const Motion *motion, bool is_passing) {
    if (!job->agent || !job->queue)
        return session_refuse(job, REKNIT_INVALID, "meetings come after reknit_open");
    session_become_guest(job);
    Occasion unknown = OCCASION__INIT;
    Motion whole = *motion;
    whole.occasion = &unknown;
    whole.name = job->name;
    Motion *copy = wire_copy(&whole);
    pthread_mutex_lock(&job->lock);
    struct attendance *attendance = worker_attendance(job->core);
    bool is_free = !attendance_is_waiting(attendance) || worker_has_ended(job->core);
    if (is_free)
        attendance_bring(attendance, copy, is_passing);
    if (is_free && motion->stance == STANCE__FINISHES && !attendance_finishes(attendance))
        worker_fail(job->core, "the job has gone on without this worker");
    pthread_mutex_unlock(&job->lock);
    if (is_free)
        return REKNIT_OK;
    wire_free(copy);
    return session_refuse(job, REKNIT_INVALID, "the last meeting is not over");
}

reknit_status reknit_meet(reknit *job, const char *purpose, const void *data, size_t bytes,
                          bool is_passing) {
    if (!purpose || strlen(purpose) > MAX_PURPOSE_BYTES || (bytes && !data) || bytes >= GIB)
        return session_refuse(job, REKNIT_INVALID,
                              "a meeting takes a purpose of at most %d bytes, and under 1 GiB of "
                              "data from each worker",
                              MAX_PURPOSE_BYTES);
    return bring(job,
                 PART(Motion, motion, .stance = STANCE__ATTENDS, .purpose = (char *)purpose,
                      .data = {bytes, (uint8_t *)data}),
                 is_passing);
}

/* A replacement reaches this all-gather only once it has the state, which this worker may have to
 * export first. In REKNIT_UPDATE the trainer is on its way to reknit_next. */
static bool must_interrupt(const reknit *job) {
    return job->task.kind != TASK_UPDATE && attendance_is_waiting(worker_attendance(job->core)) &&
           worker_has_state_tasks(job->core);
}

reknit_status reknit_await(reknit *job, int timeout_ms, reknit_meeting *meeting) {
    if (!job->core)
        return session_refuse(job, REKNIT_INVALID, "reknit_await comes after reknit_meet");
    uint64_t deadline_ms = deadline_after(timeout_ms);
    pthread_mutex_lock(&job->lock);
    job->busy_since_ms = 0;
    const struct attendance *attendance = worker_attendance(job->core);
    while (attendance_is_waiting(attendance) && !worker_has_ended(job->core) &&
           !must_interrupt(job) && session_wait(job, deadline_ms))
        continue;
    job->busy_since_ms = clock_ms();
    *meeting =
        (reknit_meeting){.state = worker_has_ended(job->core) ? REKNIT_OVER : REKNIT_PENDING};
    bool agree = meeting->state == REKNIT_OVER || attendance_is_waiting(attendance) ||
                 attendance_outcome(attendance, meeting, &job->error);
    job->is_interrupted = must_interrupt(job);
    pthread_mutex_unlock(&job->lock);
    if (job->is_interrupted) {
        meeting->state = REKNIT_INTERRUPTED;
        share_discard(job);
    }
    return agree ? REKNIT_OK : REKNIT_INVALID;
}

reknit_status reknit_finish(reknit *job) {
    reknit_status status =
        bring(job,
              PART(Motion, motion, .stance = STANCE__FINISHES, .purpose = "the end of its program",
                   .summary = job->summary, .n_summary = job->summary_count),
              false);
    if (status == REKNIT_OK)
        share_discard(job);
    return status;
}
