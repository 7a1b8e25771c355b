#include "common/io/history_parts.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/io/files.h"
#include "common/io/history_tail.h"
#include "common/io/json_lines.h"

#define WHOLE "part-"
#define THINNED "thinned-"
#define EXTENSION ".jsonl"

enum {
    THINNED_COMMITS = 16384,
    ROOM_PER_COMMIT_BYTES = 1024, /* so that under a small limit, commits leave room for events */
    OPENING_TRIES = 4,
};

struct part {
    uint64_t number;
    bool is_thinned;
    char *path;
    FILE *file; /* once it is open */
};

/* Oldest first. */
struct parts {
    struct part *all;
    size_t count, capacity;
};

static void part_path(char path[PATH_MAX], const char *run_directory, const char *kind,
                      uint64_t number) {
    snprintf(path, PATH_MAX, "%s/" HISTORY_FOLDER "/%s%06" PRIu64 EXTENSION, run_directory, kind,
             number);
}

/* 0 if the name is not of this kind. `rest` is what follows the extension. */
static uint64_t number_in(const char *name, const char *kind, const char **rest) {
    if (strncmp(name, kind, strlen(kind)) != 0)
        return 0;
    char *end;
    uint64_t number = strtoull(name + strlen(kind), &end, 10);
    if (strncmp(end, EXTENSION, strlen(EXTENSION)) != 0)
        return 0;
    *rest = end + strlen(EXTENSION);
    return number;
}

static void cut_parts(struct parts *parts, size_t count) {
    for (; parts->count > count; parts->count--) {
        struct part *part = &parts->all[parts->count - 1];
        if (part->file)
            fclose(part->file);
        free(part->path);
    }
}

static void release_parts(struct parts *parts) {
    cut_parts(parts, 0);
    free(parts->all);
    *parts = (struct parts){0};
}

static int oldest_first(const void *a, const void *b) {
    const struct part *left = a, *right = b;
    if (left->number != right->number)
        return compare_numbers(left->number, right->number);
    return left->is_thinned - right->is_thinned;
}

static void note_file(struct parts *parts, const char *folder, const char *name) {
    const char *rest = "";
    uint64_t thinned = number_in(name, THINNED, &rest);
    uint64_t number = thinned ? thinned : number_in(name, WHOLE, &rest);
    if (!number || *rest)
        return;
    parts->all = reserve(parts->all, &parts->capacity, parts->count + 1, sizeof *parts->all);
    parts->all[parts->count++] = (struct part){number, thinned > 0, file_path(folder, name), NULL};
}

/* Returns how many of the first have been superseded by a thinned one. */
static size_t list_parts(struct parts *parts, const char *run_directory) {
    char *folder = file_path(run_directory, HISTORY_FOLDER);
    DIR *listing = opendir(folder);
    for (const struct dirent *entry; listing && (entry = readdir(listing));)
        note_file(parts, folder, entry->d_name);
    if (listing)
        closedir(listing);
    free(folder);
    if (parts->count)
        qsort(parts->all, parts->count, sizeof *parts->all, oldest_first);
    size_t superseded = 0;
    for (size_t i = 0; i < parts->count; i++)
        superseded = parts->all[i].is_thinned ? i : superseded;
    return superseded;
}

/* Leaves the superseded ones closed. `current` may have become a part since it was opened. */
static bool try_to_open(struct parts *parts, const char *run_directory, int current,
                        struct error *error) {
    for (size_t i = list_parts(parts, run_directory); i < parts->count; i++) {
        struct part *part = &parts->all[i];
        if (file_is_named(current, part->path))
            cut_parts(parts, i);
        else if (!(part->file = fopen(part->path, "re")))
            return fail_errno(error, "cannot open %s", part->path);
    }
    return true;
}

/* A part may be thinned away between the listing and its opening. */
static bool open_parts(struct parts *parts, const char *run_directory, int current,
                       struct error *error) {
    for (int try = 0; try < OPENING_TRIES; try++) {
        if (try_to_open(parts, run_directory, current, error))
            return true;
        release_parts(parts);
    }
    return false;
}

/* ---- Reading */

static bool read_file(FILE *file, const char *path, struct thinning *thinning,
                      struct error *error) {
    char *text = NULL;
    size_t capacity = 0;
    ssize_t bytes = getline(&text, &capacity, file);
    bool is_known = history_format_is_known(text, MAX(bytes, 0), path, error);
    for (; is_known && bytes > 0 && text[bytes - 1] == '\n';
         bytes = getline(&text, &capacity, file))
        thinning_add(thinning, text, bytes);
    free(text);
    return is_known && (!ferror(file) || fail_errno(error, "cannot read %s", path));
}

static bool read_parts(const struct parts *parts, struct thinning *thinning, struct error *error) {
    for (size_t i = 0; i < parts->count; i++)
        if (parts->all[i].file &&
            !read_file(parts->all[i].file, parts->all[i].path, thinning, error))
            return false;
    return true;
}

bool history_read(const char *run_directory, uint64_t stride, line_taker take, void *context,
                  struct error *error) {
    char *path = file_path(run_directory, HISTORY_FILE);
    FILE *current = fopen(path, "re");
    struct parts parts = {0};
    struct thinning thinning = {.stride = stride, .take = take, .context = context};
    bool read = current ? open_parts(&parts, run_directory, fileno(current), error) &&
                              read_parts(&parts, &thinning, error) &&
                              read_file(current, path, &thinning, error)
                        : errno == ENOENT || fail_errno(error, "cannot open %s", path);
    thinning_finish(&thinning);
    release_parts(&parts);
    if (current)
        fclose(current);
    free(path);
    return read;
}

static uint64_t bytes_at(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 ? status.st_size : 0;
}

uint64_t history_bytes(const char *run_directory) {
    char *path = file_path(run_directory, HISTORY_FILE);
    uint64_t bytes = bytes_at(path);
    struct parts parts = {0};
    for (size_t i = list_parts(&parts, run_directory); i < parts.count; i++)
        bytes += bytes_at(parts.all[i].path);
    release_parts(&parts);
    free(path);
    return bytes;
}

struct visit {
    bool (*visit)(void *context, const json_t *line);
    void *context;
    bool more;
};

static bool visit_line(void *context, const json_t *line) {
    struct visit *visit = context;
    return visit->more = visit->visit(visit->context, line);
}

bool history_parts_visit_backwards(const char *run_directory, int current,
                                   bool (*visit)(void *context, const json_t *line), void *context,
                                   struct error *error) {
    struct parts parts = {0};
    struct visit state = {visit, context, true};
    bool read = open_parts(&parts, run_directory, current, error);
    for (size_t i = parts.count; read && state.more && i-- > 0 && parts.all[i].file;)
        read = json_lines_visit_backwards(fileno(parts.all[i].file), visit_line, &state) ||
               fail_errno(error, "cannot read %s", parts.all[i].path);
    release_parts(&parts);
    return read;
}

/* ---- Writing */

/* The last part is this very file if a rotation was interrupted. */
static bool link_as_part(const char *run_directory, const char *current_path, int current,
                         struct error *error) {
    struct parts parts = {0};
    list_parts(&parts, run_directory);
    const struct part *last = parts.count ? &parts.all[parts.count - 1] : NULL;
    char path[PATH_MAX];
    part_path(path, run_directory, WHOLE, last ? last->number + 1 : 1);
    bool linked = (last && file_is_named(current, last->path)) || link(current_path, path) == 0 ||
                  fail_errno(error, "cannot make %s", path);
    release_parts(&parts);
    return linked;
}

bool history_parts_add(const char *run_directory, int current, struct error *error) {
    char *path = file_path(run_directory, HISTORY_FILE);
    char *folder = file_path(run_directory, HISTORY_FOLDER);
    bool added =
        (file_is_named(current, path) || fail(error, "%s has been removed or replaced", path)) &&
        directory_make(folder, error) && link_as_part(run_directory, path, current, error);
    free(folder);
    free(path);
    return added;
}

struct lines {
    char *text;
    size_t bytes, capacity;
};

static void append_line(void *context, const char *text, size_t bytes) {
    struct lines *lines = context;
    lines->text = reserve(lines->text, &lines->capacity, lines->bytes + bytes, 1);
    memcpy(lines->text + lines->bytes, text, bytes);
    lines->bytes += bytes;
}

/* The first line stays, since it names the format. */
static void drop_oldest(struct lines *lines, size_t max_bytes) {
    if (lines->bytes <= max_bytes)
        return;
    char *end = lines->text + lines->bytes, *second = (char *)rawmemchr(lines->text, '\n') + 1;
    char *kept = rawmemchr(MIN(second + (lines->bytes - max_bytes), end) - 1, '\n');
    kept++;
    memmove(second, kept, end - kept);
    lines->bytes -= kept - second;
}

/* Drafts that a crash has left. */
static void remove_drafts(const char *folder) {
    DIR *listing = opendir(folder);
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        const char *rest = "";
        if (number_in(entry->d_name, THINNED, &rest) && strlen(rest) == strlen(".XXXXXX"))
            unlinkat(dirfd(listing), entry->d_name, 0);
    }
    if (listing)
        closedir(listing);
}

static bool replace_parts(const struct parts *parts, const char *run_directory, uint64_t stride,
                          size_t max_bytes, struct error *error) {
    struct lines lines = {0};
    struct thinning thinning = {.stride = stride, .take = append_line, .context = &lines};
    bool read = read_parts(parts, &thinning, error);
    thinning_finish(&thinning);
    drop_oldest(&lines, max_bytes);

    char path[PATH_MAX], *folder = file_path(run_directory, HISTORY_FOLDER);
    part_path(path, run_directory, THINNED, parts->all[parts->count - 1].number);
    remove_drafts(folder);
    bool replaced =
        read && file_replace(path, lines.text, lines.bytes, error) && directory_sync(folder, error);
    for (size_t i = 0; replaced && i < parts->count; i++)
        unlink(parts->all[i].path);
    free(folder);
    free(lines.text);
    return replaced;
}

bool history_parts_thin(const char *run_directory, size_t keep, size_t max_bytes,
                        uint64_t last_step, struct error *error) {
    struct parts parts = {0};
    if (!open_parts(&parts, run_directory, -1, error))
        return false;
    if (parts.count > keep)
        cut_parts(&parts, parts.count - keep);
    else
        release_parts(&parts);
    const struct part *last = parts.count ? &parts.all[parts.count - 1] : NULL;
    uint64_t stride =
        thinning_stride(last_step, MIN(THINNED_COMMITS, max_bytes / ROOM_PER_COMMIT_BYTES));
    bool thinned = !last || !last->file || last->is_thinned ||
                   replace_parts(&parts, run_directory, stride, max_bytes, error);
    release_parts(&parts);
    return thinned;
}
