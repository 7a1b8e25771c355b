/* An LD_PRELOAD library that blocks or fails file operations.
 *
 * STORAGE_FAULTS names a directory. While it holds a file `block-OPERATION`, that operation waits
 * if its path contains the file's text. With `fail-OPERATION` it fails with EROFS. A blocked call
 * creates `blocked-OPERATION`. The operations are open, write, sync and rename. With
 * `fail-start`, a program whose name contains the text exits before main. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))
#define CALL_NEXT(name, ...) ((__typeof__(&(name)))dlsym(RTLD_NEXT, #name))(__VA_ARGS__)

/* It uses openat, which is not intercepted. */
static int open_control_file(const char *action, const char *operation, int flags) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s-%s", getenv("STORAGE_FAULTS"), action, operation);
    return openat(AT_FDCWD, path, flags | O_CLOEXEC, 0600);
}

static bool has_fault(const char *action, const char *operation, const char *path) {
    char pattern[PATH_MAX] = "";
    int descriptor = open_control_file(action, operation, O_RDONLY);
    if (descriptor < 0)
        return false;
    bool is_match = read(descriptor, pattern, sizeof pattern - 1) > 0 && strstr(path, pattern);
    close(descriptor);
    return is_match;
}

/* Returns false, with errno set, if the operation is to fail. */
static bool apply_faults(const char *operation, const char *path) {
    int saved_errno = errno;
    while (has_fault("block", operation, path)) {
        close(open_control_file("blocked", operation, O_WRONLY | O_CREAT));
        usleep(10000);
    }
    bool should_fail = has_fault("fail", operation, path);
    errno = should_fail ? EROFS : saved_errno;
    return !should_fail;
}

static bool apply_descriptor_faults(const char *operation, int descriptor) {
    char link[PATH_MAX], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) < 0 || *path != '/' ||
           apply_faults(operation, path);
}

__attribute__((constructor)) static void apply_start_fault(void) {
    if (has_fault("fail", "start", program_invocation_short_name))
        _exit(EXIT_FAILURE);
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
EXPORTED int open(const char *path, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    mode_t mode = flags & O_CREAT ? va_arg(arguments, mode_t) : 0;
    va_end(arguments);
    return apply_faults("open", path) ? openat(AT_FDCWD, path, flags, mode) : -1;
}

EXPORTED ssize_t write(int descriptor, const void *data, size_t bytes) {
    return apply_descriptor_faults("write", descriptor) ? CALL_NEXT(write, descriptor, data, bytes)
                                                        : -1;
}

EXPORTED ssize_t pwrite(int descriptor, const void *data, size_t bytes, off_t offset) {
    return apply_descriptor_faults("write", descriptor)
               ? CALL_NEXT(pwrite, descriptor, data, bytes, offset)
               : -1;
}

EXPORTED int fdatasync(int descriptor) {
    return apply_descriptor_faults("sync", descriptor) ? CALL_NEXT(fdatasync, descriptor) : -1;
}

EXPORTED int rename(const char *old_path, const char *new_path) {
    return apply_faults("rename", new_path) ? CALL_NEXT(rename, old_path, new_path) : -1;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
