/* The names in a run directory's checkpoint folder, which a reducer writes and membership keeps. */
#ifndef REKNIT_IO_CHECKPOINT_FILES_H
#define REKNIT_IO_CHECKPOINT_FILES_H

#include "common/base/block.h"
#include "common/base/error.h"
#include "common/wire/wire.h"

#define CHECKPOINT_FOLDER "checkpoints"

/* Paths for the caller to free. */
char *checkpoint_path(const char *folder, uint64_t step);
char *checkpoint_temporary_path(const char *folder, struct stamp stamp);

/* Makes the directory if necessary, and writes the image to its temporary path. `last_progress_ms`
 * is as in file_replace_with_progress. */
bool checkpoint_write_temporary(const char *directory, struct stamp stamp,
                                const struct block *image, _Atomic uint64_t *last_progress_ms,
                                struct error *error);

/* These take a name within the folder, and accept only the spelling that we write. */
bool checkpoint_name_step(const char *name, uint64_t *step);
/* Also of a draft of a temporary file, as file_replace names it. */
bool checkpoint_temporary_name_stamp(const char *name, struct stamp *stamp);

#endif
