/* Reads and writes checkpoint files on other threads, so that the loop never waits for storage. */
#ifndef REKNIT_REDUCER_ARCHIVE_H
#define REKNIT_REDUCER_ARCHIVE_H

#include "common/base/block.h"
#include "common/io/loop.h"
#include "common/wire/wire.h"

/* These run from archive_tick. `failure` is empty on success. */
struct archive_events {
    void (*saved)(void *context, struct stamp stamp, const char *failure);
    /* `image` is borrowed, and NULL on failure. */
    void (*loaded)(void *context, struct stamp stamp, struct block *image, const char *failure);
    void *context;
};

struct archive *archive_new(struct loop *loop, const char *run_directory,
                            const struct archive_events *events, struct error *error);
/* Waits for the requests that have started, and reports none. Accepts NULL. */
void archive_free(struct archive *archive);

/* Writes and syncs the image under its temporary name, holding it meanwhile. A failure leaves no
 * file. Saves run one after another, and each is reported once. */
void archive_save(struct archive *archive, struct block *image, struct stamp stamp);
/* Maps a checkpoint and reads it into the page cache. Concurrent requests for one stamp are
 * reported once. */
void archive_load(struct archive *archive, struct stamp stamp);

/* How long the running save has made no progress, or 0 if none is running. */
uint64_t archive_get_blocked_ms(const struct archive *archive);

/* Call it after every turn of the loop, which a finished request wakes. It reports results, and
 * fails a save that has made no progress for `timeout_ms`. */
void archive_tick(struct archive *archive, uint64_t timeout_ms);

#endif
