#include "services/cli/fork_server.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "services/cli/fork_request.h"
#include "services/cli/python_command.h"
#include "services/cli/supervision.h"
#include "services/cli/worker_process.h"

/* From its start. After this long it is taken to be stuck, and workers start cold. */
enum { LOAD_TIMEOUT_MS = 120000 };

void fork_server_initialize(struct supervisor *s) {
    struct fork_server *server = &s->fork_server;
    const struct launch_options *options = s->launch->options;
    if (!s->settings.workers.warm_start || !s->settings.workers.restart ||
        (options && !options->max_restarts))
        return;
    server->plan = memfd_create("reknit-import-plan", MFD_CLOEXEC);
    if (server->plan >= 0 && !python_convert_command(&server->command, s->launch->command))
        close(server->plan);
    snprintf(server->plan_path, sizeof server->plan_path, "/proc/%d/fd/%d", getpid(), server->plan);
}

static bool is_running(const struct fork_server *server) {
    return server->state == FORK_SERVER_LOADING || server->state == FORK_SERVER_READY;
}

static void stop_server(struct fork_server *server) {
    if (is_running(server)) {
        process_release(&server->process);
        watch_end(server->watch);
        close(server->socket);
        output_close(&server->output);
    }
    server->state = FORK_SERVER_STOPPED;
}

static void report_failure(struct supervisor *s, const char *reason) {
    display_line(&s->display, "Restarts will import PyTorch again, without a warm start: %s",
                 *reason ? reason : "the fork server has exited");
    stop_server(&s->fork_server);
    s->fork_server.state = FORK_SERVER_FAILED;
}

static void mark_readable(void *context) {
    struct fork_server *server = context;
    server->is_readable = true;
}

static void start_server(struct supervisor *s) {
    struct fork_server *server = &s->fork_server;
    struct error error;
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0) {
        error_set_errno(&error, "cannot create a socket");
        report_failure(s, error.text);
        return;
    }
    bool is_started = start_fork_server(s, ends[1], &error);
    close(ends[1]);
    if (!is_started) {
        close(ends[0]);
        output_close(&server->output);
        report_failure(s, error.text);
        return;
    }
    server->state = FORK_SERVER_LOADING;
    server->socket = ends[0];
    server->watch = loop_watch(s->loop, server->socket, mark_readable, server);
    server->is_readable = false;
    server->started_ms = s->now_ms;
}

static void read_socket(struct supervisor *s) {
    struct fork_server *server = &s->fork_server;
    pid_t pid = fork_request_receive_pid(server->socket);
    server->is_readable = false;
    if (server->state == FORK_SERVER_READY) {
        stop_server(server);
    } else if (!pid) {
        char last_line[LAST_LINE_BYTES];
        output_last_line(&server->output, last_line);
        report_failure(s, last_line);
    } else if (getpgid(pid) != server->process.pid) {
        /* The pids of its forks would mean nothing here. */
        report_failure(s, "Python runs in another process group or pid namespace");
    } else {
        server->state = FORK_SERVER_READY;
    }
}

void fork_server_advance(struct supervisor *s) {
    struct fork_server *server = &s->fork_server;
    struct stat plan;
    if (!server->command.count || fstat(server->plan, &plan) != 0)
        return;
    /* Under `reknit launch`, there is a plan once the script has imported PyTorch. */
    bool is_needed = ranks_are_fixed(s) && (plan.st_size || !s->launch->options) && !s->stopping &&
                     !s->ranks.stop_signal;
    if (!is_needed || plan.st_size != server->plan_bytes)
        stop_server(server);
    server->plan_bytes = plan.st_size;
    if (is_running(server) && server->is_readable)
        read_socket(s);
    if (is_needed && server->state == FORK_SERVER_STOPPED)
        start_server(s);
}

bool fork_server_is_loading(struct supervisor *s) {
    const struct fork_server *server = &s->fork_server;
    return server->state == FORK_SERVER_LOADING && !process_is_stopped(&server->process) &&
           !deadline_passed(s, server->started_ms + LOAD_TIMEOUT_MS);
}

void fork_server_amend_recipe(const struct supervisor *s, struct worker_recipe *recipe) {
    const struct fork_server *server = &s->fork_server;
    if (!server->command.count || !ranks_are_fixed(s))
        return;
    recipe->command = server->command.items;
    recipe->import_plan = server->plan_path;
    recipe->fork_server = server->state == FORK_SERVER_READY ? server->socket : 0;
}

void fork_server_close(struct supervisor *s) {
    struct fork_server *server = &s->fork_server;
    stop_server(server);
    if (server->command.count)
        close(server->plan);
    free(server->command.items);
    server->command = (struct texts){0};
}
