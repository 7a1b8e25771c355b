#include "services/cli/status_table.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "common/base/basics.h"
#include "common/base/error.h"
#include "common/base/text.h"

enum { LINE_BYTES = 1024 };

#define append(line, ...) text_append(line, LINE_BYTES, __VA_ARGS__)

static const char *text_of(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static double number_of(const json_t *object, const char *key) {
    return json_number_value(json_object_get(object, key));
}

static bool has(const json_t *object, const char *key) {
    const json_t *value = json_object_get(object, key);
    return value && !json_is_null(value);
}

static void print_line(const char *format, ...) PRINTF_LIKE(1, 2);
static void print_line(const char *format, ...) {
    char line[LINE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    printf("%.*s\n", (int)text_make_printable(line, strlen(line)), line);
}

static void print_fact(const char *name, const char *text) {
    if (*text)
        print_line("%-12s %s", name, text);
}

/* ---- The job */

static void print_state(const json_t *job, double unix_seconds) {
    char line[LINE_BYTES] = "";
    double silent_seconds = unix_seconds - number_of(job, "time");
    append(line, "%s", text_of(job, "state"));
    if (has(job, "reason"))
        append(line, ": %s", text_of(job, "reason"));
    if (silent_seconds > STATUS_STALE_SECONDS)
        append(line, " (as of %.0f s ago; membership has been silent since)", silent_seconds);
    print_fact("State", line);
}

static void append_duration(char *line, double seconds) {
    if (seconds < 120)
        append(line, "%.0f s", seconds);
    else if (seconds < 7200)
        append(line, "%.0f min", seconds / 60);
    else
        append(line, "%.0f h", seconds / 3600);
}

static void print_pace(const json_t *job) {
    char line[LINE_BYTES] = "";
    double rate = number_of(job, "steps_per_second"), steps = number_of(job, "steps");
    if (rate <= 0)
        return;
    append(line, rate < 100 ? "%.3g steps/s" : "%.0f steps/s", rate);
    double left = (steps - number_of(job, "step")) / rate;
    if (left > 0) {
        append(line, ", about ");
        append_duration(line, left);
        append(line, " to step %.0f", steps);
    }
    print_fact("Pace", line);
}

static void print_numbers(const char *title, json_t *numbers) {
    char line[LINE_BYTES] = "";
    const char *name;
    const json_t *value;
    json_object_foreach(numbers, name, value) {
        if (json_is_real(value))
            append(line, "%s%s %.4g", *line ? "  " : "", name, json_real_value(value));
        else if (json_is_null(value))
            append(line, "%s%s nan", *line ? "  " : "", name);
    }
    print_fact(title, line);
}

static void print_job(json_t *job, double unix_seconds) {
    print_state(job, unix_seconds);
    print_pace(job);
    print_numbers("Metrics", json_object_get(job, "metrics"));
    if (has(job, "checkpoint_step"))
        print_line("%-12s step %.0f", "Checkpoint", number_of(job, "checkpoint_step"));
    if (has(job, "checkpoint_error"))
        print_line("%-12s failed: %s", "Checkpoint", text_of(job, "checkpoint_error"));
    if (has(job, "last_recovery_ms"))
        print_line("%-12s %.0f, the last in %.0f ms", "Recoveries",
                   number_of(json_object_get(job, "totals"), "recoveries"),
                   number_of(job, "last_recovery_ms"));
    print_fact("Report", text_of(job, "url"));
}

/* ---- Its processes */

static void add_rows(json_t *rows, const json_t *list, const char *role) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        json_t *item = json_array_get(list, i);
        const char *name = text_of(item, "name");
        if (!json_object_get(rows, name))
            json_object_set_new(rows, name, json_pack("{ss}", "role", role));
        json_object_update(json_object_get(rows, name), item);
    }
}

static void print_row(const json_t *row, int name_width) {
    char line[LINE_BYTES] = "";
    append(line, "%-12s ", text_of(row, "role"));
    if (has(row, "pid"))
        append(line, "%8.0f", number_of(row, "pid"));
    else
        append(line, "%8s", "-");
    if (has(row, "step_ms"))
        append(line, "  %-*s %6.0f %9.1f %9.1f", name_width, text_of(row, "name"),
               number_of(row, "shares"), number_of(row, "step_ms"), number_of(row, "lag_ms"));
    else
        append(line, "  %s%s", text_of(row, "name"),
               json_is_true(json_object_get(row, "benched")) ? " (benched)" : "");
    print_line("%s", line);
}

/* This machine's come first, and then those that only membership knows of. */
static void print_processes(const json_t *processes, const json_t *job) {
    json_t *rows = json_object(), *row;
    add_rows(rows, processes, "");
    add_rows(rows, json_object_get(job, "hosts"), "reducer");
    add_rows(rows, json_object_get(job, "workers"), "worker");
    const char *name;
    int name_width = strlen("NAME");
    json_object_foreach(rows, name, row) {
        name_width = MAX(name_width, (int)MIN(strlen(name), NAME_BYTES));
    }
    if (job)
        printf("\n%-12s %8s  %-*s %6s %9s %9s\n", "ROLE", "PID", name_width, "NAME", "SHARES",
               "STEP ms", "LAG ms");
    else
        printf("\n%-12s %8s  %s\n", "ROLE", "PID", "NAME");
    json_object_foreach(rows, name, row) {
        print_row(row, name_width);
    }
    json_decref(rows);
}

void status_print_table(json_t *status, double unix_seconds) {
    bool running = json_is_true(json_object_get(status, "running"));
    json_t *job = has(status, "job") ? json_object_get(status, "job") : NULL;
    json_t *summary = json_object_get(status, "summary");
    if (json_is_true(json_object_get(status, "joined")))
        printf("%s, as part of a job whose membership is elsewhere\n",
               running ? "Running" : "Not running");
    else
        printf("%s at step %.0f, generation %.0f\n", running ? "Running" : "Not running",
               number_of(status, "step"), number_of(status, "generation"));
    if (job)
        print_job(job, unix_seconds);
    print_fact("Digest", text_of(summary, "digest"));
    print_numbers("Result", summary);
    if (!running)
        return;
    print_fact("Membership", text_of(status, "membership"));
    print_processes(json_object_get(status, "processes"), job);
}
