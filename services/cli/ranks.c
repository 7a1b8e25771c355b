/* Decides whether the failure of a worker of fixed rank restarts all ranks, replaces that one, or
 * ends the run. */
#include <inttypes.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>

#include "common/base/text.h"
#include "common/io/lifeline.h"
#include "services/cli/supervision.h"

/* Every rank waits for it, and the number of tries is limited anyway. */
enum { MAX_BACKOFF_MS = 250 };

/* Among the workers of a failed attempt, the highest of these explains the failure. */
enum exit_kind {
    EXIT_KIND_UNRELATED, /* status 0, or killed by the supervisor */
    EXIT_KIND_RESTART_REQUEST,
    EXIT_KIND_KILLED_AFTER_EXCEPTION,
    EXIT_KIND_FAILURE,
};

void ranks_initialize(struct supervisor *s) {
    if (s->launch->options)
        s->ranks.mode = RECOVERY_MODE__RESTART_ALL_RANKS;
    recovery_mark_start(s);
}

bool ranks_are_fixed(const struct supervisor *s) {
    return s->ranks.mode != RECOVERY_MODE__RESTART_WORKER;
}

size_t ranks_get_local_rank(const struct supervisor *s, const struct child *worker) {
    size_t index = 0;
    while (worker->host->workers[index] != worker)
        index++;
    return (size_t)(worker->host - s->hosts) * s->workers_per_host + index;
}

uint64_t ranks_get_rank(const struct supervisor *s, const struct child *worker) {
    const struct launch_options *options = s->launch->options;
    uint64_t node_rank = options && !options->has_dynamic_ranks ? options->node_rank : 0;
    return node_rank * s->workers_per_host + ranks_get_local_rank(s, worker);
}

void ranks_describe_exit(const struct supervisor *s, const struct child *worker,
                         struct error *text) {
    const struct life *life = &worker->life;
    const struct launch_options *options = s->launch->options;
    if (*life->rejection.text) {
        describe_exit(worker, true, text);
        return;
    }
    char exit_description[NAME_BYTES], last_line[LAST_LINE_BYTES] = "";
    wait_status_describe(life->wait_status, exit_description, sizeof exit_description);
    bool was_killed_after_exception = life->doomed && output_ends_in_exception(&life->output);
    if (crashed(life) || was_killed_after_exception)
        output_last_line(&life->output, last_line);
    if (options && !options->has_dynamic_ranks)
        error_set(text, "rank %" PRIu64 " (%s)", ranks_get_rank(s, worker), worker->name);
    else
        error_set(text, "%s", worker->name);
    text_append(text->text, sizeof text->text, " %s%s%s",
                life->is_unresponsive        ? "was unresponsive and has been killed"
                : was_killed_after_exception ? "raised an exception"
                                             : exit_description,
                *last_line ? ": " : "", last_line);
}

static enum exit_kind classify_exit(const struct life *life) {
    int status = life->wait_status;
    if (*life->rejection.text)
        return EXIT_KIND_FAILURE;
    if (WIFEXITED(status) && WEXITSTATUS(status) == EXIT_RESTART_RANKS)
        return EXIT_KIND_RESTART_REQUEST;
    if (life->doomed && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL)
        return output_ends_in_exception(&life->output) ? EXIT_KIND_KILLED_AFTER_EXCEPTION
                                                       : EXIT_KIND_UNRELATED;
    return status == 0 ? EXIT_KIND_UNRELATED : EXIT_KIND_FAILURE;
}

/* ---- Limits */

/* Without a Loop, steps are numbered from 1 in each attempt, so the highest step so far is no
 * measure of progress. A failure that repeats itself does so at the same step. */
static void count_failure(struct supervisor *s) {
    struct ranks *ranks = &s->ranks;
    const struct child *replaced = ranks->recovery.replaced_worker;
    ranks->restart_count++;
    bool is_productive = replaced ? replaced->life.at_start.highest_step < s->headway.highest_step
                                  : ranks->recovery.step > ranks->last_failure_step;
    ranks->unproductive_count = is_productive ? 1 : ranks->unproductive_count + 1;
    ranks->last_failure_step = ranks->recovery.step;
}

/* Ends the run if the failure that is being recovered from must not be retried. `worker` caused it,
 * or is NULL. After status 2, as for replicas that have diverged, a restart could resume from the
 * script's own wrong result and succeed. */
static bool enforce_restart_limit(struct supervisor *s, const struct child *worker) {
    const struct launch_options *options = s->launch->options;
    struct ranks *ranks = &s->ranks;
    struct error reason = ranks->recovery.cause;
    if (worker && WIFEXITED(worker->life.wait_status) &&
        WEXITSTATUS(worker->life.wait_status) == EXIT_BAD_INPUT)
        error_prefix(&reason, "status 2 is not retried");
    else if (!s->settings.workers.restart)
        error_prefix(&reason, "workers.restart is false");
    else if (options && ranks->restart_count > options->max_restarts)
        error_prefix(&reason, "no restart is left (--max-restarts %" PRIu64 ")",
                     options->max_restarts);
    else if (!options && ranks->unproductive_count > deaths_get_retry_limit(s))
        error_prefix(&reason, "giving up after %u tries with no progress",
                     ranks->unproductive_count);
    else
        return false;
    ranks->recovery.is_unreported = false;
    ranks_fail(s, &reason);
    return true;
}

/* ---- Restarting all ranks */

static void begin_restart(struct supervisor *s, uint64_t attempt) {
    struct ranks *ranks = &s->ranks;
    if (!ranks->is_restarting) {
        struct rank_recovery *recovery = &ranks->recovery;
        /* A replacement that turns out to be impossible is one failure, not two. */
        ranks->follows_replacement =
            recovery->is_unreported && recovery->replaced_worker && !recovery_get_new_step(s);
        if (ranks->follows_replacement) {
            recovery->replaced_worker = NULL;
            recovery->restarted_ns = 0;
        } else {
            recovery_begin(s, NULL);
        }
    }
    ranks->is_restarting = true;
    ranks->attempt = attempt;
    for (size_t i = 0; i < s->child_count; i++) {
        struct child *child = s->children[i];
        if (child->role != ROLE_WORKER)
            continue;
        if (child->state == CHILD_DUE)
            child->state = CHILD_IDLE;
        /* A reducer can report a death before it can be reaped. */
        if (child->state == CHILD_RUNNING && !process_is_exiting(&child->life.process))
            child_kill(child);
    }
}

/* The worker whose exit best explains the restart, or NULL. */
static const struct child *find_first_failure(const struct supervisor *s) {
    const struct child *first = NULL;
    enum exit_kind first_kind = EXIT_KIND_UNRELATED;
    for (size_t i = 0; i < s->child_count; i++) {
        const struct child *child = s->children[i];
        if (!child->life.is_exit_claimed || !child->wanted)
            continue;
        enum exit_kind kind = classify_exit(&child->life);
        if (kind > first_kind ||
            (first && kind == first_kind && child->life.exit_index < first->life.exit_index)) {
            first = child;
            first_kind = kind;
        }
    }
    return first;
}

/* Fills in the recovery's cause, and returns whether the restart is for a new failure. */
static bool determine_cause(struct supervisor *s, const struct child *first) {
    struct ranks *ranks = &s->ranks;
    struct rank_recovery *recovery = &ranks->recovery;
    enum exit_kind kind = first ? classify_exit(&first->life) : EXIT_KIND_UNRELATED;
    if (ranks->follows_replacement && kind <= EXIT_KIND_RESTART_REQUEST)
        return false;
    recovery->is_failure = first || !ranks->is_resizing;
    if (first)
        ranks_describe_exit(s, first, &recovery->cause);
    else
        error_set(&recovery->cause, "%s",
                  ranks->is_resizing ? "the world size changes"
                                     : "a rank has failed on another node");
    return recovery->is_failure;
}

static void finish_restart(struct supervisor *s) {
    struct ranks *ranks = &s->ranks;
    for (size_t i = 0; i < s->host_count; i++)
        if (!host_is_empty(&s->hosts[i]))
            return;
    ranks->is_restarting = false;
    struct rank_recovery *recovery = &ranks->recovery;
    const struct child *first = find_first_failure(s);
    bool is_new_failure = determine_cause(s, first);
    ranks->is_resizing = false;
    if (is_new_failure) {
        count_failure(s);
        if (enforce_restart_limit(s, first))
            return;
    }
    if (ranks->stop_signal || host_is_ending(s, s->hosts)) {
        recovery->is_unreported = false;
        ranks->failure = recovery->cause;
        return;
    }
    ranks->mode = RECOVERY_MODE__RESTART_ALL_RANKS;
    recovery_mark_start(s);
    for (size_t i = 0; i < s->child_count; i++) {
        struct child *child = s->children[i];
        if (child->role != ROLE_WORKER || !child->wanted)
            continue;
        child_want(child);
        if (recovery->is_failure && !s->launch->options)
            child->due_ms = s->now_ms + MIN(deaths_get_backoff_ms(ranks->unproductive_count - 1),
                                            MAX_BACKOFF_MS);
    }
}

/* ---- Replacing one rank */

static void begin_replacement(struct supervisor *s, struct child *worker) {
    struct ranks *ranks = &s->ranks;
    recovery_begin(s, worker);
    ranks->recovery.is_failure = true;
    ranks_describe_exit(s, worker, &ranks->recovery.cause);
    count_failure(s);
    if (enforce_restart_limit(s, worker))
        return;
    recovery_mark_start(s);
    worker->life.needs_replacement = true;
}

/* ---- Events */

static bool has_job_finished(const struct supervisor *s, const struct child *worker) {
    const End *end = worker->host->reducer->end;
    if (!end && s->membership)
        end = s->membership->end;
    return end && end->outcome == OUTCOME__FINISHED;
}

/* False if deaths.c decides about this exit. */
static bool claim_exit(struct supervisor *s, struct child *worker) {
    struct ranks *ranks = &s->ranks;
    const struct life *life = &worker->life;
    enum exit_kind kind = classify_exit(life);
    bool is_request = kind == EXIT_KIND_RESTART_REQUEST;
    if (ranks->is_restarting || ranks->stop_signal || *ranks->failure.text)
        return true;
    if (!ranks_are_fixed(s) && !is_request)
        return false;
    if (has_job_finished(s, worker) && kind >= EXIT_KIND_RESTART_REQUEST) {
        ranks_describe_exit(s, worker, &ranks->failure);
        error_prefix(&ranks->failure, "the job finished, but a worker then failed");
        return true;
    }
    if (!worker->wanted || host_is_ending(s, worker->host))
        return false;
    if (!is_request && !s->launch->options && deaths_is_fatal(s, worker))
        return false;
    if (life->wait_status == 0 && ranks->mode == RECOVERY_MODE__RESTART_ALL_RANKS)
        return true;
    if (life->wait_status == 0 && deaths_may_news_follow(worker))
        return false;
    if (is_request || ranks->mode == RECOVERY_MODE__RESTART_ALL_RANKS)
        begin_restart(s, ranks->attempt + 1);
    else
        begin_replacement(s, worker);
    return true;
}

void ranks_advance(struct supervisor *s) {
    for (size_t i = 0; i < s->child_count; i++) {
        struct child *child = s->children[i];
        struct life *life = &child->life;
        if (child->role != ROLE_WORKER || child->state != CHILD_EXITED)
            continue;
        life->is_exit_claimed = life->is_exit_claimed || claim_exit(s, child);
        /* A replacement must not start while a child process of its predecessor is left. */
        if (!life->is_exit_claimed || !process_is_gone(&life->process))
            continue;
        child->state = CHILD_IDLE;
        if (life->needs_replacement && child->wanted && !s->ranks.is_restarting)
            child_want(child);
    }
    if (s->ranks.is_restarting)
        finish_restart(s);
}

/* A name stays in the list until the reducer has seen the death, so only its first appearance
 * counts: later ones may be read after the replacement has started. */
static void kill_unresponsive_workers(const struct host *host, const Progress *progress) {
    for (size_t i = 0; i < host->worker_count; i++) {
        struct child *worker = host->workers[i];
        bool is_listed = false;
        for (size_t j = 0; j < progress->n_unresponsive_workers; j++)
            is_listed |= strcmp(progress->unresponsive_workers[j], worker->name) == 0;
        if (is_listed && !worker->is_listed_unresponsive && worker->state == CHILD_RUNNING &&
            !worker->life.doomed) {
            worker->life.is_unresponsive = true;
            process_kill(&worker->life.process);
        }
        worker->is_listed_unresponsive = is_listed;
    }
}

void ranks_handle_progress(struct supervisor *s, const struct child *reducer,
                           const Progress *progress) {
    struct ranks *ranks = &s->ranks;
    struct host *host = reducer->host;
    if (!host->has_attached_worker)
        host->attached_ms = s->now_ms;
    host->has_attached_worker = progress->has_recovery_mode;
    if (progress->has_attempt && progress->attempt < ranks->attempt)
        return;
    if (progress->has_recovery_mode && !ranks->is_restarting)
        ranks->mode = progress->recovery_mode;
    kill_unresponsive_workers(host, progress);
    if (progress->has_attempt && progress->attempt > ranks->attempt && !ranks->stop_signal &&
        !*ranks->failure.text && !host_is_ending(s, host)) {
        ranks->is_resizing = progress->is_resize;
        begin_restart(s, progress->attempt);
    }
}

bool ranks_should_show_notice(const struct supervisor *s, const char *notice) {
    if (!s->launch->options || !ranks_are_fixed(s))
        return true;
    /* Those that begin with a step's number announce a swap, and the commit after it. */
    return s->contacted && strncmp(notice, "step ", strlen("step ")) != 0;
}
