#include <dirent.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/io/checkpoint_files.h"
#include "common/io/files.h"
#include "common/io/history_tail.h"
#include "common/settings/patience.h"
#include "services/cli/supervision.h"

enum {
    /* Enough to notice that a service is frozen, replace it, and let the new one catch up. */
    END_PATIENCE_LEASES = 3,
    /* Progress comes several times in this long. */
    PROGRESS_LAG_MS = 500,
    /* Membership's End can trail that of a reducer which it told first. */
    MEMBERSHIP_LAG_MS = 200,
    /* After a finished job a worker may take as long as it likes; after any other, this long. */
    FAREWELL_MS = 10000,
    /* A script that has failed leaves the job at once, and may take this long to exit. */
    WINDING_DOWN_MS = 3000,
    /* For a stop's checkpoint, beyond the stall time that the shares in progress may take. */
    LAST_CHECKPOINT_MS = 60000,
    /* For hosts elsewhere to hear of the end, which they can only while membership lives. */
    TELLING_MS = 5000,
    /* A host that has been in no plan yet may be in the one that is on its way. */
    NEWCOMER_DRAIN_MS = 2000,
};

static void reach_verdict(struct supervisor *s, Outcome outcome, enum exit_status status,
                          const char *reason) {
    if (s->verdict.reached)
        return;
    s->verdict = (struct verdict){.reached = true, .outcome = outcome, .status = status};
    SET_TEXT(s->verdict.reason.text, reason);
}

void ending_accept(struct supervisor *s, const End *end) {
    enum exit_status status = end->outcome == OUTCOME__REFUSED  ? EXIT_BAD_INPUT
                              : end->outcome == OUTCOME__FAILED ? EXIT_JOB_FAILED
                                                                : EXIT_OK;
    reach_verdict(s, end->outcome, status, end->reason);
    s->over = true;
}

void ending_abort(struct supervisor *s, enum exit_status status, const struct error *reason) {
    reach_verdict(s, OUTCOME__FAILED, status, reason->text);
    s->over = true;
}

void ending_give_up(struct supervisor *s, enum exit_status status, const struct error *reason) {
    reach_verdict(s, OUTCOME__FAILED, status, reason->text);
    /* The job would take the death of a guest's reducer for a fault, so a guest always drains. */
    if (!s->membership || (s->contacted && s->headway.commits > 0 && s->job_workers > 0))
        ending_request_stop(s, FAREWELL_MS);
    else
        s->over = true;
}

void ending_request_stop(struct supervisor *s, uint64_t grace_ms) {
    if (s->stopping)
        return;
    s->stopping = true;
    s->stop_asked_ms = s->unsafe_ms = s->now_ms;
    s->stop_grace_ms = grace_ms;
}

static const End *job_end(const struct supervisor *s) {
    return s->membership ? s->membership->end : NULL;
}

bool host_is_ending(const struct supervisor *s, const struct host *host) {
    return s->stopping || job_end(s) || host->reducer->end;
}

bool services_have_ended(const struct supervisor *s) {
    if (s->launch->portion == ONLY_BUFFERS)
        return s->buffers->end;
    for (size_t i = 0; i < s->host_count; i++)
        if (!s->hosts[i].reducer->end)
            return false;
    return !s->membership || s->membership->end;
}

static bool patience_is_over(struct supervisor *s, const struct child *ended) {
    return deadline_passed(s,
                           ended->end_ms + END_PATIENCE_LEASES * s->settings.membership.lease_ms);
}

/* Until its first message a service may not have its signal handler yet. */
static void pass_on_stop(struct supervisor *s) {
    enum role addressee = s->membership ? ROLE_MEMBERSHIP : ROLE_REDUCER;
    for (size_t i = 0; i < s->child_count; i++)
        if (s->children[i]->role == addressee && s->children[i]->life.heard)
            child_ask_to_go(s, s->children[i]);
}

/* ---- One host */

/* One that had not attached when the end came, or had been evicted, was not. */
static bool was_told(const struct child *worker) {
    const End *end = worker->host->reducer->end;
    for (size_t i = 0; end && i < end->n_told; i++)
        if (strcmp(end->told[i], worker->name) == 0)
            return true;
    return false;
}

static bool will_finish_alone(struct supervisor *s, const struct child *worker) {
    const struct child *reducer = worker->host->reducer;
    return was_told(worker) && !process_is_stopped(&worker->life.process) &&
           (reducer->end->outcome == OUTCOME__FINISHED ||
            !deadline_passed(s, reducer->end_ms + FAREWELL_MS));
}

/* An open-ended job is not over until the scripts are, so it may have gone on without a worker that
 * failed after the last step. */
static bool lost_worker_in_epilogue(const struct supervisor *s) {
    return s->loss_step > s->step;
}

/* Killing it would hide the status of an epilogue that has failed. Whether one has is known for
 * sure only from membership's End on. */
static bool may_be_winding_down(struct supervisor *s, const struct child *worker) {
    const struct child *reducer = worker->host->reducer;
    return s->membership && (!job_end(s) || lost_worker_in_epilogue(s)) && worker->founder &&
           reducer->end && reducer->end->outcome == OUTCOME__FINISHED &&
           !process_is_stopped(&worker->life.process) &&
           !deadline_passed(s, reducer->end_ms + WINDING_DOWN_MS);
}

/* While the job goes on without this host, its reducer would only be in the way. */
static void close_if_alone(struct supervisor *s, struct child *reducer) {
    if (!reducer->wanted || job_end(s) || reducer->end->outcome == OUTCOME__FINISHED ||
        !deadline_passed(s, reducer->end_ms + MEMBERSHIP_LAG_MS))
        return;
    display_line(&s->display, "%s has left the job: %s", reducer->name, reducer->end->reason);
    child_retire(reducer);
    child_kill(reducer);
}

/* True once the host has ended and its workers have gone. */
static bool wind_down(struct supervisor *s, struct host *host) {
    for (size_t i = 0; i < host->worker_count && host_is_ending(s, host); i++)
        child_retire(host->workers[i]);
    if (!host->reducer->end && !(job_end(s) && patience_is_over(s, s->membership)))
        return false;
    if (emergency_is_pending(s, host))
        return true;
    for (size_t i = 0; i < host->worker_count; i++)
        if (host->workers[i]->state == CHILD_RUNNING && !will_finish_alone(s, host->workers[i]) &&
            !may_be_winding_down(s, host->workers[i]))
            child_kill(host->workers[i]);
    return host_is_empty(host);
}

/* ---- The whole run */

/* A finish is the whole job's, so it outweighs what became of any one host. */
static struct child *most_telling_reducer(const struct supervisor *s) {
    struct child *chosen = s->hosts[0].reducer;
    for (size_t i = 1; i < s->host_count && chosen->end->outcome != OUTCOME__FINISHED; i++) {
        struct child *reducer = s->hosts[i].reducer;
        Outcome outcome = reducer->end->outcome;
        if (outcome == OUTCOME__FINISHED || outcome > chosen->end->outcome)
            chosen = reducer;
    }
    return chosen;
}

static void revive(struct child *service) {
    wire_free(service->end);
    service->end = NULL;
    child_want(service);
}

/* Only a reducer beside the run directory can write the checkpoints of the workers elsewhere. */
static void revive_as_keeper(struct supervisor *s, struct child *reducer) {
    display_line(&s->display, "%s starts again without workers, to keep the job's checkpoints",
                 reducer->name);
    revive(reducer);
}

/* An orchestrator stops membership in order to move it, and would not restart a container that
 * has left with status 0. So a service that runs alone stops only when it is asked itself. */
static bool outlasts(const struct supervisor *s, const End *end) {
    return s->launch->portion != WHOLE_RUN && s->launch->join && !s->stopping &&
           end->outcome == OUTCOME__STOPPED;
}

static void start_over(struct supervisor *s, struct child *service) {
    display_line(&s->display, "Waiting for the job to go on.");
    revive(service);
    s->in_job = false;
    children_resize(s, s->workers_per_host);
}

static void conclude_as_guest(struct supervisor *s, struct child *service) {
    if (!outlasts(s, service->end))
        ending_accept(s, service->end);
    else if (!service->host || service->state == CHILD_IDLE)
        start_over(s, service);
}

/* By a signal from outside the run. The built-in trainer has no work after the last step. */
static bool was_epilogue_interrupted(const struct supervisor *s, const struct life *life) {
    return life->wait_status != 0 && s->launch->command && !life->doomed && !life->asked_to_go;
}

static void fail_finished_job(struct supervisor *s, const struct error *cause) {
    struct error reason = *cause;
    error_prefix(&reason, "the job finished, but a worker then failed");
    reach_verdict(s, OUTCOME__FAILED, EXIT_JOB_FAILED, reason.text);
}

/* What a script does after its last step, such as saving the model, is part of the run. */
static void check_epilogues(struct supervisor *s) {
    for (size_t i = 0; i < s->child_count && !s->verdict.reached; i++) {
        const struct child *child = s->children[i];
        if (child->role != ROLE_WORKER || !was_told(child) ||
            child->host->reducer->end->outcome != OUTCOME__FINISHED)
            continue;
        struct error reason = s->crash;
        bool has_failed = crashed(&child->life) || was_epilogue_interrupted(s, &child->life);
        if (has_failed && ranks_are_fixed(s))
            ranks_describe_exit(s, child, &reason);
        else if (has_failed)
            describe_exit(child, true, &reason);
        else if (!child->founder || !*reason.text || !lost_worker_in_epilogue(s))
            continue;
        fail_finished_job(s, &reason);
    }
    if (*s->epilogue_loss.text && job_end(s) && job_end(s)->outcome == OUTCOME__FINISHED)
        fail_finished_job(s, &s->epilogue_loss);
}

static void conclude_without_hosts(struct supervisor *s) {
    check_epilogues(s);
    if (job_end(s)) {
        if (!s->untold_hosts || deadline_passed(s, s->membership->end_ms + TELLING_MS))
            ending_accept(s, job_end(s));
        return;
    }
    struct child *reducer = most_telling_reducer(s);
    if (!s->membership) {
        conclude_as_guest(s, reducer);
        return;
    }
    bool membership_is_needed = reducer->end->outcome == OUTCOME__FINISHED
                                    ? !patience_is_over(s, reducer)
                                    : s->job_workers > 0;
    if (!membership_is_needed)
        ending_accept(s, reducer->end);
    else if (reducer->end->outcome == OUTCOME__STOPPED && reducer->state == CHILD_IDLE)
        revive_as_keeper(s, reducer);
}

/* A start timeout of 0 asks not to wait for stragglers, not to give up before anyone is there. */
static bool nobody_came(struct supervisor *s) {
    uint64_t timeout_ms = s->settings.workers.start_timeout_ms;
    /* Workers cannot come while there is no way to membership, which has its own message. */
    return !s->contacted && !s->unreachable_ms && s->headway.commits == 0 && timeout_ms > 0 &&
           deadline_passed(s, timeout_ms + PROGRESS_LAG_MS);
}

static void check_for_workers(struct supervisor *s) {
    bool any_left = false;
    for (size_t i = 0; i < s->host_count; i++)
        any_left |= !host_is_empty(&s->hosts[i]);
    bool had_some = s->workers_per_host > 0;
    struct error reason;
    if (!any_left && had_some && *s->refusal.text && (!s->membership || s->job_workers == 0)) {
        error_set(&reason, "no worker is left: %s", s->refusal.text);
        ending_give_up(s, EXIT_BAD_INPUT, &reason);
        return;
    }
    if (any_left && nobody_came(s))
        error_set(&reason, "no worker attached to the job within workers.start_timeout (%g s)",
                  s->settings.workers.start_timeout_ms / 1e3);
    else if (!any_left && had_some && !s->settings.workers.restart && s->job_workers == 0)
        error_set(&reason, "no worker is left, and workers.restart is false");
    else
        return;
    ending_abort(s, EXIT_JOB_FAILED, &reason);
}

static bool is_epilogue_running(const struct supervisor *s) {
    for (size_t i = 0; job_end(s)->outcome == OUTCOME__FINISHED && i < s->child_count; i++) {
        const struct child *child = s->children[i];
        if (child->role == ROLE_WORKER && child->state == CHILD_RUNNING && was_told(child))
            return true;
    }
    return false;
}

static void check_stop_deadline(struct supervisor *s) {
    if (!job_end(s) && !services_have_ended(s))
        s->unsafe_ms = s->now_ms;
    uint64_t patience_ms = s->settings.membership.stall_ms + LAST_CHECKPOINT_MS;
    if (!deadline_passed(s, s->stop_asked_ms + patience_ms) &&
        !deadline_passed(s, s->unsafe_ms + MIN(s->stop_grace_ms, patience_ms)))
        return;
    struct error reason;
    error_set(&reason, "the job did not stop in time, so it was killed");
    if (job_end(s) && !is_epilogue_running(s))
        ending_accept(s, job_end(s));
    else
        ending_abort(s, EXIT_JOB_FAILED, &reason);
}

static bool may_just_go(struct supervisor *s) {
    if (s->membership || s->in_job)
        return false;
    bool has_reducer = false;
    for (size_t i = 0; i < s->host_count; i++)
        has_reducer |= s->hosts[i].reducer->state == CHILD_RUNNING;
    return !has_reducer || deadline_passed(s, s->stop_asked_ms + NEWCOMER_DRAIN_MS);
}

static void attend_to_hosts(struct supervisor *s) {
    size_t hosts_gone = 0, hosts_ending = 0;
    for (size_t i = 0; i < s->host_count; i++) {
        struct host *host = &s->hosts[i];
        hosts_ending += host_is_ending(s, host);
        if (!wind_down(s, host))
            continue;
        hosts_gone++;
        if (host->reducer->end)
            close_if_alone(s, host->reducer);
    }
    if (hosts_gone == s->host_count)
        conclude_without_hosts(s);
    else if (hosts_ending < s->host_count)
        check_for_workers(s);
}

/* The job may have ended while this service was away. */
static void check_for_membership(struct supervisor *s) {
    uint64_t patience_ms = membership_patience_ms(&s->settings, true);
    if (!deadline_passed(s, s->answered_ms + s->settings.membership.lease_ms + patience_ms))
        return;
    struct error reason;
    error_set(&reason, "membership has not answered for %g s", patience_ms / 1e3);
    ending_abort(s, EXIT_JOB_FAILED, &reason);
}

void ending_advance(struct supervisor *s) {
    if (s->launch->portion != ONLY_BUFFERS)
        attend_to_hosts(s);
    else if (s->buffers->end)
        conclude_as_guest(s, s->buffers);
    else
        check_for_membership(s);
    if (s->stopping && may_just_go(s)) {
        reach_verdict(s, OUTCOME__STOPPED, EXIT_OK, "stopped with nothing to hand over");
        s->over = true;
    } else if (s->stopping) {
        pass_on_stop(s);
        check_stop_deadline(s);
        emergency_check_blocked_stop(s);
    }
}

/* ---- After a stop */

static uint64_t find_newest_checkpoint_step(const char *run_directory) {
    char *path = file_path(run_directory, CHECKPOINT_FOLDER);
    DIR *listing = opendir(path);
    free(path);
    if (!listing)
        return 0;
    uint64_t newest_step = 0, step;
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (checkpoint_name_step(entry->d_name, &step))
            newest_step = MAX(newest_step, step);
    closedir(listing);
    return newest_step;
}

/* The history alone is not enough: if the workers die before the stop request arrives, the job may
 * already have gone back to a checkpoint. */
void ending_count_lost_steps(struct supervisor *s) {
    struct verdict *verdict = &s->verdict;
    if (!s->membership || verdict->outcome == OUTCOME__FINISHED ||
        (verdict->outcome != OUTCOME__STOPPED && !s->is_stop_requested))
        return;
    uint64_t history_step = 0, generation;
    history_tail(s->directory.path, &history_step, &generation);
    uint64_t committed_step = MAX(history_step, s->highest_committed_step);
    uint64_t saved_step = find_newest_checkpoint_step(s->directory.path);
    saved_step = MAX(saved_step, s->emergency_checkpoint_step);
    if (saved_step >= committed_step)
        return;
    error_prefix(&verdict->reason,
                 "%" PRIu64 " committed steps were lost (%" PRIu64 " to %" PRIu64 ")",
                 committed_step - saved_step, saved_step + 1, committed_step);
    if (verdict->status == EXIT_OK)
        verdict->status = EXIT_JOB_FAILED;
}
