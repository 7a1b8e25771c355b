#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/command/run_directory.h"
#include "common/io/files.h"
#include "common/io/job_file.h"
#include "services/cli/commands.h"
#include "services/cli/supervisor.h"

enum { OPTION_ONLY = 512, OPTION_WATCH, OPTION_STAY };

struct run_arguments {
    const char *job_file, *directory, *join;
    struct texts overrides, command;
    enum portion portion;
    bool watch, stay;
};

static enum portion parse_portion(const char *name, struct argp_state *state) {
    static const char *const names[] = {
        [ONLY_MEMBERSHIP] = "membership", [ONLY_BUFFERS] = "buffers", [ONLY_HOST] = "host"};
    for (enum portion portion = ONLY_MEMBERSHIP; portion < COUNT_OF(names); portion++)
        if (strcmp(name, names[portion]) == 0)
            return portion;
    argp_error(state, "--only takes membership, buffers or host, not '%s'", name);
    return WHOLE_RUN;
}

static bool joins(const struct run_arguments *arguments) {
    return arguments->join || arguments->portion == ONLY_BUFFERS || arguments->portion == ONLY_HOST;
}

static error_t parse_option(int key, char *argument, struct argp_state *state) {
    struct run_arguments *arguments = state->input;
    switch (key) {
    case OPTION_SET:
        texts_add(&arguments->overrides, argument);
        return 0;
    case OPTION_DIR:
        arguments->directory = argument;
        return 0;
    case OPTION_JOIN:
        arguments->join = argument;
        return 0;
    case OPTION_ONLY:
        arguments->portion = parse_portion(argument, state);
        return 0;
    case OPTION_WATCH:
        arguments->watch = true;
        return 0;
    case OPTION_STAY:
        arguments->stay = true;
        return 0;
    case ARGP_KEY_END:
        if (arguments->join && arguments->portion == ONLY_MEMBERSHIP)
            argp_error(state,
                       "membership joins nobody: it listens on network.listen and network.port");
        if (arguments->watch && !arguments->job_file)
            argp_error(state, "--watch requires a job file");
        if (arguments->watch && joins(arguments))
            argp_error(state,
                       "--watch goes with the run that has membership, which tells the others");
        return 0;
    default:
        return parse_operand_and_command(key, argument, state, &arguments->job_file,
                                         &arguments->command);
    }
}

static const struct argp parser = {
    .options =
        (const struct argp_option[]){
            SET_OPTION,
            {"dir", OPTION_DIR, "DIR", 0,
             "Keep the history, logs and checkpoints here, and resume from them (default: a new "
             "directory under runs/)",
             0},
            {"join", OPTION_JOIN, "HOST:PORT", 0,
             "Add this host to the job whose membership service listens there", 0},
            {"only", OPTION_ONLY, "SERVICE", 0,
             "Start only membership, buffers or one host, and wait for the others", 0},
            {"watch", OPTION_WATCH, NULL, 0, "Reload the job whenever its file changes", 0},
            {"stay", OPTION_STAY, NULL, 0, "Once the job has finished, stay until a signal comes",
             0},
            {0},
        },
    .parser = parse_option,
    .args_doc = "[JOB.yaml] [-- COMMAND...]",
    .doc = "Runs a job: starts its services and workers, and replaces those that die. Each worker "
           "runs COMMAND, or else the built-in trainer. With a COMMAND, JOB.yaml is optional.\v"
           "`reknit stop`, SIGTERM and Ctrl-C checkpoint and stop. `kill -HUP` reloads the job "
           "file.",
    .help_filter = help_with_settings,
};

/* The job's port is this host's network.port too, which shows that it is not alone: it may then
 * have fewer workers than workers.min. */
static bool load_to_join(struct settings *settings, const struct run_arguments *arguments,
                         struct address *address, struct error *error) {
    if (!address_parse(address, arguments->join, error))
        return fail_within(error, "--join");
    if (!*address->host || !address->port)
        return fail(error, "--join needs both a host and a port, not '%s'", arguments->join);

    char port[NAME_BYTES];
    snprintf(port, sizeof port, "network.port=%u", address->port);
    struct texts overrides = {0};
    texts_add_all(&overrides, &arguments->overrides);
    texts_add(&overrides, port);
    bool loaded =
        job_file_load(settings, arguments->job_file, overrides.items, overrides.count, error);
    free(overrides.items);
    return loaded;
}

static bool find_membership_in(const struct settings *settings, struct address *address,
                               struct error *error) {
    *address = (struct address){.port = settings->network.port};
    SET_TEXT(address->host, settings->network.listen);
    address_make_dialable(address);
    return address->port ||
           fail(error, "to find membership, --only needs --join HOST:PORT or network.port");
}

/* `membership` is set only for a run that joins. */
static bool load(struct settings *settings, const struct run_arguments *arguments,
                 struct address *membership, struct error *error) {
    bool loaded = arguments->join
                      ? load_to_join(settings, arguments, membership, error)
                      : job_file_load(settings, arguments->job_file, arguments->overrides.items,
                                      arguments->overrides.count, error) &&
                            (!joins(arguments) || find_membership_in(settings, membership, error));
    if (!loaded)
        return false;
    if (joins(arguments) && !*settings->network.secret_file)
        return fail(error, "joining needs network.secret_file: a copy of the job's secret, "
                           "which is DIR/secret where it was started");
    bool needs_plugins = !joins(arguments) || arguments->portion == ONLY_BUFFERS;
    return !needs_plugins || job_file_find_plugins(settings, error);
}

static bool has_finished(const char *directory, const struct settings *settings) {
    json_t *summary = directory ? run_file_load(directory, SUMMARY_FILE) : NULL;
    uint64_t steps = (uint64_t)json_integer_value(json_object_get(summary, "steps"));
    bool finished = summary && steps >= settings->steps && !run_is_live(directory);
    json_decref(summary);
    return finished;
}

/* Once a job has ended nobody is left to ask, but a host that joins may see its run directory: as
 * its own, or as the folder of the secret. One that runs alone may begin a resumed job. */
static bool comes_too_late(const struct run_arguments *arguments, const struct settings *settings) {
    if (!arguments->join || arguments->portion != WHOLE_RUN || arguments->stay)
        return false;
    char secret_file[PATH_MAX];
    SET_TEXT(secret_file, settings->network.secret_file);
    return has_finished(arguments->directory, settings) ||
           has_finished(dirname(secret_file), settings);
}

static int run(const struct run_arguments *arguments) {
    struct settings settings;
    struct address join;
    struct error error;
    uint64_t watched = arguments->watch ? job_file_fingerprint(arguments->job_file) : 0;
    if (!load(&settings, arguments, &join, &error))
        return complain(EXIT_BAD_INPUT, &error);
    if (arguments->watch && !watched) {
        error_set(&error, "--watch cannot follow %s: it is empty, or no regular file",
                  arguments->job_file);
        return complain(EXIT_BAD_INPUT, &error);
    }
    warn_of_deprecated_variables();
    if (comes_too_late(arguments, &settings)) {
        puts("The job has finished already.");
        return EXIT_OK;
    }
    bool has_workers = arguments->portion == WHOLE_RUN || arguments->portion == ONLY_HOST;
    return supervise(&(struct launch){
        .settings = &settings,
        .job_file = arguments->job_file,
        .overrides = &arguments->overrides,
        .directory = arguments->directory,
        .join = joins(arguments) ? &join : NULL,
        .command = has_workers ? arguments->command.items : NULL,
        .portion = arguments->portion,
        .watched = watched,
        .stay = arguments->stay,
    });
}

int command_run(int argc, char **argv) {
    struct run_arguments arguments = {0};
    argp_parse(&parser, argc, argv, ARGP_IN_ORDER, NULL, &arguments);
    int status = run(&arguments);
    free(arguments.overrides.items);
    free(arguments.command.items);
    return supervisor_exit_status(status);
}
