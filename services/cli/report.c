#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/command/options.h"
#include "common/io/files.h"
#include "common/io/history_tail.h"
#include "common/report/report.h"
#include "services/cli/commands.h"

static error_t parse_option(int key, char *argument, struct argp_state *state) {
    return parse_operand(key, argument, state, state->input);
}

static const struct argp parser = {
    .parser = parse_option,
    .args_doc = "DIR",
    .doc = "Draws a run or a drill as DIR/" PAGE_FILE ", one page that needs no network. It reads "
           "only files, so the job may be running or over.",
};

static bool holds(const char *directory, const char *name) {
    char *path = file_path(directory, name);
    bool exists = access(path, F_OK) == 0;
    free(path);
    return exists;
}

static bool is_verdict(const json_t *verdict, const char *path, struct error *error) {
    json_int_t format = json_integer_value(json_object_get(verdict, "format"));
    if (format > VERDICT_FORMAT)
        return fail(error, "%s is of format %lld, and reknit %s reads only up to format %d", path,
                    format, REKNIT_RELEASE, VERDICT_FORMAT);
    return (format > 0 && json_is_array(json_object_get(verdict, "checks"))) ||
           fail(error, "%s is not a report that reknit wrote", path);
}

static bool load_verdict(const char *directory, json_t **verdict, struct error *error) {
    char *path = file_path(directory, VERDICT_FILE);
    json_error_t flaw;
    *verdict = json_load_file(path, JSON_ALLOW_NUL, &flaw);
    bool loaded = *verdict ? is_verdict(*verdict, path, error)
                           : fail(error, "cannot read %s: %s", path, flaw.text);
    free(path);
    return loaded;
}

/* One that has no verdict yet is drawn as a plain run, beside its reference. */
static bool draw_drill(const char *directory, struct error *error) {
    char *run = file_path(directory, DRILL_RUN_FOLDER);
    char *reference = file_path(directory, DRILL_REFERENCE_FOLDER);
    json_t *verdict = NULL;
    bool found =
        holds(directory, VERDICT_FILE)
            ? load_verdict(directory, &verdict, error)
            : holds(run, HISTORY_FILE) ||
                  fail(error, "%s holds neither a run's " HISTORY_FILE " nor a drill", directory);
    bool drawn = found && report_write(run, reference, verdict, directory, error);
    json_decref(verdict);
    free(reference);
    free(run);
    return drawn;
}

int command_report(int argc, char **argv) {
    const char *directory = NULL;
    argp_parse(&parser, argc, argv, 0, NULL, &directory);

    struct error error;
    if (!(holds(directory, HISTORY_FILE) ? report_write(directory, NULL, NULL, directory, &error)
                                         : draw_drill(directory, &error)))
        return complain(EXIT_BAD_INPUT, &error);
    char *page = file_path(directory, PAGE_FILE);
    puts(page);
    free(page);
    return finish_output();
}
