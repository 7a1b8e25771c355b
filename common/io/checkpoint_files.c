#include "common/io/checkpoint_files.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/io/files.h"

enum { FILE_NAME_BYTES = 64 };

static void spell_name(uint64_t step, char name[FILE_NAME_BYTES]) {
    snprintf(name, FILE_NAME_BYTES, "step-%" PRIu64 ".safetensors", step);
}

static void spell_temporary_name(struct stamp stamp, char name[FILE_NAME_BYTES]) {
    snprintf(name, FILE_NAME_BYTES, ".step-%" PRIu64 "-%016" PRIx64 ".tmp", stamp.step,
             stamp.generation);
}

char *checkpoint_path(const char *folder, uint64_t step) {
    char name[FILE_NAME_BYTES];
    spell_name(step, name);
    return file_path(folder, name);
}

char *checkpoint_temporary_path(const char *folder, struct stamp stamp) {
    char name[FILE_NAME_BYTES];
    spell_temporary_name(stamp, name);
    return file_path(folder, name);
}

/* Even the temporary name is given only to a whole file: a swap can order a stamp to be saved
 * again, just as membership is adopting the first copy. */
bool checkpoint_write_temporary(const char *directory, struct stamp stamp,
                                const struct block *image, _Atomic uint64_t *last_progress_ms,
                                struct error *error) {
    char *path = checkpoint_temporary_path(directory, stamp);
    bool is_written =
        directory_make(directory, error) &&
        file_replace_with_progress(path, image->data, image->bytes, last_progress_ms, error);
    free(path);
    return is_written;
}

/* The number after the next dash, or 0. Moves the text on past it. */
static uint64_t number_after_dash(const char **text, int base) {
    char *end = strchr(*text, '-');
    if (!end)
        return 0;
    uint64_t number = strtoull(end + 1, &end, base);
    *text = end;
    return number;
}

bool checkpoint_name_step(const char *name, uint64_t *step) {
    const char *rest = name;
    *step = number_after_dash(&rest, 10);
    char ours[FILE_NAME_BYTES];
    spell_name(*step, ours);
    return strcmp(name, ours) == 0;
}

bool checkpoint_temporary_name_stamp(const char *name, struct stamp *stamp) {
    const char *rest = name;
    stamp->step = number_after_dash(&rest, 10);
    stamp->generation = number_after_dash(&rest, 16);
    char ours[FILE_NAME_BYTES];
    spell_temporary_name(*stamp, ours);
    return strncmp(name, ours, strlen(ours)) == 0;
}
