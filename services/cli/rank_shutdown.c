/* Ends a run whose ranks are fixed. Its status is 0 only if every rank's is. */
#include <inttypes.h>
#include <signal.h>
#include <string.h>

#include "common/base/text.h"
#include "services/cli/supervision.h"

enum {
    DEFAULT_SHUTDOWN_TIMEOUT_MS = 30000,
    /* For the job's other hosts to learn that it ends. */
    NOTIFICATION_TIMEOUT_MS = 5000,
};

static bool are_workers_gone(const struct supervisor *s) {
    for (size_t i = 0; i < s->host_count; i++)
        if (!host_is_empty(&s->hosts[i]))
            return false;
    return true;
}

/* The End of any service, or NULL. */
static const End *find_service_end(const struct supervisor *s) {
    for (size_t i = 0; i < s->child_count; i++)
        if (s->children[i]->end)
            return s->children[i]->end;
    return NULL;
}

/* Otherwise the other nodes would wait for this one to be launched again. Returns false if there
 * are none to tell, or no reducer to tell them through. */
static bool notify_other_nodes(struct supervisor *s) {
    struct channel *lifeline = s->hosts->reducer->life.lifeline;
    if (!lifeline || !s->settings.network.port || (!s->launch->options && !s->membership))
        return false;
    End *end = PART(End, end, .outcome = OUTCOME__FAILED, .reason = s->ranks.failure.text);
    channel_send(lifeline, WIRE(END, end, end, 0, 0), NULL, 0);
    return true;
}

void ranks_fail(struct supervisor *s, const struct error *reason) {
    s->ranks.failure = *reason;
    for (size_t i = 0; i < s->child_count; i++)
        if (s->children[i]->role == ROLE_WORKER)
            child_retire(s->children[i]);
    bool is_notifying = notify_other_nodes(s);
    if (!are_workers_gone(s))
        ending_give_up(s, EXIT_JOB_FAILED, reason);
    else if (is_notifying)
        s->ranks.notification_deadline_ms = s->now_ms + NOTIFICATION_TIMEOUT_MS;
    else
        ending_abort(s, EXIT_JOB_FAILED, reason);
}

/* ---- A stop signal */

bool ranks_forward_signal(struct supervisor *s, int signal) {
    struct ranks *ranks = &s->ranks;
    const struct launch_options *options = s->launch->options;
    if (ranks->mode != RECOVERY_MODE__RESTART_ALL_RANKS || s->stopping || s->over)
        return false;
    ranks->stop_signal = signal;
    ranks->stop_deadline_ms =
        s->now_ms + (options ? options->shutdown_timeout_ms : DEFAULT_SHUTDOWN_TIMEOUT_MS);
    for (size_t i = 0; i < s->child_count; i++) {
        struct child *child = s->children[i];
        if (child->role != ROLE_WORKER)
            continue;
        if (child->state == CHILD_DUE) {
            child->state = CHILD_IDLE;
            error_set(&ranks->failure, "stopped by SIG%s before %s was started",
                      sigabbrev_np(signal), child->name);
        } else if (child->state == CHILD_RUNNING) {
            kill(-child->life.process.pid, signal);
        }
    }
    return true;
}

/* The worker that was the first to exit with a status other than 0, or NULL. */
static const struct child *find_unsuccessful_worker(const struct supervisor *s) {
    const struct child *first = NULL;
    for (size_t i = 0; i < s->child_count; i++) {
        const struct child *child = s->children[i];
        if (child->role == ROLE_WORKER && child->life.wait_status != 0 &&
            ranks_get_local_rank(s, child) <
                (size_t)(child->host - s->hosts + 1) * s->workers_per_host &&
            (!first || child->life.exit_index < first->life.exit_index))
            first = child;
    }
    return first;
}

/* The other nodes lose membership with this one, so they are told first. */
static bool are_other_nodes_notified(struct supervisor *s) {
    struct ranks *ranks = &s->ranks;
    if (!s->membership || !s->settings.network.port)
        return true;
    if (!ranks->notification_deadline_ms) {
        ranks->notification_deadline_ms = s->now_ms + NOTIFICATION_TIMEOUT_MS;
        if (*ranks->failure.text)
            notify_other_nodes(s);
    }
    return (s->membership->end && !s->untold_hosts) ||
           deadline_passed(s, ranks->notification_deadline_ms);
}

static void advance_signalled_stop(struct supervisor *s) {
    struct ranks *ranks = &s->ranks;
    const char *signal_name = sigabbrev_np(ranks->stop_signal);
    if (!are_workers_gone(s)) {
        for (size_t i = 0; i < s->child_count && deadline_passed(s, ranks->stop_deadline_ms); i++)
            if (s->children[i]->role == ROLE_WORKER)
                child_kill(s->children[i]);
        return;
    }
    const struct child *worker = find_unsuccessful_worker(s);
    if (worker && !*ranks->failure.text) {
        ranks_describe_exit(s, worker, &ranks->failure);
        error_prefix(&ranks->failure, "stopped by SIG%s%s", signal_name,
                     worker->life.doomed ? ", and the shutdown timeout passed" : "");
    }
    struct error reason;
    error_set(&reason, "every rank exited with status 0 after SIG%s", signal_name);
    if (are_other_nodes_notified(s))
        ending_accept(s, &(End){.outcome = OUTCOME__STOPPED, .reason = reason.text});
}

/* ---- Without one */

/* The others would wait for it in their first all-gather for ever. */
static void check_for_early_exit(struct supervisor *s) {
    uint64_t timeout_ms =
        MAX(s->settings.workers.start_timeout_ms, s->settings.membership.lease_ms);
    for (size_t i = 0; i < s->child_count; i++) {
        const struct child *child = s->children[i];
        if (child->role != ROLE_WORKER || child->state != CHILD_IDLE || !child->wanted ||
            !child->host->has_attached_worker ||
            !deadline_passed(s, MAX(child->life.exited_ms, child->host->attached_ms) + timeout_ms))
            continue;
        struct error reason;
        ranks_describe_exit(s, child, &reason);
        error_prefix(&reason, "the other ranks are still in the job after workers.start_timeout");
        ending_abort(s, EXIT_JOB_FAILED, &reason);
    }
}

/* A reducer tells its workers of the job's end before it tells the supervisor. */
static bool may_end_be_in_transit(const struct supervisor *s) {
    for (size_t i = 0; i < s->child_count; i++)
        if (s->children[i]->role == ROLE_WORKER && deaths_may_news_follow(s->children[i]))
            return true;
    return false;
}

/* A script that has not attached does not depend on the services. Its node continues after the node
 * with membership has finished. If the script does attach, it fails with the End's reason. */
static bool can_outlive_job(const struct supervisor *s, const End *end) {
    return s->launch->options && !s->contacted && !find_unsuccessful_worker(s) &&
           end->outcome == OUTCOME__FAILED && strstr(end->reason, "membership has not answered");
}

bool ranks_advance_shutdown(struct supervisor *s) {
    const struct ranks *ranks = &s->ranks;
    if (ranks->is_restarting)
        return false;
    if (!ranks_are_fixed(s) || s->stopping)
        return true;
    if (ranks->stop_signal) {
        advance_signalled_stop(s);
        return false;
    }
    const End *end = find_service_end(s);
    if (end && !can_outlive_job(s, end))
        return true;
    if (ranks->notification_deadline_ms && deadline_passed(s, ranks->notification_deadline_ms))
        ending_abort(s, EXIT_JOB_FAILED, &ranks->failure);
    else if (!are_workers_gone(s))
        check_for_early_exit(s);
    else if (s->workers_per_host && !find_unsuccessful_worker(s) && !may_end_be_in_transit(s))
        ending_accept(s, &(End){.outcome = OUTCOME__FINISHED, .reason = ""});
    return false;
}

void ranks_amend_verdict(struct supervisor *s) {
    struct ranks *ranks = &s->ranks;
    struct verdict *verdict = &s->verdict;
    recovery_report(s);
    if (s->launch->options && strstr(verdict->reason.text, "wrong secret"))
        text_append(verdict->reason.text, sizeof verdict->reason.text,
                    "; copy %s from the first node to this one, or set network.secret_file",
                    s->directory.secret_file);
    if (!ranks_are_fixed(s) || (verdict->status != EXIT_OK && !ranks->notification_deadline_ms))
        return;
    if (!*ranks->failure.text && verdict->outcome == OUTCOME__FINISHED &&
        *ranks->recovery.cause.text && find_unsuccessful_worker(s)) {
        ranks->failure = ranks->recovery.cause;
        error_prefix(&ranks->failure, "the job finished before its recovery from a failure");
    }
    if (!*ranks->failure.text && verdict->outcome == OUTCOME__STOPPED && !ranks->stop_signal &&
        ranks->mode == RECOVERY_MODE__RESTART_ALL_RANKS)
        error_set(&ranks->failure, "the job ended before the script did: %s", verdict->reason.text);
    if (*ranks->failure.text)
        *verdict = (struct verdict){true, OUTCOME__FAILED, EXIT_JOB_FAILED, ranks->failure};
}

/* The job's summary counts only the steps of the last attempt, and only those of DDP. */
bool ranks_report_success(struct supervisor *s) {
    uint64_t restart_count = s->ranks.restart_count;
    if (s->ranks.mode != RECOVERY_MODE__RESTART_ALL_RANKS ||
        (!s->launch->options && !restart_count))
        return false;
    display_line(&s->display,
                 "Finished: every rank exited with status 0, after %" PRIu64 " restart%s",
                 restart_count, restart_count == 1 ? "" : "s");
    return true;
}
