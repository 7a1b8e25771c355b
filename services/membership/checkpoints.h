/* The run directory's checkpoints, by their headers alone. */
#ifndef REKNIT_MEMBERSHIP_CHECKPOINTS_H
#define REKNIT_MEMBERSHIP_CHECKPOINTS_H

#include "common/model/image.h"

/* Lists the folder, making it if need be, and removes leftover temporary files. A file with a
 * broken header is set aside as by checkpoints_discard. A file of a later format is an error, as is
 * one that another program wrote or that cannot be read. `file` is the name that it had. */
struct checkpoints *checkpoints_open(const char *run_directory,
                                     void (*damaged)(void *context, const char *file,
                                                     const char *cause),
                                     void *context, struct error *error);
/* Waits for what checkpoints_adopt left to do. Accepts NULL. */
void checkpoints_free(struct checkpoints *checkpoints);

/* The one with the highest stamp, or NULL. Valid until the next change. */
const struct image_label *checkpoints_best(const struct checkpoints *checkpoints);
/* True if every checkpoint belongs to this job. Otherwise the error names the file and the cause.
 */
bool checkpoints_agree(const struct checkpoints *checkpoints, const struct image_label *ours,
                       struct error *error);

/* Renames a temporary file into place, durably, then removes all but the best `keep` (at least
 * one) and the best without NaN, and removes the temporary files of earlier generations. Only the
 * rename is done on return; the rest follows on another thread. A checkpoint of that step with a
 * higher stamp stays instead. */
bool checkpoints_adopt(struct checkpoints *checkpoints, const struct image_label *label,
                       uint64_t keep, struct error *error);
/* Removes a temporary file. */
void checkpoints_abandon(struct checkpoints *checkpoints, struct stamp stamp);
/* Sets a checkpoint aside under a name that ends in ".damaged", and calls back. */
void checkpoints_discard(struct checkpoints *checkpoints, struct stamp stamp, const char *cause);

#endif
