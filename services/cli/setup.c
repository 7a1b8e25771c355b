#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/io/history_tail.h"
#include "common/settings/table.h"
#include "services/cli/reload_overrides.h"
#include "services/cli/supervision.h"

static bool find_programs(struct supervisor *s, struct error *error) {
    static const char *const names[ROLE_COUNT] = {
        [ROLE_MEMBERSHIP] = "reknit-membership",
        [ROLE_BUFFERS] = "reknit-buffers",
        [ROLE_REDUCER] = "reknit-reducer",
        [ROLE_WORKER] = "reknit-trainer",
        [ROLE_RELOADER] = "reknit",
    };
    for (enum role role = 0; role < ROLE_COUNT; role++) {
        bool needed = role != ROLE_WORKER || !s->launch->command;
        if (needed && !program_beside(names[role], s->programs[role], error))
            return false;
    }
    return true;
}

static bool open_directory(struct supervisor *s, struct error *error) {
    const char *path = s->launch->directory;
    char fresh[PATH_MAX];
    if (!path) {
        if (!run_directory_make_fresh(s->settings.name, fresh, error))
            return false;
        path = fresh;
        display_line(&s->display, "Run directory: %s", path);
    }
    return run_directory_open(&s->directory, path, s->settings.network.secret_file, error);
}

/* The port stays ours while membership is replaced, so that everyone can keep dialling it. */
static bool settle_address(struct supervisor *s, struct error *error) {
    if (s->launch->join) {
        address_format(s->launch->join, s->listen_address);
        address_format(s->launch->join, s->dial_address);
        return true;
    }
    struct address address = {.port = s->settings.network.port};
    SET_TEXT(address.host, s->settings.network.listen);
    s->reservation = address_reserve(&address, error);
    if (s->reservation < 0)
        return false;
    address_format(&address, s->listen_address);
    address_make_dialable(&address);
    address_format(&address, s->dial_address);
    return true;
}

static bool bears_on_settings(const char *variable) {
    return settings_reads_variable(variable) || strncmp(variable, "HOME=", strlen("HOME=")) == 0;
}

/* NULL if one is not UTF-8. Without `wanted` it takes them all. */
static json_t *texts_as_json(const char *const *texts, bool (*wanted)(const char *)) {
    json_t *array = json_array();
    for (; texts && *texts; texts++)
        if ((!wanted || wanted(*texts)) && json_array_append_new(array, json_string(*texts)) != 0) {
            json_decref(array);
            return NULL;
        }
    return array;
}

/* All that a reload needs to resolve the job file exactly as this run did. */
static bool write_record(struct supervisor *s, struct error *error) {
    const struct launch *launch = s->launch;
    char job_file[PATH_MAX], working_directory[PATH_MAX];
    if (!getcwd(working_directory, sizeof working_directory))
        return fail_errno(error, "cannot find the working directory");
    if (launch->job_file && !path_make_absolute(launch->job_file, job_file, error))
        return false;
    json_t *record =
        json_pack("{si ss ss? so so ss ss ss sb}", "format", RECORD_FORMAT, "name",
                  s->settings.name, "job_file", launch->job_file ? job_file : NULL, "overrides",
                  texts_as_json(launch->overrides->items, NULL), "environment",
                  texts_as_json((const char *const *)environ, bears_on_settings),
                  "working_directory", working_directory, "membership", s->dial_address,
                  "secret_file", s->directory.secret_file, "joined", launch->join != NULL);
    if (!record)
        return fail(error, "a path, an override or a " VARIABLE_PREFIX " variable is not UTF-8");
    return run_directory_record(&s->directory, record, error);
}

enum exit_status setup_run(struct supervisor *s, struct error *error) {
    if (!find_programs(s, error))
        return EXIT_TOOL_FAILED;
    if (s->launch->command && !program_check(s->launch->command[0], error))
        return EXIT_BAD_INPUT;
    if (!open_directory(s, error) || !reload_overrides_restore(s, error) ||
        !settle_address(s, error) || !write_record(s, error))
        return EXIT_BAD_INPUT;
    if (s->launch->portion != WHOLE_RUN)
        display_line(&s->display, s->launch->join ? "Joining the job at %s" : "Listening on %s",
                     s->listen_address);

    /* The steps of an earlier run are no sign that this one works. */
    uint64_t generation;
    if (!s->launch->join && history_tail(s->directory.path, &s->step, &generation))
        s->headway.highest_step = s->step;
    return EXIT_OK;
}
