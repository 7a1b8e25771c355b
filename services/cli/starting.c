/* The command line, environment and descriptors that each kind of child starts with. */
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/io/clock.h"
#include "common/io/lifeline.h"
#include "common/settings/patience.h"
#include "services/cli/supervision.h"
#include "services/cli/worker_process.h"

enum { LOOK_AGAIN_MS = 200 };

static bool start_service(struct supervisor *s, struct child *child, struct error *error) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) != 0)
        return fail_errno(error, "cannot make a lifeline");
    char secret[NAME_BYTES], lifeline[NAME_BYTES], explicit_mask[NAME_BYTES];
    snprintf(explicit_mask, sizeof explicit_mask, "%" PRIu64, s->launch->settings->named);
    snprintf(secret, sizeof secret, "/proc/self/fd/%d", s->directory.secret);
    snprintf(lifeline, sizeof lifeline, "%d", ends[1]);

    struct texts arguments = {0};
    texts_add(&arguments, s->programs[child->role]);
    texts_add_pair(&arguments, "--name", child->name);
    texts_add_pair(&arguments, "--membership",
                   child->role == ROLE_MEMBERSHIP ? s->listen_address : s->dial_address);
    texts_add_pair(&arguments, "--secret", secret);
    texts_add_pair(&arguments, "--lifeline", lifeline);
    if (s->launch->join)
        texts_add_pair(&arguments, "--from", s->own_address.host);
    else
        texts_add_pair(&arguments, "--dir", s->directory.path);
    if (child->host)
        texts_add_pair(&arguments, "--channel", child->host->channel);
    if (child->host && s->launch->portion == ONLY_MEMBERSHIP)
        texts_add(&arguments, "--keeper");

    struct process_recipe recipe = {
        .arguments = arguments.items,
        .variables =
            (const char *[]){ENV_SETTINGS, s->settings_text, ENV_NAMED, explicit_mask, NULL},
        .inherited = (int[]){s->directory.secret, ends[1]},
        .inherited_count = 2,
        .output = child->life.output.log,
    };
    bool started = process_start(&child->life.process, &recipe, error);
    free(arguments.items);
    close(ends[1]);
    if (started)
        lifeline_open(s, child, ends[0]);
    else
        close(ends[0]);
    return started;
}

/* The fields that do not depend on the worker. */
static struct worker_recipe make_common_recipe(const struct supervisor *s) {
    return (struct worker_recipe){
        .command = s->launch->command,
        .settings = &s->settings,
        .named = s->launch->settings->named,
        .workers = s->host_count * s->workers_per_host,
        .host_worker_count = s->workers_per_host,
        .attempt = s->ranks.attempt,
        .options = s->launch->options,
    };
}

static bool start_worker(struct supervisor *s, struct child *child, struct error *error) {
    if (s->launch_output.is_plain && !launch_output_open_streams(s, child, error))
        return false;
    const char *const trainer[] = {s->programs[ROLE_WORKER], NULL};
    struct worker_recipe recipe = make_common_recipe(s);
    if (!recipe.command)
        recipe.command = trainer;
    recipe.channel = child->host->channel;
    recipe.name = child->name;
    recipe.ordinal = ranks_are_fixed(s) ? ranks_get_local_rank(s, child) : child->ordinal;
    recipe.restarts = ranks_are_fixed(s) ? s->ranks.restart_count : child->lives;
    recipe.output = child->life.output.log;
    recipe.standard_output = MAX(child->life.standard_output.log, 0);
    fork_server_amend_recipe(s, &recipe);
    child->lives++;
    return worker_process_start(&child->life.process, &recipe, error);
}

static bool start_reloader(struct supervisor *s, struct child *child, struct error *error) {
    struct process_recipe recipe = {
        .arguments =
            (const char *[]){s->programs[ROLE_RELOADER], "reload", s->directory.path, NULL},
        .output = child->life.output.log,
    };
    return process_start(&child->life.process, &recipe, error);
}

/* A full disk is no reason to leave a process unreplaced. */
static int open_log(struct supervisor *s, const char *name) {
    struct error error;
    int log = run_directory_restore(&s->directory, &error)
                  ? run_directory_log(&s->directory, name, &error)
                  : -1;
    if (log >= 0)
        return log;
    display_line(&s->display, "%s runs without a log: %s", name, error.text);
    return open("/dev/null", O_RDWR | O_CLOEXEC);
}

bool start_fork_server(struct supervisor *s, int socket, struct error *error) {
    struct fork_server *server = &s->fork_server;
    server->output = output_open(open_log(s, "fork-server"));
    struct worker_recipe recipe = make_common_recipe(s);
    recipe.output = server->output.log;
    fork_server_amend_recipe(s, &recipe);
    return worker_process_start_server(&server->process, &recipe, socket, error);
}

/* A service advertises the address from which it reaches membership, and a container's name
 * resolves only while it runs. */
bool child_can_start(struct supervisor *s, struct child *child) {
    if (child->role == ROLE_WORKER && child->lives)
        return !fork_server_is_loading(s);
    if (!s->launch->join || !is_service(child))
        return true;
    struct error error;
    if (address_local_towards(s->launch->join, &s->own_address, &error)) {
        s->unreachable_ms = 0;
        return true;
    }
    if (!s->unreachable_ms) {
        s->unreachable_ms = clock_ms();
        display_line(&s->display, "Waiting for membership: %s", error.text);
    }
    if (clock_ms() - s->unreachable_ms >= membership_patience_ms(&s->settings, s->in_job))
        ending_abort(s, EXIT_JOB_FAILED, &error);
    child->due_ms = s->now_ms + LOOK_AGAIN_MS;
    return false;
}

bool child_start(struct supervisor *s, struct child *child, struct error *error) {
    output_close(&child->life.output);
    output_close(&child->life.standard_output);
    child->life = (struct life){
        .started_ms = s->now_ms,
        .at_start = s->headway,
        .output = output_open(open_log(s, child->name)),
        .standard_output.log = -1,
    };
    bool started = is_service(child)            ? start_service(s, child, error)
                   : child->role == ROLE_WORKER ? start_worker(s, child, error)
                                                : start_reloader(s, child, error);
    if (!started)
        return fail_within(error, "%s could not be started", child->name);
    child->state = CHILD_RUNNING;
    if (child->role == ROLE_REDUCER)
        survivors_send(child->host);
    s->processes_changed = true;
    return true;
}
