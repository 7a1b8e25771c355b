/* Files in a run directory: private to their user, and whole or absent after a crash. */
#ifndef REKNIT_IO_FILES_H
#define REKNIT_IO_FILES_H

#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#include "common/base/error.h"

#define SUMMARY_FILE "summary.json"

enum { PRIVATE_FILE_MODE = 0600, PRIVATE_DIRECTORY_MODE = 0700 };

/* "directory/name", for the caller to free. */
char *file_path(const char *directory, const char *name);

/* Makes it, and any parents that are missing. One that exists keeps its mode. */
bool directory_make(const char *path, struct error *error);
/* Makes the names in it durable. */
bool directory_sync(const char *path, struct error *error);

/* Follows no link. A path that does not exist is no failure. */
bool tree_remove(const char *path, struct error *error);

void close_if_open(int descriptor);
/* Whether the path still leads to this open file. */
bool file_is_named(int descriptor, const char *path);

/* Describes the `errno` of a failed lock on `path`, with the remedy if locks are unsupported. */
void file_describe_lock_failure(const char *path, struct error *error);

/* All of the bytes, or false with errno set. Reading past the end is ENODATA. */
bool file_read_at(int descriptor, void *data, size_t bytes, off_t offset);
bool file_write_at(int descriptor, const void *data, size_t bytes, off_t offset);

/* Writes and syncs a draft, named as the path followed by a dot and six characters, then renames
 * it. A failure leaves no draft, and what was at the path unharmed. */
bool file_replace(const char *path, const void *data, size_t bytes, struct error *error);
/* The same, and stores clock_ms in `last_progress_ms` whenever another part has been synced. */
bool file_replace_with_progress(const char *path, const void *data, size_t bytes,
                                _Atomic uint64_t *last_progress_ms, struct error *error);

#endif
