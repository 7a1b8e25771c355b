/* The trainer's calls for workers.on_failure: replace. */
#include "services/worker/session.h"

/* False if ranks are not fixed. */
static bool get_fixed_rank(reknit *job, FixedRank *fixed_rank) {
    pthread_mutex_lock(&job->lock);
    bool is_fixed = job->core && worker_get_fixed_rank(job->core, fixed_rank);
    pthread_mutex_unlock(&job->lock);
    return is_fixed;
}

bool reknit_has_fixed_ranks(reknit *job) {
    FixedRank fixed_rank;
    return get_fixed_rank(job, &fixed_rank);
}

int reknit_get_fixed_rank(reknit *job) {
    FixedRank fixed_rank;
    return get_fixed_rank(job, &fixed_rank) && fixed_rank.has_rank ? (int)fixed_rank.rank : -1;
}

void reknit_set_consistent(reknit *job, bool is_consistent) {
    pthread_mutex_lock(&job->lock);
    if (job->core)
        worker_set_consistent(job->core, is_consistent);
    pthread_mutex_unlock(&job->lock);
}

void reknit_request_checkpoint(reknit *job) {
    pthread_mutex_lock(&job->lock);
    if (job->core)
        worker_request_checkpoint(job->core);
    pthread_mutex_unlock(&job->lock);
}

reknit_state_task reknit_get_state_task(reknit *job) {
    pthread_mutex_lock(&job->lock);
    reknit_state_task task = job->core ? worker_get_state_task(job->core) : REKNIT_NO_STATE_TASK;
    pthread_mutex_unlock(&job->lock);
    return task;
}
