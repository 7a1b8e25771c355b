#include "services/membership/journal.h"

#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/basics.h"
#include "common/io/json_lines.h"
#include "common/io/log.h"

#define FIRST_CAPACITY_BYTES (64 * KIB)
#define MAX_WAITING_BYTES (64 * MIB)

struct journal {
    int descriptor;
    char *path;
    /* The lines that are not wholly in the file. The first may be there in part. */
    char *waiting;
    size_t waiting_bytes, written_bytes, capacity;
    size_t file_bytes;
    bool blocked;
};

/* Truncating can wait for the disk even when it changes nothing. */
static bool mend_end(int descriptor) {
    off_t whole_bytes = 0;
    return json_lines_whole_bytes(descriptor, &whole_bytes) &&
           (whole_bytes == lseek(descriptor, 0, SEEK_END) ||
            ftruncate(descriptor, whole_bytes) == 0);
}

struct journal *journal_new(int descriptor, const char *path, struct error *error) {
    if (!mend_end(descriptor)) {
        error_set_errno(error, "cannot mend the end of %s", path);
        close(descriptor);
        return NULL;
    }
    struct journal *journal = allocate(1, sizeof *journal);
    journal->descriptor = descriptor;
    journal->file_bytes = lseek(descriptor, 0, SEEK_END);
    journal->path = copy_text(path);
    journal->waiting = reserve(NULL, &journal->capacity, FIRST_CAPACITY_BYTES, 1);
    return journal;
}

void journal_print(struct journal *journal, const char *format, ...) {
    for (;;) {
        size_t room = journal->capacity - journal->waiting_bytes;
        va_list arguments;
        va_start(arguments, format);
        size_t bytes =
            vsnprintf(journal->waiting + journal->waiting_bytes, room, format, arguments);
        va_end(arguments);
        if (bytes < room) {
            journal->waiting_bytes += bytes;
            return;
        }
        journal->waiting =
            reserve(journal->waiting, &journal->capacity, journal->waiting_bytes + bytes + 1, 1);
    }
}

static bool needs_escape(char byte) {
    return (unsigned char)byte < ' ' || byte == '"' || byte == '\\';
}

/* By hand, since jansson allocates for every string. */
void journal_print_string(struct journal *journal, const char *utf8) {
    journal_print(journal, "\"");
    while (*utf8) {
        int plain_bytes = 0;
        while (utf8[plain_bytes] && !needs_escape(utf8[plain_bytes]))
            plain_bytes++;
        journal_print(journal, "%.*s", plain_bytes, utf8);
        utf8 += plain_bytes;
        if (*utf8)
            journal_print(journal, "\\u%04x", (unsigned)*utf8++);
    }
    journal_print(journal, "\"");
}

void journal_print_number(struct journal *journal, double number) {
    if (isfinite(number))
        journal_print(journal, "%.17g", number);
    else
        journal_print(journal, "null");
}

/* Where the line that holds this byte begins. */
static size_t line_start(const struct journal *journal, size_t offset) {
    const char *newline = memrchr(journal->waiting, '\n', offset);
    return newline ? newline + 1 - journal->waiting : 0;
}

static size_t next_line_start(const struct journal *journal, size_t offset) {
    return (char *)rawmemchr(journal->waiting + offset, '\n') + 1 - journal->waiting;
}

static void cut_out(struct journal *journal, size_t start, size_t end) {
    memmove(journal->waiting + start, journal->waiting + end, journal->waiting_bytes - end);
    journal->waiting_bytes -= end - start;
}

/* Returns the errno that stopped it, or 0. */
static int write_waiting(struct journal *journal) {
    int failure = 0;
    while (!failure && journal->written_bytes < journal->waiting_bytes) {
        ssize_t count =
            TEMP_FAILURE_RETRY(write(journal->descriptor, journal->waiting + journal->written_bytes,
                                     journal->waiting_bytes - journal->written_bytes));
        if (count < 0)
            failure = errno;
        else
            journal->written_bytes += count;
    }
    size_t whole_bytes = line_start(journal, journal->written_bytes);
    if (whole_bytes)
        cut_out(journal, 0, whole_bytes);
    journal->written_bytes -= whole_bytes;
    journal->file_bytes += whole_bytes;
    return failure;
}

/* The first line stays, to complete what the file has of it. */
static void drop_older_half(struct journal *journal) {
    size_t start = next_line_start(journal, 0);
    cut_out(journal, start, MAX(start, line_start(journal, journal->waiting_bytes / 2)));
    log_line("%s still cannot be written; the older lines that waited for it are lost",
             journal->path);
}

void journal_end_line(struct journal *journal) {
    journal_print(journal, "\n");
    int failure = write_waiting(journal);
    if (failure && !journal->blocked)
        log_line("cannot write %s: %s; its lines wait in memory", journal->path, strerror(failure));
    if (!failure && journal->blocked)
        log_line("%s is being written again", journal->path);
    journal->blocked = failure != 0;
    if (journal->waiting_bytes > MAX_WAITING_BYTES)
        drop_older_half(journal);
}

size_t journal_bytes(const struct journal *journal) {
    return journal->blocked ? 0 : journal->file_bytes;
}

int journal_descriptor(const struct journal *journal) {
    return journal->descriptor;
}

void journal_visit_backwards(const struct journal *journal,
                             bool (*visit)(void *context, const json_t *line), void *context) {
    bool more = true;
    for (size_t end = journal->waiting_bytes; more && end > 0;) {
        size_t start = line_start(journal, end - 1);
        json_t *line = json_loadb(journal->waiting + start, end - start, 0, NULL);
        more = !line || visit(context, line);
        json_decref(line);
        end = start;
    }
    if (more && !json_lines_visit_backwards(journal->descriptor, visit, context))
        log_line("cannot read %s: %s", journal->path, strerror(errno));
}

void journal_free(struct journal *journal) {
    if (!journal)
        return;
    int failure = write_waiting(journal);
    if (failure)
        log_line("the last %zu bytes of %s are lost: %s",
                 journal->waiting_bytes - journal->written_bytes, journal->path, strerror(failure));
    close(journal->descriptor);
    free(journal->waiting);
    free(journal->path);
    free(journal);
}
