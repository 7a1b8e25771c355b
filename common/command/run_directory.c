#include "common/command/run_directory.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "common/base/basics.h"
#include "common/base/text.h"
#include "common/io/files.h"
#include "common/io/secret.h"

#define RUNS_DIRECTORY "runs"
#define LOCK_FILE "run.lock"
#define SECRET_FILE "secret"

/* Leaves room in PATH_MAX for every name inside the directory. */
enum { MAX_PATH_BYTES = PATH_MAX - 256 };

/* Offsets in LOCK_FILE: the supervisor locks the first, and `reknit stop` the second. */
enum lock_offset { RUN_LOCK_OFFSET, STOP_LOCK_OFFSET };

struct path {
    char text[PATH_MAX];
};

static struct path path_in(const char *directory, const char *name) {
    struct path path;
    snprintf(path.text, sizeof path.text, "%s/%s", directory, name);
    return path;
}

bool path_make_absolute(const char *path, char absolute[PATH_MAX], struct error *error) {
    char base[PATH_MAX] = "";
    if (!*path)
        return fail(error, "a path is empty");
    if (*path != '/' && !getcwd(base, sizeof base))
        return fail_errno(error, "cannot find the working directory");
    const char *separator = *base && strcmp(base, "/") != 0 ? "/" : "";
    return snprintf(absolute, PATH_MAX, "%s%s%s", base, separator, path) < MAX_PATH_BYTES ||
           fail(error, "the path %.60s... is too long", path);
}

bool run_directory_make_fresh(const char *job_name, char path[PATH_MAX], struct error *error) {
    char moment[sizeof "20000101-000000"];
    struct tm local;
    strftime(moment, sizeof moment, "%Y%m%d-%H%M%S", localtime_r(&(time_t){time(NULL)}, &local));
    snprintf(path, PATH_MAX, RUNS_DIRECTORY "/%s-%s-XXXXXX", job_name, moment);
    for (char *slash; (slash = strchr(path + sizeof RUNS_DIRECTORY, '/'));)
        *slash = '-';
    return directory_make(RUNS_DIRECTORY, error) &&
           (mkdtemp(path) || fail_errno(error, "cannot make a directory in " RUNS_DIRECTORY));
}

static bool is_empty(const char *path) {
    DIR *listing = opendir(path);
    if (!listing)
        return false;
    int entries = 0;
    while (entries <= 2 && readdir(listing))
        entries++;
    closedir(listing);
    return entries <= 2;
}

/* An open-file-description lock: like flock, but others can ask about it without taking it, and so
 * without making a run that starts at that moment fail. */
static bool lock_byte(int descriptor, enum lock_offset offset, short type) {
    struct flock request = {.l_type = type, .l_whence = SEEK_SET, .l_start = offset, .l_len = 1};
    return fcntl(descriptor, F_OFD_SETLK, &request) == 0;
}

/* Disregards a lock that is held through `descriptor` itself. */
static bool is_byte_locked(int descriptor, enum lock_offset offset) {
    struct flock request = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = offset, .l_len = 1};
    return fcntl(descriptor, F_OFD_GETLK, &request) == 0 && request.l_type != F_UNLCK;
}

static bool make_and_lock(struct run_directory *directory, struct error *error) {
    if (!directory_make(directory->path, error))
        return false;
    /* One that holds other things may be shared on purpose, and the files in it are private. */
    if (is_empty(directory->path))
        chmod(directory->path, PRIVATE_DIRECTORY_MODE);

    struct path path = path_in(directory->path, LOCK_FILE);
    int lock = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC, PRIVATE_FILE_MODE);
    if (lock < 0)
        return fail_errno(error, "cannot write in %s", directory->path);
    if (!lock_byte(lock, RUN_LOCK_OFFSET, F_WRLCK)) {
        if (errno == EAGAIN || errno == EACCES)
            error_set(error, "%s is in use by another reknit run", directory->path);
        else
            file_describe_lock_failure(path.text, error);
        close(lock);
        return false;
    }
    close_if_open(directory->lock);
    directory->lock = lock;
    return true;
}

static bool copy_contents(int to, int from) {
    off_t offset = 0;
    return sendfile(to, from, &offset, MIB) > 0;
}

static bool hold_secret(struct run_directory *directory, struct error *error) {
    struct secret secret;
    if (!secret_read(&secret, directory->secret_file, error))
        return false;
    explicit_bzero(&secret, sizeof secret);

    int file = open(directory->secret_file, O_RDONLY | O_CLOEXEC);
    directory->secret = memfd_create("reknit-secret", MFD_CLOEXEC);
    bool held = (file >= 0 && directory->secret >= 0 && copy_contents(directory->secret, file) &&
                 fchmod(directory->secret, PRIVATE_FILE_MODE) == 0) ||
                fail_errno(error, "cannot keep a copy of %s", directory->secret_file);
    close_if_open(file);
    return held;
}

static bool restore_secret(const struct run_directory *directory, struct error *error) {
    struct path path = path_in(directory->path, SECRET_FILE);
    if (strcmp(path.text, directory->secret_file) != 0)
        return true;
    int file = open(path.text, O_WRONLY | O_CREAT | O_CLOEXEC, PRIVATE_FILE_MODE);
    bool restored = (file >= 0 && copy_contents(file, directory->secret)) ||
                    fail_errno(error, "cannot write %s", path.text);
    close_if_open(file);
    return restored;
}

bool run_directory_open(struct run_directory *directory, const char *path, const char *secret_file,
                        struct error *error) {
    *directory = (struct run_directory){.lock = -1, .secret = -1};
    if (!path_make_absolute(path, directory->path, error) || !make_and_lock(directory, error))
        return false;
    unlink(path_in(directory->path, PROCESSES_FILE).text);
    unlink(path_in(directory->path, OUTCOME_FILE).text);

    if (*secret_file)
        return path_make_absolute(secret_file, directory->secret_file, error) &&
               hold_secret(directory, error);
    SET_TEXT(directory->secret_file, path_in(directory->path, SECRET_FILE).text);
    return secret_create(directory->secret_file, error) && hold_secret(directory, error);
}

void run_directory_close(struct run_directory *directory) {
    close_if_open(directory->secret);
    close_if_open(directory->lock);
    json_decref(directory->record);
}

bool run_directory_record(struct run_directory *directory, json_t *record, struct error *error) {
    directory->record = record;
    return run_file_store(directory->path, RECORD_FILE, record, error);
}

bool run_directory_restore(struct run_directory *directory, struct error *error) {
    if (file_is_named(directory->lock, path_in(directory->path, LOCK_FILE).text))
        return true;
    return make_and_lock(directory, error) && restore_secret(directory, error) &&
           run_file_store(directory->path, RECORD_FILE, directory->record, error);
}

int run_directory_log(const struct run_directory *directory, const char *name,
                      struct error *error) {
    mkdir(path_in(directory->path, "logs").text, PRIVATE_DIRECTORY_MODE);
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/logs/%s.log", directory->path, name);
    int log = open(path, O_RDWR | O_APPEND | O_CREAT | O_CLOEXEC, PRIVATE_FILE_MODE);
    if (log < 0)
        error_set_errno(error, "cannot open %s", path);
    return log;
}

bool run_directory_has_stop_request(const struct run_directory *directory) {
    return is_byte_locked(directory->lock, STOP_LOCK_OFFSET);
}

void run_directory_store_outcome(const struct run_directory *directory, enum exit_status status,
                                 const struct error *reason) {
    struct error printable = *reason, ignored;
    printable.text[text_make_printable(printable.text, strlen(printable.text))] = '\0';
    json_t *outcome = json_pack("{si ss}", "status", status, "reason", printable.text);
    run_file_store(directory->path, OUTCOME_FILE, outcome, &ignored);
    json_decref(outcome);
}

int run_request_stop(const char *path, struct error *error) {
    struct path lock_path = path_in(path, LOCK_FILE);
    int lock = open(lock_path.text, O_RDONLY | O_CLOEXEC);
    if (lock < 0)
        error_set_errno(error, "cannot open %s", lock_path.text);
    else if (!is_byte_locked(lock, RUN_LOCK_OFFSET))
        error_set(error, "no job is running in %s", path);
    else if (lock_byte(lock, STOP_LOCK_OFFSET, F_RDLCK))
        return lock;
    else if (errno == EAGAIN || errno == EACCES)
        error_set(error, "the run in %s is of an earlier release: send it SIGTERM", path);
    else
        file_describe_lock_failure(lock_path.text, error);
    close_if_open(lock);
    return -1;
}

enum exit_status run_outcome_load(const char *path, struct error *reason) {
    json_t *outcome = run_file_load(path, OUTCOME_FILE);
    int status = EXIT_JOB_FAILED;
    const char *text;
    if (json_unpack(outcome, "{ss si}", "reason", &text, "status", &status) == 0)
        error_set(reason, "%s", text);
    else
        error_set(reason, "the run was killed, or could not write %s/" OUTCOME_FILE, path);
    json_decref(outcome);
    return status;
}

bool run_is_live(const char *path) {
    int lock = open(path_in(path, LOCK_FILE).text, O_RDONLY | O_CLOEXEC);
    if (lock < 0)
        return false;
    bool live = is_byte_locked(lock, RUN_LOCK_OFFSET);
    close(lock);
    return live;
}

json_t *run_file_load(const char *path, const char *name) {
    return json_load_file(path_in(path, name).text, 0, NULL);
}

json_t *run_record_load(const char *path, struct error *error) {
    if (access(path_in(path, RECORD_FILE).text, R_OK) != 0) {
        error_set_errno(error, "%s is no run directory: cannot read its " RECORD_FILE, path);
        return NULL;
    }
    json_t *record = run_file_load(path, RECORD_FILE);
    if (json_integer_value(json_object_get(record, "format")) == RECORD_FORMAT)
        return record;
    json_decref(record);
    error_set(error, "%s/" RECORD_FILE " is damaged, or from another version of reknit", path);
    return NULL;
}

bool run_file_store(const char *path, const char *name, const json_t *value, struct error *error) {
    struct path final = path_in(path, name);
    char draft[PATH_MAX];
    snprintf(draft, sizeof draft, "%s.draft", final.text);
    char *text = json_dumps(value, JSON_INDENT(2));
    int file = open(draft, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, PRIVATE_FILE_MODE);
    bool stored =
        (text && file >= 0 && dprintf(file, "%s\n", text) > 0 && rename(draft, final.text) == 0) ||
        fail_errno(error, "cannot write %s", final.text);
    close_if_open(file);
    if (!stored)
        unlink(draft);
    free(text);
    return stored;
}
