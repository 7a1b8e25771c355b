/* reknit drill */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/text.h"
#include "common/command/options.h"
#include "common/report/report.h"
#include "services/drill/checks.h"
#include "services/drill/drill.h"
#include "services/drill/folders.h"
#include "services/drill/trial.h"

struct drill_arguments {
    const char *file, *directory;
    struct texts command;
};

static error_t parse_option(int key, char *argument, struct argp_state *state) {
    struct drill_arguments *arguments = state->input;
    if (key == OPTION_DIR)
        arguments->directory = argument;
    else if (key == ARGP_KEY_ARG && state->quoted && arguments->file)
        texts_add(&arguments->command, argument);
    else
        return parse_operand(key, argument, state, &arguments->file);
    return 0;
}

static const struct argp parser = {
    .options =
        (const struct argp_option[]){
            {"dir", OPTION_DIR, "DIR", 0,
             "Keep the runs and the reports here, in place of an earlier drill's (default: a new "
             "directory under runs/)",
             0},
            {0},
        },
    .parser = parse_option,
    .args_doc = "DRILL.yaml [-- COMMAND...]",
    .doc = "Runs a job, does the file's faults to it, and checks that it ends with the same bits "
           "as an undisturbed run. Each worker runs COMMAND, or else the built-in trainer.\v"
           "A drill file:\n"
           "  job: job.yaml\n"
           "  faults:\n"
           "    - {at: {step: 20, phase: reduce}, do: kill, target: worker}\n"
           "  expect: {recovery: 500ms}\n"
           "\n"
           "It writes report.json, junit.xml and report.html, and exits 1 if a check fails.",
};

/* Names and details come from files and trainers, and must not steer the terminal. */
static void print_row(const char *label, const char *text) {
    char *plain = copy_text(text);
    printf("%-10s %.*s\n", label, (int)text_make_printable(plain, strlen(plain)), plain);
    free(plain);
}

static void print_summary(const json_t *verdict, const char *directory) {
    const json_t *checks = json_object_get(verdict, "checks");
    putchar('\n');
    for (size_t i = 0; i < json_array_size(checks); i++) {
        const json_t *check = json_array_get(checks, i);
        const char *status = check_text(check, "status");
        struct error row;
        error_set(&row, "%-14s %s", check_text(check, "name"), check_text(check, "detail"));
        print_row(strcmp(status, "failed") == 0 ? "FAILED" : status, row.text);
    }
    putchar('\n');
    if (*check_text(verdict, "digest")) {
        print_row("Digest", check_text(verdict, "digest"));
        print_row("Reference", check_text(verdict, "reference_digest"));
    }
    bool passed = !verdict_first_failure(verdict);
    if (!passed)
        print_row("Replay", check_text(verdict, "replay"));
    struct error line;
    error_set(&line, "%s %s in %.1f s", check_text(verdict, "name"), passed ? "passed" : "FAILED",
              json_number_value(json_object_get(verdict, "seconds")));
    print_row("Verdict", line.text);
    printf("%-10s %s/" PAGE_FILE "\n", "Report", directory);
}

static int conduct(const struct trial *trial) {
    struct error error;
    json_t *verdict;
    processes_prepare();
    enum exit_status status =
        (trial->scenario->random.budget_ms ? campaign_run : trial_run)(trial, &verdict, &error);
    if (!verdict)
        return complain(status, &error);
    if (!trial_write_reports(trial->directory, verdict, &error)) {
        status = complain(EXIT_TOOL_FAILED, &error);
    } else {
        print_summary(verdict, trial->directory);
        const json_t *failure = verdict_first_failure(verdict);
        error_set(&error, "the drill has failed its check of %s", check_text(failure, "name"));
        int printed = finish_output();
        status = failure ? complain(status, &error) : printed;
    }
    json_decref(verdict);
    return status;
}

static int drill(const struct drill_arguments *arguments, struct scenario *scenario) {
    struct error error;
    const char *const *command = arguments->command.items;
    if (!scenario_load(scenario, arguments->file, NULL, 0, &error) ||
        (command && !program_check(command[0], &error))) {
        if (arguments->directory)
            drill_folder_withdraw_reports(arguments->directory);
        return complain(EXIT_BAD_INPUT, &error);
    }
    warn_of_deprecated_variables();
    char directory[PATH_MAX];
    int lock = drill_folder_open(arguments->directory, directory, &error);
    if (lock < 0)
        return complain(EXIT_BAD_INPUT, &error);
    struct display display = display_open(false);
    int status = conduct(&(struct trial){.scenario = scenario,
                                         .file = arguments->file,
                                         .command = command,
                                         .directory = directory,
                                         .display = &display});
    close(lock);
    return status;
}

int command_drill(int argc, char **argv) {
    struct drill_arguments arguments = {0};
    argp_parse(&parser, argc, argv, ARGP_IN_ORDER, NULL, &arguments);
    struct scenario *scenario = allocate(1, sizeof *scenario);
    int status = drill(&arguments, scenario);
    free(scenario);
    free(arguments.command.items);
    return status;
}

int drill_check(const char *path, const char *const *overrides, size_t override_count) {
    struct scenario *scenario = allocate(1, sizeof *scenario);
    struct error error;
    bool loaded = scenario_load(scenario, path, overrides, override_count, &error);
    if (loaded) {
        warn_of_deprecated_variables();
        char *text = scenario_dump(scenario);
        fputs(text, stdout);
        free(text);
    }
    free(scenario);
    return loaded ? finish_output() : complain(EXIT_BAD_INPUT, &error);
}
