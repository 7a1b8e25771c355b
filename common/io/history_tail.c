#include "common/io/history_tail.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/io/files.h"
#include "common/io/history_parts.h"
#include "common/io/json_lines.h"

bool history_format_is_known(const char *start, size_t bytes, const char *path,
                             struct error *error) {
    json_t *line = bytes ? json_loadb(start, bytes, JSON_DISABLE_EOF_CHECK, NULL) : NULL;
    json_int_t format = json_integer_value(json_object_get(line, "format"));
    json_decref(line);
    return format <= HISTORY_FORMAT ||
           fail(error, "%s is of format %lld, and reknit %s reads only up to format %d", path,
                format, REKNIT_RELEASE, HISTORY_FORMAT);
}

static bool is_event(const json_t *line, const char *event) {
    const char *found = json_string_value(json_object_get(line, "event"));
    return found && strcmp(found, event) == 0;
}

static bool read_count(const json_t *line, const char *key, uint64_t *count) {
    const json_t *value = json_object_get(line, key);
    if (!json_is_integer(value) || json_integer_value(value) < 0)
        return false;
    *count = json_integer_value(value);
    return true;
}

bool history_line_stamp(const json_t *line, const char *event, struct stamp *stamp) {
    uint64_t step = 0;
    uint64_t number = 0;
    uint64_t tag = 0;
    if (!is_event(line, event) || !read_count(line, "step", &step) ||
        !read_count(line, "generation", &number) || !read_count(line, "tag", &tag))
        return false;
    *stamp = (struct stamp){generation_make(number, tag), step};
    return true;
}

struct tail {
    struct stamp position;
    uint64_t generation_number;
    bool has_position, has_generation;
};

static bool take_line(void *context, const json_t *line) {
    struct tail *tail = context;
    if (!tail->has_generation && !is_event(line, "resume"))
        tail->has_generation = read_count(line, "generation", &tail->generation_number);
    if (!tail->has_position)
        tail->has_position = history_line_stamp(line, "commit", &tail->position) ||
                             history_line_stamp(line, "resume", &tail->position);
    return !tail->has_position || !tail->has_generation;
}

/* Each history.jsonl but the first begins with a commit, unless a power cut has taken it. */
bool history_tail_read(const char *run_directory, int descriptor, struct stamp *position,
                       uint64_t *number, struct error *error) {
    struct tail tail = {0};
    if (!json_lines_visit_backwards(descriptor, take_line, &tail))
        return fail_errno(error, "cannot read %s/" HISTORY_FILE, run_directory);
    if (!tail.has_position &&
        !history_parts_visit_backwards(run_directory, descriptor, take_line, &tail, error))
        return false;
    *position = tail.position;
    *number =
        tail.has_generation ? tail.generation_number : generation_number(tail.position.generation);
    return true;
}

bool history_tail_position(const char *run_directory, struct stamp *position, uint64_t *number) {
    char *path = file_path(run_directory, HISTORY_FILE);
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    free(path);
    *position = (struct stamp){0};
    *number = 0;
    struct error ignored;
    bool read =
        descriptor >= 0 && history_tail_read(run_directory, descriptor, position, number, &ignored);
    close_if_open(descriptor);
    return read;
}

bool history_tail(const char *run_directory, uint64_t *step, uint64_t *number) {
    struct stamp position;
    bool read = history_tail_position(run_directory, &position, number);
    *step = position.step;
    return read;
}
