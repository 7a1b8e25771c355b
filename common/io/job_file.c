#include "common/io/job_file.h"

#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "common/settings/document.h"

/* Reads to the end or to the limit, so a pipe works and an endless file does no harm. */
char *job_file_read(const char *path, size_t *text_bytes, struct error *error) {
    FILE *file = fopen(path, "rbe");
    if (!file) {
        error_set_errno(error, "%s", path);
        return NULL;
    }
    const size_t capacity = MAX_DOCUMENT_BYTES + 1; /* enough to see that a file is too large */
    char *text = allocate(capacity, 1);
    *text_bytes = fread(text, 1, capacity, file);
    if (ferror(file)) {
        error_set_errno(error, "%s", path);
        free(text);
        text = NULL;
    }
    fclose(file);
    return text;
}

uint64_t job_file_fingerprint(const char *path) {
    struct stat status;
    struct error ignored;
    size_t bytes = 0;
    bool is_regular = stat(path, &status) == 0 && S_ISREG(status.st_mode);
    char *text = is_regular ? job_file_read(path, &bytes, &ignored) : NULL;
    uint64_t fingerprint = text && bytes ? XXH3_64bits(text, bytes) | 1 : 0;
    free(text);
    return fingerprint;
}

bool job_file_load_part(struct settings *settings, const char *path, const char *key,
                        const char *const *overrides, size_t override_count, struct error *error) {
    char directory[PATH_MAX];
    if (!getcwd(directory, sizeof directory))
        return fail_errno(error, "cannot find the working directory");
    struct settings_sources sources = {
        .file_name = path,
        .file_key = key,
        .working_directory = directory,
        .environment = (const char *const *)environ,
        .overrides = overrides,
        .override_count = override_count,
    };
    char *text = path ? job_file_read(path, &sources.file_bytes, error) : NULL;
    sources.file_text = text;
    bool loaded = (!path || text) && settings_resolve(settings, &sources, error);
    free(text);
    return loaded;
}

bool job_file_load(struct settings *settings, const char *path, const char *const *overrides,
                   size_t override_count, struct error *error) {
    return job_file_load_part(settings, path, NULL, overrides, override_count, error);
}

bool job_file_find_plugins(const struct settings *settings, struct error *error) {
    for (size_t i = 0; i < settings->plugin_count; i++) {
        const char *path = settings->plugins[i].path;
        struct stat status;
        if (stat(path, &status) != 0 || access(path, R_OK) != 0)
            return fail_errno(error, "buffers: plug-in %s", path);
        if (!S_ISREG(status.st_mode))
            return fail(error, "buffers: plug-in %s is not a file", path);
    }
    return true;
}
