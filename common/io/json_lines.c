#include "common/io/json_lines.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "common/base/basics.h"
#include "common/io/files.h"

#define MAX_LINE_BYTES (16 * MIB)

/* The offset after the last newline that lies before `end`, or 0. */
static bool find_line_start(int descriptor, off_t end, off_t *start) {
    char window[1024];
    for (*start = end; *start > 0;) {
        size_t bytes = MIN((size_t)*start, sizeof window);
        *start -= bytes;
        if (!file_read_at(descriptor, window, bytes, *start))
            return false;
        const char *newline = memrchr(window, '\n', bytes);
        if (newline) {
            *start += newline + 1 - window;
            break;
        }
    }
    return true;
}

bool json_lines_whole_bytes(int descriptor, off_t *bytes) {
    struct stat status;
    return fstat(descriptor, &status) == 0 && find_line_start(descriptor, status.st_size, bytes);
}

static bool read_line(int descriptor, off_t start, size_t bytes, json_t **line) {
    *line = NULL;
    if (bytes > MAX_LINE_BYTES)
        return true;
    char *text = allocate(bytes, 1);
    bool read = file_read_at(descriptor, text, bytes, start);
    if (read)
        *line = json_loadb(text, bytes, JSON_ALLOW_NUL, NULL);
    free(text);
    return read;
}

bool json_lines_visit_backwards(int descriptor, bool (*visit)(void *context, const json_t *line),
                                void *context) {
    off_t end = 0;
    if (!json_lines_whole_bytes(descriptor, &end))
        return false;
    for (bool more = true; more && end > 0;) {
        off_t start = 0;
        json_t *line = NULL;
        if (!find_line_start(descriptor, end - 1, &start) ||
            !read_line(descriptor, start, end - start, &line))
            return false;
        more = !json_is_object(line) || visit(context, line);
        json_decref(line);
        end = start;
    }
    return true;
}
