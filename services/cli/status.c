#include <math.h>
#include <stdio.h>
#include <unistd.h>

#include "common/command/display.h"
#include "common/command/options.h"
#include "common/command/run_directory.h"
#include "common/io/clock.h"
#include "common/io/files.h"
#include "common/io/history_tail.h"
#include "common/io/status_file.h"
#include "services/cli/commands.h"
#include "services/cli/status_table.h"

#define CLEAR_SCREEN "\033[H\033[J"

enum { OPTION_REPEAT = 'w', OPTION_PROBE = 'c', WATCH_PERIOD_SECONDS = 1 };

/* Membership rewrites status.json once a second. */
enum { UPDATE_TIMEOUT_MS = 2500, POLL_INTERVAL_US = 50000 };

struct status_arguments {
    const char *directory;
    bool json, watch, check;
};

static error_t parse_option(int key, char *argument, struct argp_state *state) {
    struct status_arguments *arguments = state->input;
    arguments->json |= key == OPTION_JSON;
    arguments->watch |= key == OPTION_REPEAT;
    arguments->check |= key == OPTION_PROBE;
    if (key == ARGP_KEY_END && arguments->check && (arguments->json || arguments->watch))
        argp_error(state, "--check goes with no other option");
    if (key == OPTION_JSON || key == OPTION_REPEAT || key == OPTION_PROBE)
        return 0;
    return parse_operand(key, argument, state, &arguments->directory);
}

static const struct argp parser = {
    .options =
        (const struct argp_option[]){
            JSON_OPTION,
            {"watch", OPTION_REPEAT, NULL, 0, "Show it again every second, until the run ends", 0},
            {"check", OPTION_PROBE, NULL, 0,
             "Only exit 0 if a run lives in DIR, and 1 if none does", 0},
            {0},
        },
    .parser = parse_option,
    .args_doc = "DIR",
    .doc = "Shows a run's last committed step, its pace, its metrics and its processes. It reads "
           "only files, so it answers whatever state the job is in.",
};

static json_t *gather(const char *directory, const json_t *record) {
    bool running = run_is_live(directory), joined = json_is_true(json_object_get(record, "joined"));
    uint64_t step = 0, generation = 0;
    history_tail(directory, &step, &generation);
    json_t *processes = running ? run_file_load(directory, PROCESSES_FILE) : NULL;
    return json_pack("{sI sI sb sb sO? so so? so?}", "step", (json_int_t)step, "generation",
                     (json_int_t)generation, "running", running, "joined", joined, "membership",
                     json_object_get(record, "membership"), "processes",
                     processes ? processes : json_array(), "job",
                     running && !joined ? status_file_load(directory) : NULL, "summary",
                     run_file_load(directory, SUMMARY_FILE));
}

static double get_status_time(const json_t *job) {
    return json_number_value(json_object_get(job, "time"));
}

/* Returns the present time by the clock that stamped `job`. That clock may have been stepped, or be
 * another machine's, so a timestamp far from ours counts as silence only if it stops changing. */
static double estimate_job_time(const char *directory, const json_t *job) {
    double stamped_seconds = get_status_time(job), now_seconds = clock_unix_seconds();
    if (!job || fabs(now_seconds - stamped_seconds) <= STATUS_STALE_SECONDS)
        return now_seconds;
    bool is_in_future = stamped_seconds > now_seconds;
    uint64_t timeout_ms = is_in_future ? (STATUS_STALE_SECONDS + 1) * 1000 : UPDATE_TIMEOUT_MS;
    for (uint64_t start_ms = clock_ms(); clock_ms() - start_ms < timeout_ms;) {
        usleep(POLL_INTERVAL_US);
        json_t *latest = status_file_load(directory);
        bool has_changed = latest && get_status_time(latest) != stamped_seconds;
        json_decref(latest);
        if (has_changed)
            return stamped_seconds;
    }
    return is_in_future ? stamped_seconds + (double)timeout_ms / 1000 : now_seconds;
}

static int show(const struct status_arguments *arguments, bool *running) {
    struct error error;
    json_t *record = run_record_load(arguments->directory, &error);
    if (!record)
        return complain(EXIT_BAD_INPUT, &error);
    json_t *status = gather(arguments->directory, record);
    *running = json_is_true(json_object_get(status, "running"));
    bool redraws = arguments->watch && display_open(false).style == DISPLAY_BAR;
    if (arguments->json) {
        json_dumpf(status, stdout, 0);
    } else {
        const json_t *job = json_object_get(status, "job");
        double now_seconds =
            estimate_job_time(arguments->directory, json_is_object(job) ? job : NULL);
        fputs(redraws ? CLEAR_SCREEN : "", stdout);
        status_print_table(status, now_seconds);
    }
    if (arguments->json || (arguments->watch && !redraws && *running))
        putchar('\n');
    json_decref(status);
    json_decref(record);
    return finish_output();
}

static int check(const char *directory) {
    if (run_is_live(directory))
        return EXIT_OK;
    struct error error;
    error_set(&error, "nothing runs in %s", directory);
    return complain(EXIT_JOB_FAILED, &error);
}

int command_status(int argc, char **argv) {
    struct status_arguments arguments = {0};
    argp_parse(&parser, argc, argv, 0, NULL, &arguments);
    if (arguments.check)
        return check(arguments.directory);
    for (bool running = false;; sleep(WATCH_PERIOD_SECONDS)) {
        int status = show(&arguments, &running);
        if (status != EXIT_OK || !arguments.watch || !running)
            return status;
    }
}
