#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/io/clock.h"
#include "common/io/files.h"
#include "services/cli/supervision.h"

enum {
    LONGEST_SLEEP_MS = 100,
    OVERSLEEP_ALLOWED_MS = 5,
    /* What Ctrl-C leaves the workers once their state is safe. */
    INTERRUPT_GRACE_MS = 5000,
    /* `timeout` signals its child and then their group, which is one request and not two. */
    ECHO_MS = 50,
    REQUEST_POLL_INTERVAL_MS = 200,
};

static bool interrupted;

/* ---- Signals */

/* Only SIGINT escalates. A scheduler that signals every process also signals wrappers, which
 * forward it, so one request can arrive as several SIGTERMs at any interval. */
static void stop_requested(void *context, int signal) {
    static uint64_t first_ms;
    struct supervisor *s = context;
    interrupted |= signal == SIGINT;
    if (!s->is_stop_requested) {
        s->is_stop_requested = true;
        first_ms = clock_ms();
        display_line(&s->display, "Stopping. Press Ctrl-C to stop at once.");
        if (!ranks_forward_signal(s, signal))
            ending_request_stop(s, signal == SIGINT ? INTERRUPT_GRACE_MS : UINT64_MAX);
    } else if (signal == SIGINT && clock_ms() - first_ms > ECHO_MS) {
        struct error reason;
        error_set(&reason, "stopped at once, without waiting for a checkpoint");
        s->is_force_stopped = true;
        ending_abort(s, EXIT_JOB_FAILED, &reason);
    }
}

static void handle_sighup(void *context, int signal) {
    (void)signal;
    struct supervisor *s = context;
    hangup_filter_record_signal(&s->hangup_filter, s->now_ms);
    s->next_request_poll_ms = 0;
}

static void poll_requests(struct supervisor *s) {
    if (s->is_stop_requested || !deadline_passed(s, s->next_request_poll_ms))
        return;
    s->next_request_poll_ms = s->now_ms + REQUEST_POLL_INTERVAL_MS;
    if (run_directory_has_stop_request(&s->directory))
        stop_requested(s, SIGTERM);
    if (!hangup_filter_poll(&s->hangup_filter, has_controlling_terminal(), s->now_ms))
        return;
    if (s->reloader)
        s->reload_wanted = true;
    else
        display_line(&s->display, "Only the run that started the job can reload it.");
}

/* Waking the loop is enough: every turn reaps. */
static void child_changed(void *context, int signal) {
    (void)context;
    (void)signal;
}

static void take_signals(struct supervisor *s) {
    (void)signal(SIGPIPE, SIG_IGN); /* the job outlives whoever reads its progress */
    s->hangup_filter.has_terminal = has_controlling_terminal();
    const struct launch_options *options = s->launch->options;
    for (int number = 1; number <= SIGSYS; number++) {
        bool is_listed = options && sigismember(&options->stop_signals, number);
        if (is_listed || number == SIGINT || number == SIGTERM)
            loop_signal(s->loop, number, stop_requested, s);
        else if (number == SIGHUP)
            loop_signal(s->loop, number, handle_sighup, s);
    }
    loop_signal(s->loop, SIGCHLD, child_changed, s);
}

/* ---- The loop */

static void attend_to(struct supervisor *s, struct child *child) {
    struct life *life = &child->life;
    if (child->state == CHILD_EXITED)
        death_consider(s, child);
    else if (child->state == CHILD_RUNNING && is_service(child))
        lifeline_check_silence(s, child);
    else if (child->state == CHILD_RUNNING && life->asked_to_go &&
             deadline_passed(s, life->asked_ms + s->settings.membership.stall_ms))
        child_kill(child);
}

static void start_what_is_due(struct supervisor *s) {
    if (s->reload_wanted && s->reloader->state == CHILD_IDLE) {
        s->reloader->state = CHILD_DUE;
        s->reload_wanted = false;
    }
    for (size_t i = 0; i < s->child_count; i++) {
        struct child *child = s->children[i];
        struct error error;
        if (child->state == CHILD_DUE && deadline_passed(s, child->due_ms) &&
            child_can_start(s, child) && !child_start(s, child, &error))
            death_before_start(s, child, &error);
    }
}

/* Time beyond what was asked for is not counted. If the supervisor was stopped or starved, its
 * children may have been too, and their silence says nothing about them. */
static void sleep_until_needed(struct supervisor *s, uint64_t *woke_ms) {
    uint64_t sleep_ms = s->wake_ms - s->now_ms;
    loop_turn(s->loop, (int)sleep_ms);
    uint64_t previous_ms = *woke_ms;
    *woke_ms = clock_ms();
    s->now_ms += MIN(*woke_ms - previous_ms, sleep_ms + OVERSLEEP_ALLOWED_MS);
}

static void take_news(struct supervisor *s) {
    for (size_t i = 0; i < s->child_count; i++)
        if (s->children[i]->life.readable)
            lifeline_read(s, s->children[i]);
    deaths_reap(s);
    echo_advance(s);
}

static void take_turn(struct supervisor *s) {
    s->wake_ms = s->now_ms + MIN(LONGEST_SLEEP_MS, divide_up(s->settings.membership.lease_ms, 4));
    take_news(s);
    poll_requests(s);
    descriptor_limit_poll(s);
    ranks_advance(s);
    for (size_t i = 0; i < s->child_count && !s->over; i++)
        attend_to(s, s->children[i]);
    if (!s->over && ranks_advance_shutdown(s))
        ending_advance(s);
    if (s->over)
        return;
    if (s->launch->watched && !s->stopping && !s->membership->end)
        watching_advance(s);
    fork_server_advance(s);
    start_what_is_due(s);
    recovery_advance(s);
    if (s->processes_changed)
        children_publish(s);
}

static void end_all_processes(struct supervisor *s) {
    for (size_t i = 0; i < s->child_count; i++)
        child_kill(s->children[i]);
    processes_end_all();
}

static int announce_verdict(struct supervisor *s) {
    const struct verdict *verdict = &s->verdict;
    if (verdict->status != EXIT_OK)
        return display_failure(&s->display, verdict->status, &verdict->reason);
    if (verdict->outcome == OUTCOME__STOPPED) {
        display_line(&s->display, "Ended: %s", verdict->reason.text);
    } else if (!ranks_report_success(s)) {
        json_t *summary = run_file_load(s->directory.path, SUMMARY_FILE);
        display_summary(&s->display, summary);
        json_decref(summary);
    }
    return EXIT_OK;
}

/* For an orchestrator that restarts whatever exits. Membership stays too, to tell latecomers of
 * the end and to answer over HTTP. */
static void stay(struct supervisor *s) {
    echo_finish(s);
    announce_verdict(s);
    display_line(&s->display, "Staying until it is asked to stop.");
    for (size_t i = 0; i < s->child_count; i++)
        if (s->children[i] != s->membership)
            child_kill(s->children[i]);
    while (!s->stopping && !run_directory_has_stop_request(&s->directory)) {
        if (s->processes_changed)
            children_publish(s);
        loop_turn(s->loop, REQUEST_POLL_INTERVAL_MS);
        take_news(s);
    }
}

static int see_through(struct supervisor *s) {
    processes_prepare();
    children_create(s);
    ranks_initialize(s);
    fork_server_initialize(s);
    uint64_t woke_ms = clock_ms();
    for (take_turn(s); !s->over; take_turn(s))
        sleep_until_needed(s, &woke_ms);
    fork_server_close(s);
    ranks_amend_verdict(s);
    emergency_save_checkpoint(s);
    bool stays = s->launch->stay && s->verdict.outcome == OUTCOME__FINISHED;
    if (stays)
        stay(s);
    end_all_processes(s);
    /* Where all ranks restart, the script writes its own checkpoints. */
    if (s->ranks.mode != RECOVERY_MODE__RESTART_ALL_RANKS)
        ending_count_lost_steps(s);
    run_directory_store_outcome(&s->directory, s->verdict.status, &s->verdict.reason);
    echo_finish(s);
    children_free(s);
    return stays ? EXIT_OK : announce_verdict(s);
}

int supervise(const struct launch *launch) {
    struct error error;
    struct supervisor s = {
        .launch = launch,
        .settings = *launch->settings,
        .job_settings_known = !launch->join,
        .directory = {.lock = -1, .secret = -1},
        .reservation = -1,
        .watching.loaded = launch->watched,
        .loop = loop_new(&error),
    };
    if (!s.loop)
        return complain(EXIT_TOOL_FAILED, &error);
    launch_output_open(&s);
    s.display = display_open(launch->quiet);
    take_signals(&s);
    display_begin_run(&s.display, &s.settings);
    s.settings_text = settings_dump(&s.settings);

    enum exit_status refusal = setup_run(&s, &error);
    int status =
        refusal == EXIT_OK ? see_through(&s) : display_failure(&s.display, refusal, &error);

    launch_output_close(&s);
    close_if_open(s.reservation);
    run_directory_close(&s.directory);
    loop_free(s.loop);
    free(s.settings_text);
    return status;
}

int supervisor_exit_status(int status) {
    if (!interrupted)
        return status;
    sigset_t interrupt;
    sigemptyset(&interrupt);
    sigaddset(&interrupt, SIGINT);
    (void)signal(SIGINT, SIG_DFL);
    sigprocmask(SIG_UNBLOCK, &interrupt, NULL);
    raise(SIGINT);
    return 128 + SIGINT; /* the first process of a container cannot die by its own signal */
}
