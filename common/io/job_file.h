#ifndef REKNIT_IO_JOB_FILE_H
#define REKNIT_IO_JOB_FILE_H

#include "common/settings/settings.h"

/* Resolves the file at `path` (NULL for none), this process's environment and the overrides. */
bool job_file_load(struct settings *settings, const char *path, const char *const *overrides,
                   size_t override_count, struct error *error);
/* The same, of the job that lies under a top-level key of the file. */
bool job_file_load_part(struct settings *settings, const char *path, const char *key,
                        const char *const *overrides, size_t override_count, struct error *error);
/* As much of a file as a document may hold and one byte more, for the caller to free; or NULL. */
char *job_file_read(const char *path, size_t *text_bytes, struct error *error);
/* A hash of its contents; 0 if it cannot be read or is no regular file, and also if it is empty, as
 * it is for as long as the command in `command >job.yaml` takes. */
uint64_t job_file_fingerprint(const char *path);
/* Whether each plug-in's file is there. A host that only joins a job does not need them. */
bool job_file_find_plugins(const struct settings *settings, struct error *error);

#endif
