#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "common/command/options.h"
#include "common/command/run_directory.h"
#include "common/io/files.h"
#include "common/io/job_file.h"
#include "services/cli/commands.h"
#include "services/cli/reload_overrides.h"
#include "services/cli/reload_request.h"

struct reload_arguments {
    const char *directory;
    struct texts overrides;
};

static error_t parse_option(int key, char *argument, struct argp_state *state) {
    struct reload_arguments *arguments = state->input;
    if (key != OPTION_SET)
        return parse_operand(key, argument, state, &arguments->directory);
    texts_add(&arguments->overrides, argument);
    return 0;
}

static const struct argp parser = {
    .options = (const struct argp_option[]){SET_OPTION, {0}},
    .parser = parse_option,
    .args_doc = "DIR",
    .doc = "Reads a running job's file again, and applies it at a step boundary. The overrides of "
           "the run and of earlier reloads still hold, also after a resume. A bad file, or a "
           "change to a setting that "
           "is not live, is refused and the job runs on.",
};

/* Borrowed from the run's record. */
struct run {
    const char *name, *job_file, *working_directory, *membership, *secret_file;
    json_t *overrides, *environment;
    int joined;
};

static bool read_record(json_t *record, const char *directory, struct run *run,
                        struct error *error) {
    run->job_file = json_string_value(json_object_get(record, "job_file"));
    if (json_unpack(record, "{ss ss ss ss so so sb}", "name", &run->name, "working_directory",
                    &run->working_directory, "membership", &run->membership, "secret_file",
                    &run->secret_file, "overrides", &run->overrides, "environment",
                    &run->environment, "joined", &run->joined) != 0)
        return fail(error, "%s/" RECORD_FILE " does not say how the run was started", directory);
    if (run->joined)
        return fail(error, "the run in %s only joined its job: reload the one that started it",
                    directory);
    return run_is_live(directory) || fail(error, "no job is running in %s", directory);
}

static void add_strings(struct texts *texts, const json_t *array) {
    for (size_t i = 0; i < json_array_size(array); i++)
        if (json_is_string(json_array_get(array, i)))
            texts_add(texts, json_string_value(json_array_get(array, i)));
}

/* In the run's surroundings, not in those of the shell that asks. */
static bool resolve(struct settings *settings, const struct run *run, const json_t *reloads,
                    struct error *error) {
    if (chdir(run->working_directory) != 0)
        return fail_errno(error, "cannot enter the run's working directory, %s",
                          run->working_directory);
    struct texts variables = {0}, overrides = {0};
    add_strings(&variables, run->environment);
    texts_add(&variables, NULL);
    add_strings(&overrides, run->overrides);
    add_strings(&overrides, reloads);

    char **own_environment = environ;
    environ = (char **)variables.items;
    bool resolved = job_file_load(settings, run->job_file, overrides.items, overrides.count, error);
    environ = own_environment;
    free(variables.items);
    free(overrides.items);
    return resolved && job_file_find_plugins(settings, error);
}

/* Each replaces an earlier one for its key, so that the list stays short. */
static bool add_override(json_t *reloads, const char *override, struct error *error) {
    size_t key_bytes = strcspn(override, "=") + 1;
    for (size_t i = json_array_size(reloads); i-- > 0;) {
        const char *earlier = json_string_value(json_array_get(reloads, i));
        if (!earlier || strncmp(earlier, override, key_bytes) == 0)
            json_array_remove(reloads, i);
    }
    return json_array_append_new(reloads, json_string(override)) == 0 ||
           fail(error, "--set %s is not UTF-8", override);
}

static enum exit_status reload(const char *directory, const struct run *run, json_t *reloads,
                               const struct texts *overrides, struct error *error) {
    for (size_t i = 0; i < overrides->count; i++)
        if (!add_override(reloads, overrides->items[i], error))
            return EXIT_BAD_INPUT;
    struct settings settings;
    struct reload_request request = {.directory = directory,
                                     .job_name = run->name,
                                     .membership = run->membership,
                                     .settings = &settings};
    if (!resolve(&settings, run, reloads, error) ||
        !secret_read(&request.secret, run->secret_file, error))
        return EXIT_BAD_INPUT;

    struct settings base;
    bool has_base = resolve(&base, run, NULL, error);

    uint64_t first_step;
    enum exit_status status = reload_request_send(&request, &first_step, error);
    if (status != EXIT_OK)
        return status;
    printf("The new settings apply from step %" PRIu64 ".\n", first_step);
    return reload_overrides_store(directory, reloads, has_base ? &base : NULL, error)
               ? EXIT_OK
               : EXIT_TOOL_FAILED;
}

/* Reloads take turns, so that none is resolved without the overrides of the one before. */
static enum exit_status reload_in_turn(const char *directory, const struct run *run,
                                       const struct texts *overrides, struct error *error) {
    char *path = file_path(directory, RECORD_FILE);
    int turn = open(path, O_RDWR | O_CLOEXEC);
    free(path);
    enum exit_status status = EXIT_TOOL_FAILED;
    if (turn >= 0 && flock(turn, LOCK_EX) == 0) {
        json_t *reloads = run_file_load(directory, RELOADS_FILE);
        reloads = reloads ? reloads : json_array();
        status = reload(directory, run, reloads, overrides, error);
        json_decref(reloads);
    } else {
        file_describe_lock_failure(directory, error);
    }
    close_if_open(turn);
    return status;
}

int command_reload(int argc, char **argv) {
    struct reload_arguments arguments = {0};
    argp_parse(&parser, argc, argv, 0, NULL, &arguments);

    struct error error;
    struct run run;
    char directory[PATH_MAX];
    json_t *record = run_record_load(arguments.directory, &error);
    enum exit_status status = EXIT_BAD_INPUT;
    if (record && read_record(record, arguments.directory, &run, &error) &&
        path_make_absolute(arguments.directory, directory, &error))
        status = reload_in_turn(directory, &run, &arguments.overrides, &error);
    json_decref(record);
    free(arguments.overrides.items);
    return status == EXIT_OK ? finish_output() : complain(status, &error);
}
