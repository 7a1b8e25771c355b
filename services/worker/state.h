/* Reads and replaces the trainer's declared tensors, wherever they live. Every call runs on the
 * trainer's queue and has finished on return. */
#ifndef REKNIT_WORKER_STATE_H
#define REKNIT_WORKER_STATE_H

#include "common/device/device.h"
#include "common/model/image.h"
#include "services/worker/extras.h"

/* `data` is by tensor. What the arguments point to must outlive the state. No later call takes
 * device memory. */
struct state *state_new(const Model *model, void *const *data, struct device *device,
                        struct queue *queue, struct error *error);
void state_free(struct state *state); /* accepts NULL */

/* Hashes each piece of a range of the state's bytes. `hashes` has room for one a tensor. Allocates
 * nothing. */
bool state_hash(struct state *state, uint64_t offset, uint64_t bytes, uint64_t *hashes,
                size_t *hash_count, struct error *error);

/* Sets `found` to a mask of enum non_finite for a range of one tensor's row-major bytes. Allocates
 * nothing. */
bool state_find_non_finite(struct state *state, size_t tensor_index, size_t offset, size_t bytes,
                           unsigned *found, struct error *error);

/* In the next two, `extras` is sorted, or NULL for a model that has none. */

/* A new image in shared memory, with the label's digest filled in. */
struct block *state_export(struct state *state, const struct image_label *label,
                           const struct extra_list *extras, struct error *error);

/* Just after state_export: what an audit of everything would give, taken from that image. Returns
 * how many, or 0 if it failed. */
size_t state_exported_hashes(const struct state *state, uint64_t *hashes);

/* Just after state_export: a mask of enum non_finite for one tensor of that image. */
unsigned state_get_exported_non_finite(const struct state *state, size_t tensor_index);

/* Whether an image is whole, of this job, and of the label's stamp. Touches no tensor, and
 * fills `extras` with the image's. */
bool state_verify(struct state *state, const struct block *image, const struct image_label *label,
                  struct extra_list *extras, struct error *error);
/* Copies in the image that was last verified. It fails only if the device does. */
bool state_import(struct state *state, const struct block *image, struct error *error);

/* For a drill: flips a bit in the middle of the first parameter's first element. */
void state_flip_bit(struct state *state);

#endif
