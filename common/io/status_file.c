#include "common/io/status_file.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/basics.h"
#include "common/io/files.h"

enum { READING_TRIES = 3 };

int status_file_open(const char *run_directory, struct error *error) {
    char *path = file_path(run_directory, STATUS_FILE);
    int descriptor = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, PRIVATE_FILE_MODE);
    if (descriptor < 0)
        error_set_errno(error, "cannot open %s", path);
    free(path);
    return descriptor;
}

/* Spaces cover what is left of a longer text. */
bool status_file_write(int descriptor, const json_t *status, struct error *error) {
    off_t old_bytes = lseek(descriptor, 0, SEEK_END);
    size_t json_bytes = json_dumpb(status, NULL, 0, JSON_COMPACT);
    size_t bytes = MAX(json_bytes + 1, (size_t)MAX(old_bytes, 0));
    char *text = memset(allocate(bytes, 1), ' ', bytes);
    json_dumpb(status, text, json_bytes, JSON_COMPACT);
    text[bytes - 1] = '\n';
    bool written =
        file_write_at(descriptor, text, bytes, 0) || fail_errno(error, "cannot write " STATUS_FILE);
    free(text);
    return written;
}

/* A read may overlap a write. */
json_t *status_file_load(const char *run_directory) {
    char *path = file_path(run_directory, STATUS_FILE);
    json_t *status = NULL;
    for (int try = 0; try < READING_TRIES && !status; try++)
        status = json_load_file(path, 0, NULL);
    free(path);
    if (json_integer_value(json_object_get(status, "format")) == STATUS_FORMAT)
        return status;
    json_decref(status);
    return NULL;
}
