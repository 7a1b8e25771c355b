#include "services/membership/history.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "common/io/chores.h"
#include "common/io/clock.h"
#include "common/io/files.h"
#include "common/io/history_parts.h"
#include "common/io/history_tail.h"
#include "common/io/log.h"
#include "services/membership/journal.h"

#define LOCK_FILE "membership.lock"
#define CEILING_FILE "generation-ceiling"
#define DRAFT_FILE HISTORY_FILE ".draft"
#define LINE_OPENING "{\"event\":"

enum {
    GENERATIONS_RESERVED = 100,
    CEILING_DIGITS = 20,
};

struct history {
    char *directory;
    int lock, ceiling_file;
    uint64_t stored_ceiling;
    struct journal *journal;
    size_t max_bytes, keep;
    size_t rotation_bytes; /* at which the next is due; 0 for never */
    struct chores *chores;
    /* As found at opening. */
    struct stamp position;
    uint64_t ceiling;
};

static int open_in_directory(const struct history *history, const char *name, int flags,
                             struct error *error) {
    char *path = file_path(history->directory, name);
    int descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC | flags, PRIVATE_FILE_MODE);
    if (descriptor < 0)
        error_set_errno(error, "cannot open %s", path);
    free(path);
    return descriptor;
}

static bool take_lock(struct history *history, struct error *error) {
    history->lock = open_in_directory(history, LOCK_FILE, 0, error);
    if (history->lock < 0)
        return false;
    if (flock(history->lock, LOCK_EX | LOCK_NB) == 0)
        return true;
    if (errno == EWOULDBLOCK)
        return fail(error, "the directory %s is in use by another job", history->directory);
    file_describe_lock_failure(history->directory, error);
    return false;
}

/* ---- The generation ceiling */

/* Always the same few bytes, written in place: that needs no free space, and a disk writes a sector
 * whole or not at all. */
static bool store_ceiling(struct history *history, uint64_t ceiling, struct error *error) {
    char text[CEILING_DIGITS + sizeof "\n"];
    int bytes = snprintf(text, sizeof text, "%0*" PRIu64 "\n", CEILING_DIGITS, ceiling);
    if (!file_write_at(history->ceiling_file, text, bytes, 0) ||
        fdatasync(history->ceiling_file) != 0)
        return fail_errno(error, "cannot write %s/" CEILING_FILE, history->directory);
    history->stored_ceiling = ceiling;
    return true;
}

static bool open_ceiling(struct history *history, struct error *error) {
    history->ceiling_file = open_in_directory(history, CEILING_FILE, 0, error);
    if (history->ceiling_file < 0)
        return false;
    char text[2 * CEILING_DIGITS] = "";
    ssize_t bytes = pread(history->ceiling_file, text, sizeof text - 1, 0);
    if (bytes < 0)
        return fail_errno(error, "cannot read %s/" CEILING_FILE, history->directory);
    if (bytes == 0)
        return store_ceiling(history, 0, error) && directory_sync(history->directory, error);
    if (bytes != CEILING_DIGITS + 1 || strspn(text, "0123456789") != CEILING_DIGITS)
        return fail(error, "%s/" CEILING_FILE " is damaged; remove it to go on from the history",
                    history->directory);
    history->stored_ceiling = strtoull(text, NULL, 10);
    return true;
}

uint64_t history_generation_ceiling(const struct history *history) {
    return history->ceiling;
}

bool history_claim_generation(struct history *history, uint64_t number, struct error *error) {
    return number <= history->stored_ceiling ||
           store_ceiling(history, number + GENERATIONS_RESERVED - 1, error);
}

/* ---- Lines */

static void begin_line(struct history *history, const char *event) {
    journal_print(history->journal, LINE_OPENING);
    journal_print_string(history->journal, event);
    journal_print(history->journal, ",\"time\":%.6f", clock_unix_seconds());
}

static void end_line(struct history *history) {
    journal_print(history->journal, "}");
    journal_end_line(history->journal);
}

static void print_stamp(struct history *history, struct stamp stamp) {
    journal_print(history->journal,
                  ",\"step\":%" PRIu64 ",\"generation\":%" PRIu64 ",\"tag\":%" PRIu32, stamp.step,
                  generation_number(stamp.generation), (uint32_t)stamp.generation);
}

static void write_heading(struct history *history) {
    history_event(history, "history", json_pack("{si}", "format", HISTORY_FORMAT));
}

static void write_commit(struct history *history, struct stamp stamp, Number *const *metrics,
                         size_t metric_count) {
    begin_line(history, "commit");
    print_stamp(history, stamp);
    for (size_t i = 0; i < metric_count; i++) {
        journal_print(history->journal, i ? "," : ",\"metrics\":{");
        journal_print_string(history->journal, metrics[i]->name);
        journal_print(history->journal, ":");
        journal_print_number(history->journal, metrics[i]->value);
    }
    if (metric_count)
        journal_print(history->journal, "}");
    end_line(history);
}

/* ---- Rotation */

struct thinning_chore {
    const struct history *history;
    uint64_t last_step;
};

static void thin_parts(void *argument) {
    struct thinning_chore *chore = argument;
    const struct history *history = chore->history;
    struct error error;
    if (!history_parts_thin(history->directory, history->keep, history->max_bytes, chore->last_step,
                            &error))
        log_line("the older history is not thinned: %s", error.text);
    free(chore);
}

static bool put_in_place(const struct history *history, const struct journal *old,
                         struct error *error) {
    char *draft = file_path(history->directory, DRAFT_FILE);
    char *path = file_path(history->directory, HISTORY_FILE);
    bool placed = (journal_bytes(history->journal) || fail(error, "cannot write %s", draft)) &&
                  history_parts_add(history->directory, journal_descriptor(old), error) &&
                  (rename(draft, path) == 0 || fail_errno(error, "cannot replace %s", path));
    if (!placed)
        unlink(draft);
    free(draft);
    free(path);
    return placed;
}

/* The new file takes the name with the commit already in it, so that at every moment history.jsonl
 * exists and its last lines say where the job stands. */
static bool commit_to_new_file(struct history *history, struct stamp stamp, Number *const *metrics,
                               size_t metric_count, struct error *error) {
    int descriptor = open_in_directory(history, DRAFT_FILE, O_APPEND | O_TRUNC, error);
    char *path = file_path(history->directory, HISTORY_FILE);
    struct journal *old = history->journal;
    struct journal *new = descriptor >= 0 ? journal_new(descriptor, path, error) : NULL;
    free(path);
    if (!new)
        return false;
    history->journal = new;
    write_heading(history);
    write_commit(history, stamp, metrics, metric_count);
    bool placed = put_in_place(history, old, error);
    history->journal = placed ? new : old;
    journal_free(placed ? old : new);
    return placed;
}

void history_commit(struct history *history, struct stamp stamp, Number *const *metrics,
                    size_t metric_count) {
    struct error error;
    if (!history->rotation_bytes || journal_bytes(history->journal) < history->rotation_bytes) {
        write_commit(history, stamp, metrics, metric_count);
    } else if (commit_to_new_file(history, stamp, metrics, metric_count, &error)) {
        history->rotation_bytes = history->max_bytes;
        struct thinning_chore *chore = allocate(1, sizeof *chore);
        *chore = (struct thinning_chore){history, stamp.step};
        chores_add(history->chores, thin_parts, chore);
    } else {
        log_line("the history is not rotated: %s", error.text);
        history->rotation_bytes = journal_bytes(history->journal) + history->max_bytes;
        write_commit(history, stamp, metrics, metric_count);
    }
}

bool history_limit(struct history *history, size_t max_bytes, size_t keep, struct error *error) {
    history->chores = chores_new(error);
    history->max_bytes = max_bytes;
    history->keep = keep;
    history->rotation_bytes = history->chores ? max_bytes : 0;
    return history->chores;
}

/* ---- Other lines, and the search for one */

void history_resume(struct history *history, struct stamp stamp, uint64_t steps_lost) {
    begin_line(history, "resume");
    print_stamp(history, stamp);
    journal_print(history->journal, ",\"steps_lost\":%" PRIu64, steps_lost);
    end_line(history);
}

void history_event(struct history *history, const char *event, json_t *fields) {
    begin_line(history, event);
    char *text = json_object_size(fields) ? json_dumps(fields, JSON_COMPACT | JSON_EMBED) : NULL;
    if (text)
        journal_print(history->journal, ",%s", text);
    end_line(history);
    free(text);
    json_decref(fields);
}

struct stamp history_position(const struct history *history) {
    return history->position;
}

struct search {
    struct stamp wanted;
    bool found, is_over;
};

/* Stamps rise from commit to commit, even across a resume, so an earlier one ends the search. */
static bool search_line(void *context, const json_t *line) {
    struct search *search = context;
    struct stamp stamp;
    if (!history_line_stamp(line, "commit", &stamp))
        return true;
    search->found = stamp_equal(stamp, search->wanted);
    search->is_over = !stamp_before(search->wanted, stamp);
    return !search->is_over;
}

bool history_has_commit(struct history *history, struct stamp stamp) {
    struct search search = {.wanted = stamp};
    journal_visit_backwards(history->journal, search_line, &search);
    struct error error;
    if (!search.is_over &&
        !history_parts_visit_backwards(history->directory, journal_descriptor(history->journal),
                                       search_line, &search, &error))
        log_line("%s", error.text);
    return search.found;
}

/* ---- Opening */

/* Comes before mending, which would cut into a file that is not ours to change. */
static bool check_first_line(int descriptor, const char *path, struct error *error) {
    char start[4096];
    ssize_t bytes = pread(descriptor, start, sizeof start, 0);
    if (bytes < 0)
        return fail_errno(error, "cannot read %s", path);
    if (memcmp(start, LINE_OPENING, MIN((size_t)bytes, strlen(LINE_OPENING))) != 0)
        return fail(error, "%s is not a history that reknit wrote", path);
    return history_format_is_known(start, bytes, path, error);
}

static bool open_journal(struct history *history, const char *path, struct error *error) {
    int descriptor = open_in_directory(history, HISTORY_FILE, O_APPEND, error);
    if (descriptor < 0)
        return false;
    if (!check_first_line(descriptor, path, error)) {
        close(descriptor);
        return false;
    }
    history->journal = journal_new(descriptor, path, error);
    if (!history->journal)
        return false;
    if (!history_tail_read(history->directory, descriptor, &history->position, &history->ceiling,
                           error))
        return false;
    if (journal_bytes(history->journal) == 0)
        write_heading(history);
    return true;
}

struct history *history_open(const char *run_directory, struct error *error) {
    struct history *history = allocate(1, sizeof *history);
    *history =
        (struct history){.directory = copy_text(run_directory), .lock = -1, .ceiling_file = -1};
    char *path = file_path(run_directory, HISTORY_FILE);
    bool opened = directory_make(run_directory, error) && take_lock(history, error) &&
                  open_journal(history, path, error) && open_ceiling(history, error);
    free(path);
    if (!opened) {
        history_close(history);
        return NULL;
    }
    /* The lines know better only when the ceiling's file was lost. */
    history->ceiling = MAX(history->ceiling, history->stored_ceiling);
    return history;
}

void history_close(struct history *history) {
    if (!history)
        return;
    chores_free(history->chores);
    journal_free(history->journal);
    close_if_open(history->ceiling_file);
    close_if_open(history->lock);
    free(history->directory);
    free(history);
}
