/* Host memory that can be passed to another process, and leaves nothing behind after a crash. */
#ifndef REKNIT_IO_SHARED_MEMORY_H
#define REKNIT_IO_SHARED_MEMORY_H

#include "common/base/block.h"
#include "common/base/error.h"

/* A zeroed memfd, sealed against changing size, and mapped. It has no pages yet. */
struct block *shared_memory_new(const char *name, size_t bytes, struct error *error);
/* Gives it all its pages, so that a lack of memory is an error now and not a signal later. */
bool shared_memory_populate(struct block *block, struct error *error);
/* A part of that which takes tens of milliseconds. Start with `populated` 0. */
bool shared_memory_populate_more(struct block *block, size_t *populated, struct error *error);
/* The same until the first `bytes` have their pages. */
bool shared_memory_populate_to(struct block *block, size_t *populated, size_t bytes,
                               struct error *error);
/* Whether there is memory now for the pages up to `end`. */
bool shared_memory_fits(const struct block *block, size_t end, struct error *error);
/* Takes away all its pages but those of the first `kept_bytes`, in every process that maps it. The
 * rest may then read as zeros. */
void shared_memory_vacate(struct block *block, size_t *populated, size_t kept_bytes);
/* New, and populated. */
struct block *shared_memory_reserve(const char *name, size_t bytes, struct error *error);

/* These map all of a descriptor and take it, even on failure. */
/* Read and write. Refuses what is not sealed against shrinking. */
struct block *shared_memory_map(int descriptor, struct error *error);
/* Read only: a memfd or a file. */
struct block *shared_memory_view(int descriptor, struct error *error);

#endif
