/* A private working directory for one test, and plain looks at the files in it. */
#ifndef REKNIT_TESTS_SCRATCH_H
#define REKNIT_TESTS_SCRATCH_H

#include <criterion/criterion.h>
#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/io/files.h"

#define assert_mentions(text, part)                                                                \
    cr_assert_not_null(strstr(text, part), "\"%s\" lacks \"%s\"", text, part)

static char scratch_path[] = "/tmp/reknit-test-XXXXXX";

static inline void remove_tree(const char *path) {
    struct error error;
    cr_assert(tree_remove(path, &error), "%s", error.text);
}

static inline void scratch_enter(void) {
    cr_assert_not_null(mkdtemp(scratch_path));
    cr_assert_eq(chdir(scratch_path), 0);
}

static inline void scratch_leave(void) {
    remove_tree(scratch_path);
}

/* As on a full disk, a write is cut short at this offset and fails beyond it. */
static inline void limit_file_bytes(rlim_t bytes) {
    struct rlimit limit;
    cr_assert_eq(getrlimit(RLIMIT_FSIZE, &limit), 0);
    limit.rlim_cur = bytes < limit.rlim_max ? bytes : limit.rlim_max;
    signal(SIGXFSZ, SIG_IGN);
    cr_assert_eq(setrlimit(RLIMIT_FSIZE, &limit), 0);
}

static inline struct stat status_of(const char *path) {
    struct stat status;
    cr_assert_eq(stat(path, &status), 0, "%s is missing", path);
    return status;
}

static inline void append_bytes(const char *path, const void *data, size_t bytes) {
    int descriptor = open(path, O_WRONLY | O_CREAT | O_APPEND, PRIVATE_FILE_MODE);
    cr_assert_eq(write(descriptor, data, bytes), (ssize_t)bytes, "%s", path);
    close(descriptor);
}

static inline void append_text(const char *path, const char *text) {
    append_bytes(path, text, strlen(text));
}

/* The start of a file. Valid until the next call. */
static inline const char *text_of(const char *path) {
    static char text[1 << 16];
    int descriptor = open(path, O_RDONLY);
    ssize_t bytes = read(descriptor, text, sizeof text - 1);
    cr_assert_geq(bytes, 0, "%s", path);
    close(descriptor);
    text[bytes] = '\0';
    return text;
}

/* The names in a folder, sorted, with a space between them. */
static inline void assert_listing(const char *folder, const char *expected) {
    char listing[4096] = "";
    struct dirent **entries = NULL;
    int count = scandir(folder, &entries, NULL, versionsort);
    for (int i = 0, used = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        if (name[strspn(name, ".")])
            used += snprintf(listing + used, sizeof listing - used, "%s%s", used ? " " : "", name);
        free(entries[i]);
    }
    free(entries);
    cr_assert_str_eq(listing, expected, "%s holds: %s", folder, listing);
}

#endif
