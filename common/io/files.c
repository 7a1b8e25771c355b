#include "common/io/files.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/basics.h"
#include "common/io/clock.h"

enum { OPEN_FOLDERS = 8 };

static char *concatenate(const char *first, const char *separator, const char *second) {
    char *text = allocate(strlen(first) + strlen(separator) + strlen(second) + 1, 1);
    stpcpy(stpcpy(stpcpy(text, first), separator), second);
    return text;
}

char *file_path(const char *directory, const char *name) {
    return concatenate(directory, "/", name);
}

static bool make_one_directory(const char *path, struct error *error) {
    struct stat status;
    if (stat(path, &status) == 0)
        return S_ISDIR(status.st_mode) || fail(error, "%s is not a directory", path);
    return mkdir(path, PRIVATE_DIRECTORY_MODE) == 0 || errno == EEXIST ||
           fail_errno(error, "cannot make the directory %s", path);
}

bool directory_make(const char *path, struct error *error) {
    char *parent = copy_text(path);
    bool made = true;
    for (char *end = parent + strspn(parent, "/"); made && (end = strchr(end, '/')); end++) {
        *end = '\0';
        made = make_one_directory(parent, error);
        *end = '/';
    }
    free(parent);
    return made && make_one_directory(path, error);
}

bool directory_sync(const char *path, struct error *error) {
    int descriptor = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor < 0)
        return fail_errno(error, "cannot open %s", path);
    /* Some network file systems answer EINVAL: they have nothing to sync. */
    bool synced =
        fsync(descriptor) == 0 || errno == EINVAL || fail_errno(error, "cannot sync %s", path);
    close(descriptor);
    return synced;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place) {
    (void)status, (void)type, (void)place;
    return remove(path);
}

bool tree_remove(const char *path, struct error *error) {
    return nftw(path, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS | FTW_MOUNT) == 0 ||
           errno == ENOENT || fail_errno(error, "cannot remove %s", path);
}

void close_if_open(int descriptor) {
    if (descriptor >= 0)
        close(descriptor);
}

bool file_is_named(int descriptor, const char *path) {
    struct stat held, named;
    return fstat(descriptor, &held) == 0 && stat(path, &named) == 0 &&
           held.st_dev == named.st_dev && held.st_ino == named.st_ino;
}

void file_describe_lock_failure(const char *path, struct error *error) {
    if (errno != ENOLCK && errno != ENOSYS && errno != EOPNOTSUPP && errno != EINVAL) {
        error_set_errno(error, "cannot lock %s", path);
        return;
    }
    error_set(error,
              "the file system does not support locks (%s). Pass a --dir on another file system, "
              "or enable them (Lustre: mount with -o flock; NFS: run lockd and statd): cannot "
              "lock %s",
              strerror(errno), path);
}

bool file_read_at(int descriptor, void *data, size_t bytes, off_t offset) {
    for (size_t done = 0; done < bytes;) {
        ssize_t count =
            TEMP_FAILURE_RETRY(pread(descriptor, (char *)data + done, bytes - done, offset + done));
        if (count == 0)
            errno = ENODATA;
        if (count <= 0)
            return false;
        done += count;
    }
    return true;
}

bool file_write_at(int descriptor, const void *data, size_t bytes, off_t offset) {
    for (size_t done = 0; done < bytes;) {
        ssize_t count = TEMP_FAILURE_RETRY(
            pwrite(descriptor, (const char *)data + done, bytes - done, offset + done));
        if (count < 0)
            return false;
        done += count;
    }
    return true;
}

/* One sync of a large file could take any time, and would look the same as stalled storage. */
static bool write_and_sync(int descriptor, const char *data, size_t bytes,
                           _Atomic uint64_t *last_progress_ms) {
    enum { PART_BYTES = 256 * MIB };
    size_t offset = 0;
    do {
        size_t part_bytes = MIN(bytes - offset, PART_BYTES);
        if (!file_write_at(descriptor, data + offset, part_bytes, (off_t)offset) ||
            fdatasync(descriptor) != 0)
            return false;
        *last_progress_ms = clock_ms();
        offset += part_bytes;
    } while (offset < bytes);
    return true;
}

bool file_replace(const char *path, const void *data, size_t bytes, struct error *error) {
    _Atomic uint64_t last_progress_ms = 0;
    return file_replace_with_progress(path, data, bytes, &last_progress_ms, error);
}

bool file_replace_with_progress(const char *path, const void *data, size_t bytes,
                                _Atomic uint64_t *last_progress_ms, struct error *error) {
    char *draft = concatenate(path, ".", "XXXXXX");
    int descriptor = mkostemp(draft, O_CLOEXEC);
    bool replaced = descriptor >= 0 && write_and_sync(descriptor, data, bytes, last_progress_ms) &&
                    rename(draft, path) == 0;
    if (!replaced)
        error_set_errno(error, "cannot write %s", path);
    if (descriptor >= 0) {
        if (!replaced)
            unlink(draft);
        close(descriptor);
    }
    free(draft);
    return replaced;
}
