#include "common/command/display.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/text.h"
#include "common/command/options.h"
#include "common/io/clock.h"
#include "common/io/log.h"
#include "common/wire/numbers.h"

#define OWN_SOURCE "run"

enum {
    BAR_PERIOD_MS = 80,
    LINE_PERIOD_MS = 10000,
    RATE_PERIOD_MS = 1000,
    BAR_CELLS = 16,
};

struct line {
    char text[2 * ERROR_TEXT_BYTES];
};

#define append(line, ...) text_append((line)->text, sizeof(line)->text, __VA_ARGS__)

struct display display_open(bool quiet) {
    const char *terminal = getenv("TERM");
    bool can_redraw = isatty(STDOUT_FILENO) && !(terminal && strcmp(terminal, "dumb") == 0);
    return (struct display){.style = quiet        ? DISPLAY_NOTHING
                                     : can_redraw ? DISPLAY_BAR
                                                  : DISPLAY_LINES};
}

void display_begin_run(struct display *display, const struct settings *settings) {
    if (display->style != DISPLAY_NOTHING && settings->log.format == LOG_JSON)
        display->style = DISPLAY_JSON;
    display->names_workers = settings->log.echo == ECHO_ALL;
    log_configure(settings->log.format, OWN_SOURCE);
    screen_hurry(&display->screen);
}

void display_clear(struct display *display) {
    screen_settle(&display->screen);
}

/* ---- Lines */

static char *copy_printable(const char *text, size_t bytes) {
    char *copy = allocate(bytes + 1, 1);
    memcpy(copy, text, bytes);
    copy[text_make_printable(copy, bytes)] = '\0';
    return copy;
}

/* Takes the fields, which only JSON shows. They may be NULL. */
static void add_line(struct display *display, const char *source, const char *text, size_t bytes,
                     json_t *fields) {
    char *message = copy_printable(text, bytes);
    if (display->style == DISPLAY_JSON) {
        json_t *record = log_record(source, message);
        json_object_update(record, fields);
        free(message);
        message = json_dumps(record, JSON_COMPACT);
        json_decref(record);
    }
    if (message && display->style != DISPLAY_NOTHING)
        screen_add_line(&display->screen, message);
    json_decref(fields);
    free(message);
}

static void say(struct display *display, const char *text, json_t *fields) {
    add_line(display, OWN_SOURCE, text, strlen(text), fields);
    screen_flush(&display->screen);
}

void display_line(struct display *display, const char *format, ...) {
    struct line line;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line.text, sizeof line.text, format, arguments);
    va_end(arguments);
    say(display, line.text, NULL);
}

int display_failure(struct display *display, enum exit_status status, const struct error *error) {
    display_clear(display);
    if (display->style != DISPLAY_JSON)
        return complain(status, error);
    log_line("%s", error->text);
    return status;
}

static const char *last_version(const char *text, size_t *bytes) {
    while (*bytes && text[*bytes - 1] == '\r')
        --*bytes;
    const char *carriage_return = memrchr(text, '\r', *bytes);
    size_t rewritten_bytes = carriage_return ? carriage_return + 1 - text : 0;
    *bytes -= rewritten_bytes;
    return text + rewritten_bytes;
}

void display_worker_line(struct display *display, const char *worker, const char *text,
                         size_t bytes) {
    text = last_version(text, &bytes);
    char *line = allocate(NAME_BYTES + sizeof " | " + bytes, 1), *end = line;
    if (display->names_workers && display->style != DISPLAY_JSON)
        end = stpcpy(stpcpy(end, worker), " | ");
    end = mempcpy(end, text, bytes);
    add_line(display, worker, line, end - line, NULL);
    free(line);
}

void display_unfinished_line(struct display *display, const char *text, size_t bytes) {
    if (display->style != DISPLAY_BAR || display->names_workers)
        return;
    text = last_version(text, &bytes);
    char *row = copy_printable(text, bytes);
    screen_set_row(&display->screen, ROW_WORKER, row);
    free(row);
}

/* ---- Progress */

static void measure_rate(struct display *display, uint64_t step, uint64_t now_ms) {
    bool comparable = display->mark_step > 0 && step >= display->mark_step;
    if (comparable && (now_ms - display->mark_ms < RATE_PERIOD_MS || step == display->mark_step))
        return;
    if (comparable)
        display->steps_per_second = 1e3 * (step - display->mark_step) / (now_ms - display->mark_ms);
    display->mark_ms = now_ms;
    display->mark_step = step;
}

static void describe_progress(struct line *line, const struct display *display, uint64_t step,
                              const Progress *progress) {
    append(line, "step %" PRIu64, step);
    if (progress->steps)
        append(line, "/%" PRIu64, progress->steps);
    if (display->steps_per_second > 0)
        append(line, display->steps_per_second < 10 ? "  %.2g/s" : "  %.0f/s",
               display->steps_per_second);
    append(line, "  %u worker%s", progress->workers, progress->workers == 1 ? "" : "s");
    for (size_t i = 0; i < progress->n_metrics; i++)
        append(line, "  %s %.4g", progress->metrics[i]->name, progress->metrics[i]->value);
}

static void describe_fraction(struct line *line, double fraction) {
    append(line, "[");
    for (int cell = 1; cell <= BAR_CELLS; cell++)
        append(line, cell <= fraction * BAR_CELLS ? "#" : "-");
    append(line, "] ");
}

static json_t *progress_fields(const struct display *display, uint64_t step,
                               const Progress *progress) {
    return json_pack("{sI so? sf si so}", "step", (json_int_t)step, "steps",
                     progress->steps ? json_integer((json_int_t)progress->steps) : NULL,
                     "steps_per_second", display->steps_per_second, "workers",
                     (int)progress->workers, "metrics",
                     numbers_as_json(progress->metrics, progress->n_metrics));
}

void display_progress(struct display *display, uint64_t step, const Progress *progress) {
    /* A service that has yet to make or get a plan knows of neither steps nor workers. */
    if (step == 0 || (progress->steps == 0 && progress->workers == 0))
        return;
    uint64_t now_ms = clock_ms();
    measure_rate(display, step, now_ms);
    bool as_bar = display->style == DISPLAY_BAR;
    if (display->shown_ms && now_ms - display->shown_ms < (as_bar ? BAR_PERIOD_MS : LINE_PERIOD_MS))
        return;
    if (!as_bar && step == display->shown_step)
        return;
    display->shown_ms = now_ms;
    display->shown_step = step;

    struct line line = {""};
    if (as_bar && progress->steps)
        describe_fraction(&line, (double)step / progress->steps);
    describe_progress(&line, display, step, progress);
    if (as_bar) {
        screen_set_row(&display->screen, ROW_PROGRESS, line.text);
        screen_flush(&display->screen);
    } else {
        say(display, line.text, progress_fields(display, step, progress));
    }
}

void display_summary(struct display *display, json_t *summary) {
    struct line line = {"Finished"};
    const char *key, *separator = ":";
    json_t *value;
    json_object_foreach(summary, key, value) {
        if (strcmp(key, "format") == 0)
            continue;
        if (json_is_string(value))
            append(&line, "%s %s %s", separator, key, json_string_value(value));
        else if (json_is_integer(value))
            append(&line, "%s %s %lld", separator, key, json_integer_value(value));
        else if (json_is_real(value))
            append(&line, "%s %s %.4g", separator, key, json_real_value(value));
        else
            continue;
        separator = ",";
    }
    say(display, line.text, json_pack("{sO?}", "summary", summary));
}
