#include "services/membership/summary.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/io/files.h"
#include "common/io/history_tail.h"
#include "common/io/json_lines.h"
#include "common/wire/numbers.h"

enum { SUMMARY_FORMAT = 1 };

static bool write_json(const char *path, const json_t *value, struct error *error) {
    size_t bytes = json_dumpb(value, NULL, 0, JSON_INDENT(2));
    char *text = allocate(bytes + 1, 1);
    json_dumpb(value, text, bytes, JSON_INDENT(2));
    text[bytes] = '\n';
    bool written = file_replace(path, text, bytes + 1, error);
    free(text);
    return written;
}

/* A rerun of a finished job commits no step, and need not evaluate the model again. */
static void add_previous_metrics(json_t *summary, const char *path) {
    json_t *previous = json_load_file(path, 0, NULL);
    if (json_equal(json_object_get(previous, "steps"), json_object_get(summary, "steps")) &&
        json_equal(json_object_get(previous, "digest"), json_object_get(summary, "digest")))
        json_object_update_missing(summary, previous);
    json_decref(previous);
}

static bool add_metrics_if_last_commit(void *context, const json_t *line) {
    json_t *summary = context;
    struct stamp stamp;
    if (!history_line_stamp(line, "commit", &stamp))
        return true;
    if (json_equal(json_object_get(line, "step"), json_object_get(summary, "steps")))
        json_object_update_missing(summary, json_object_get(line, "metrics"));
    return false;
}

/* The last step may have been committed by an earlier membership process. */
static void add_history_metrics(json_t *summary, const char *run_directory) {
    char *path = file_path(run_directory, HISTORY_FILE);
    int history = open(path, O_RDONLY | O_CLOEXEC);
    free(path);
    if (history >= 0)
        json_lines_visit_backwards(history, add_metrics_if_last_commit, summary);
    close_if_open(history);
}

bool summary_write(const char *run_directory, const struct summary *summary, struct error *error) {
    json_t *value =
        json_pack("{si sI ss sI}", "format", SUMMARY_FORMAT, "steps", (json_int_t)summary->steps,
                  "digest", summary->digest, "generations", (json_int_t)summary->generations);
    json_object_update_missing_new(value, numbers_as_json(summary->numbers, summary->number_count));
    char *path = file_path(run_directory, SUMMARY_FILE);
    add_previous_metrics(value, path);
    add_history_metrics(value, run_directory);
    bool written = directory_make(run_directory, error) && write_json(path, value, error) &&
                   directory_sync(run_directory, error);
    free(path);
    json_decref(value);
    return written;
}

bool summary_remove(const char *run_directory, struct error *error) {
    char *path = file_path(run_directory, SUMMARY_FILE);
    bool removed =
        unlink(path) == 0 || errno == ENOENT || fail_errno(error, "cannot remove %s", path);
    free(path);
    return removed;
}
