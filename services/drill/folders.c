#include "services/drill/folders.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "common/base/basics.h"
#include "common/command/run_directory.h"
#include "common/io/files.h"
#include "common/report/report.h"

#define LOCK_FILE "drill.lock"

static bool is_ours(const char *path, struct error *error) {
    DIR *listing = opendir(path);
    if (!listing)
        return fail_errno(error, "cannot open %s", path);
    bool is_empty = true, has_lock = false;
    for (const struct dirent *entry; (entry = readdir(listing));) {
        is_empty &= strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0;
        has_lock |= strcmp(entry->d_name, LOCK_FILE) == 0;
    }
    closedir(listing);
    return is_empty || has_lock || fail(error, "%s is neither empty nor an earlier drill's", path);
}

/* What a drill leaves behind, the reports first. */
static const char *const leavings[] = {VERDICT_FILE,     PAGE_FILE,      JUNIT_FILE,
                                       DRILL_RUN_FOLDER, CONTROL_FOLDER, DRILL_REFERENCE_FOLDER,
                                       TRIAL_FOLDER};
enum { REPORT_COUNT = 3 };

static bool clear(const char *folder, size_t count, struct error *error) {
    bool cleared = true;
    for (size_t i = 0; cleared && i < count; i++) {
        char *path = file_path(folder, leavings[i]);
        cleared = tree_remove(path, error);
        free(path);
    }
    return cleared;
}

void drill_folder_withdraw_reports(const char *path) {
    struct error ignored;
    if (is_ours(path, &ignored))
        clear(path, REPORT_COUNT, &ignored);
}

int drill_folder_open(const char *path, char absolute[PATH_MAX], struct error *error) {
    char fresh[PATH_MAX];
    if (!(path ? directory_make(path, error) : run_directory_make_fresh("drill", fresh, error)) ||
        !path_make_absolute(path ? path : fresh, absolute, error) || !is_ours(absolute, error))
        return -1;
    char *lock_path = file_path(absolute, LOCK_FILE);
    int lock = open(lock_path, O_RDWR | O_CREAT | O_CLOEXEC, PRIVATE_FILE_MODE);
    if (lock < 0)
        error_set_errno(error, "cannot open %s", lock_path);
    free(lock_path);
    if (lock < 0)
        return -1;
    bool is_locked = flock(lock, LOCK_EX | LOCK_NB) == 0;
    if (!is_locked && errno == EWOULDBLOCK)
        error_set(error, "%s is in use by another drill", absolute);
    else if (!is_locked)
        file_describe_lock_failure(absolute, error);
    else if (clear(absolute, COUNT_OF(leavings), error))
        return lock;
    close(lock);
    return -1;
}
