#include <fnmatch.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>

#include "common/io/history_tail.h"
#include "services/cli/supervision.h"

enum {
    FIRST_PAUSE_MS = 10,
    LONGEST_PAUSE_MS = 10000,
    /* A job commits without a worker that fails as it starts, so commits alone prove nothing. */
    PROVEN_LIFE_MS = 5000,
    MAX_FRUITLESS_LIVES = 10,
    /* A message that is read this soon after a worker's exit may have been sent before it. */
    TRANSIT_MS = 20,
};

static struct child *find_running(const struct supervisor *s, pid_t pid) {
    for (size_t i = 0; i < s->child_count; i++)
        if (s->children[i]->state == CHILD_RUNNING && s->children[i]->life.process.pid == pid)
            return s->children[i];
    return NULL;
}

/* Progress comes a few times a second, and a life can be shorter than that. */
static void catch_up_with_history(struct supervisor *s) {
    uint64_t step, generation;
    if (s->membership && history_tail(s->directory.path, &step, &generation))
        note_step(s, step);
}

static void note_exit(struct supervisor *s, struct child *child, int wait_status) {
    process_release(&child->life.process);
    child->state = CHILD_EXITED;
    s->processes_changed = true;
    lifeline_read(s, child);
    lifeline_close(child);
    if (child->role == ROLE_WORKER)
        survivors_send(child->host);
    catch_up_with_history(s);
    child->life.wait_status = wait_status;
    child->life.exited_ms = s->now_ms;
    child->life.at_exit = s->headway;
    child->life.exit_index = s->exit_count++;
}

/* A wrapper such as `sh train.sh` dies of SIGTERM at once, while the trainer that it started still
 * has to hand over its state. Returns true if the rest of the group gets time to do that. */
static bool defer_exit(struct supervisor *s, struct child *child, int wait_status) {
    struct life *life = &child->life;
    if (child->role != ROLE_WORKER || wait_status_signal(wait_status) != SIGTERM ||
        process_is_gone(&life->process))
        return false;
    life->wait_status = wait_status;
    life->group_deadline_ms = s->now_ms + s->settings.membership.stall_ms;
    kill(-life->process.pid, SIGTERM);
    return true;
}

static void poll_deferred_exit(struct supervisor *s, struct child *child) {
    struct life *life = &child->life;
    if (child->state == CHILD_RUNNING && life->group_deadline_ms &&
        (process_is_gone(&life->process) || deadline_passed(s, life->group_deadline_ms)))
        note_exit(s, child, life->wait_status);
}

void deaths_reap(struct supervisor *s) {
    int wait_status;
    for (pid_t pid; (pid = waitpid(-1, &wait_status, WNOHANG)) > 0;) {
        struct child *child = find_running(s, pid);
        if (child && !defer_exit(s, child, wait_status))
            note_exit(s, child, wait_status);
    }
    for (size_t i = 0; i < s->child_count; i++)
        poll_deferred_exit(s, s->children[i]);
}

void deaths_record_rejection(struct supervisor *s, const WorkerRejection *rejection) {
    struct child *worker = find_running(s, (pid_t)rejection->process_group);
    if (worker)
        error_set(&worker->life.rejection, "%s", rejection->reason);
    if (worker && !rejection->was_notified)
        child_kill(worker);
    if (!worker && !rejection->was_notified)
        display_line(&s->display, "A worker was rejected: %s", rejection->reason);
}

bool crashed(const struct life *life) {
    int signal = wait_status_signal(life->wait_status);
    return life->wait_status != 0 && signal != SIGKILL && signal != SIGTERM;
}

static bool has_bad_input_status(const struct life *life) {
    return WIFEXITED(life->wait_status) && WEXITSTATUS(life->wait_status) == EXIT_BAD_INPUT;
}

/* An older library fails in reknit_open, on a key of ENV_SETTINGS, before it sends its version. */
static bool has_unknown_setting_error(const char *line) {
    return fnmatch("*settings:[0-9]*: unknown key*", line, 0) == 0;
}

void describe_exit(const struct child *child, bool with_log, struct error *text) {
    char fate[NAME_BYTES], last_line[LAST_LINE_BYTES] = "";
    if (*child->life.rejection.text && !has_bad_input_status(&child->life)) {
        error_set(text, "%s was rejected: %s", child->name, child->life.rejection.text);
        return;
    }
    wait_status_describe(child->life.wait_status, fate, sizeof fate);
    if (with_log)
        output_last_line(&child->life.output, last_line);
    const char *hint = has_unknown_setting_error(last_line)
                           ? " (its libreknit is older than `reknit run`: install one release)"
                           : "";
    error_set(text, "%s %s%s%s%s", child->name, fate, hint, *last_line ? ": " : "", last_line);
}

/* ---- Replacing */

static void keep_score(struct child *child) {
    const struct life *life = &child->life;
    /* A crash that sends the job back to a checkpoint brings commits each time, and no headway. */
    bool fruitful = crashed(life) ? life->at_exit.highest_step > life->at_start.highest_step
                                  : life->at_exit.commits > life->at_start.commits;
    bool proven = life->exited_ms - life->started_ms >= PROVEN_LIFE_MS;
    if (proven || (fruitful && !crashed(life))) {
        child->short_lives = 0;
        child->failure_shown = false;
    }
    if (fruitful)
        child->fruitless = 0;
}

uint64_t deaths_get_backoff_ms(unsigned failure_count) {
    if (failure_count == 0)
        return 0;
    return MIN((uint64_t)FIRST_PAUSE_MS << MIN(failure_count - 1, 16), LONGEST_PAUSE_MS);
}

unsigned deaths_get_retry_limit(const struct supervisor *s) {
    return MAX(MAX_FRUITLESS_LIVES, s->settings.workers.crash_limit);
}

/* A job that has enough workers without this one may only be in a long step. */
static bool is_hopeless(const struct supervisor *s, const struct child *child) {
    if (child->fruitless <= deaths_get_retry_limit(s))
        return false;
    return is_service(child) || s->job_workers < s->settings.workers.min ||
           s->now_ms - s->headway_ms >= s->settings.membership.stall_ms;
}

static void replace(struct supervisor *s, struct child *child, const struct error *cause) {
    child->founder = false;
    child->state = CHILD_DUE;
    child->due_ms = s->now_ms + deaths_get_backoff_ms(child->short_lives++);
    child->fruitless++;
    if (!is_hopeless(s, child))
        return;
    struct error reason = *cause;
    error_prefix(&reason, "giving up after %u tries with no progress", child->fruitless);
    child_retire(child);
    /* A checkpoint needs no buffers service. Without another, only an emergency one is possible. */
    if (child->role == ROLE_BUFFERS)
        ending_give_up(s, EXIT_TOOL_FAILED, &reason);
    else if (is_service(child))
        ending_abort(s, EXIT_TOOL_FAILED, &reason);
    else
        ending_give_up(s, EXIT_JOB_FAILED, &reason);
}

static void report_and_replace(struct supervisor *s, struct child *child) {
    bool repeats = crashed(&child->life) || child->life.wait_status == 0;
    struct error cause;
    describe_exit(child, crashed(&child->life), &cause);
    keep_score(child);
    if (!repeats || !child->failure_shown)
        display_line(&s->display, "%s (restarting it)", cause.text);
    child->failure_shown = repeats;
    replace(s, child, &cause);
}

void death_before_start(struct supervisor *s, struct child *child, const struct error *error) {
    if (!child->failure_shown)
        display_line(&s->display, "%s", error->text);
    child->failure_shown = true;
    if (child->wanted)
        replace(s, child, error);
    else
        child->state = CHILD_IDLE;
}

/* ---- What an exit means */

static void consider_service(struct supervisor *s, struct child *child) {
    bool could_not_start =
        child->end && child->end->outcome >= OUTCOME__FAILED && WIFEXITED(child->life.wait_status);
    if (!child->wanted || services_have_ended(s) || (child->host && child->end))
        child_retire(child);
    else if (could_not_start)
        ending_accept(s, child->end);
    else
        report_and_replace(s, child);
}

static bool was_turned_away(const struct life *life) {
    return *life->rejection.text || has_bad_input_status(life);
}

bool deaths_is_fatal(const struct supervisor *s, const struct child *worker) {
    const struct life *life = &worker->life;
    if (wait_status_signal(life->wait_status) || life->asked_to_go || life->doomed)
        return false;
    if (life->wait_status == 0)
        return !s->contacted;
    bool has_trained = s->contacted && s->headway.commits > 0;
    /* The job rejects a worker that it has evicted and cannot take back, and the others go on. */
    return !has_trained ||
           (worker->founder && has_bad_input_status(life) && !*life->rejection.text);
}

/* A worker can hear of the end, or make contact, and exit before its reducer has told us. A starved
 * reducer may take any time over that, so only its next message settles it. */
bool deaths_may_news_follow(const struct child *worker) {
    const struct life *life = &worker->life;
    if (wait_status_signal(life->wait_status))
        return false;
    const struct child *reducer = worker->host->reducer;
    return reducer->state == CHILD_RUNNING &&
           reducer->life.heard_ms <= life->exited_ms + TRANSIT_MS;
}

static void fail_for_worker(struct supervisor *s, const struct child *worker) {
    struct error reason;
    describe_exit(worker, true, &reason);
    int status =
        was_turned_away(&worker->life) ? EXIT_BAD_INPUT : WEXITSTATUS(worker->life.wait_status);
    if (status == EXIT_OK)
        error_prefix(&reason, "%s never attached to the job",
                     s->launch->command ? s->launch->command[0] : "the trainer");
    ending_give_up(s, status == EXIT_BAD_INPUT ? EXIT_BAD_INPUT : EXIT_JOB_FAILED, &reason);
}

static void report_and_retire(struct supervisor *s, struct child *worker, bool expected) {
    struct error cause;
    describe_exit(worker, crashed(&worker->life), &cause);
    if (!expected)
        display_line(&s->display, "%s", cause.text);
    child_retire(worker);
}

static void consider_worker(struct supervisor *s, struct child *worker) {
    const struct life *life = &worker->life;
    if (worker->founder && crashed(life) && life->at_exit.commits == s->headway.commits)
        describe_exit(worker, true, &s->crash);
    if (!worker->wanted || host_is_ending(s, worker->host)) {
        const End *end = worker->host->reducer->end;
        bool job_failed = s->verdict.reached || (end && end->outcome >= OUTCOME__FAILED);
        report_and_retire(s, worker, job_failed || !crashed(life));
    } else if (deaths_may_news_follow(worker)) {
        worker->state = CHILD_EXITED;
    } else if (deaths_is_fatal(s, worker)) {
        fail_for_worker(s, worker);
    } else if (was_turned_away(life)) {
        describe_exit(worker, true, &s->refusal);
        display_line(&s->display, "%s (not restarting it)", s->refusal.text);
        child_retire(worker);
    } else if (s->settings.workers.restart || life->asked_to_go || life->doomed) {
        report_and_replace(s, worker);
    } else {
        report_and_retire(s, worker, false);
    }
}

static void consider_reloader(struct supervisor *s, const struct child *reloader) {
    char line[LAST_LINE_BYTES];
    output_last_line(&reloader->life.output, line);
    if (reloader->life.wait_status != 0)
        display_line(&s->display, "The reload failed, and the job runs on. %s", line);
    else
        display_line(&s->display, "%s", line);
}

void death_consider(struct supervisor *s, struct child *child) {
    /* A replacement must not meet what is left of its predecessor. */
    if (child->life.is_exit_claimed || !process_is_gone(&child->life.process))
        return;
    child->state = CHILD_IDLE;
    if (is_service(child))
        consider_service(s, child);
    else if (child->role == ROLE_WORKER)
        consider_worker(s, child);
    else
        consider_reloader(s, child);
}
