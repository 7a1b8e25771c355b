#include "common/io/log.h"

#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "common/base/text.h"
#include "common/io/log_writer.h"

enum {
    TIME_BYTES = sizeof "2000-01-01T00:00:00.000Z",
    /* A line is at most what a pipe keeps in one piece, and JSON may double the message. */
    TEXT_MESSAGE_BYTES = PIPE_BUF - TIME_BYTES,
    JSON_MESSAGE_BYTES = PIPE_BUF / 2 - 3 * NAME_BYTES,
};

static struct {
    enum log_format format;
    char source[NAME_BYTES];
} configured;

void log_configure(enum log_format format, const char *source) {
    configured.format = format;
    SET_TEXT(configured.source, source);
    configured.source[text_make_printable(configured.source, strlen(configured.source))] = '\0';
}

static void format_time(char text[TIME_BYTES]) {
    struct timespec now;
    struct tm utc;
    clock_gettime(CLOCK_REALTIME, &now);
    size_t length = strftime(text, TIME_BYTES, "%FT%T", gmtime_r(&now.tv_sec, &utc));
    snprintf(text + length, TIME_BYTES - length, ".%03ldZ", now.tv_nsec / 1000000);
}

json_t *log_record(const char *source, const char *message) {
    char now[TIME_BYTES];
    format_time(now);
    return json_pack("{ss ss ss}", "time", now, "source", source, "message", message);
}

static size_t format_text(char line[PIPE_BUF], const char *message) {
    char now[TIME_BYTES];
    format_time(now);
    return snprintf(line, PIPE_BUF, "%s %s", now, message);
}

static size_t format_json(char line[PIPE_BUF], const char *message) {
    json_t *record = log_record(configured.source, message);
    size_t length = json_dumpb(record, line, PIPE_BUF, JSON_COMPACT);
    json_decref(record);
    return length;
}

/* A reader that has gone must not end the process, and how SIGPIPE is handled is the trainer's
 * business. So the signal is blocked for the write, and taken back if the write raised it. */
static void write_without_sigpipe(const char *line, size_t length) {
    sigset_t sigpipe, before;
    sigemptyset(&sigpipe);
    sigaddset(&sigpipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &sigpipe, &before);
    if (TEMP_FAILURE_RETRY(write(STDERR_FILENO, line, length)) < 0 && errno == EPIPE)
        TEMP_FAILURE_RETRY(sigtimedwait(&sigpipe, NULL, &(struct timespec){0}));
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void log_line(const char *format, ...) {
    int callers_errno = errno;
    bool as_json = configured.format == LOG_JSON;
    char message[TEXT_MESSAGE_BYTES], line[PIPE_BUF];

    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, as_json ? JSON_MESSAGE_BYTES : TEXT_MESSAGE_BYTES, format, arguments);
    va_end(arguments);
    message[text_make_printable(message, strlen(message))] = '\0';

    size_t length = as_json ? format_json(line, message) : format_text(line, message);
    line[length++] = '\n';
    if (!log_writer_submit(line, length))
        write_without_sigpipe(line, length);
    errno = callers_errno;
}
