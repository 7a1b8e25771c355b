/* The state as a safetensors file: the one form for checkpoints and for joiners. */
#ifndef REKNIT_MODEL_IMAGE_H
#define REKNIT_MODEL_IMAGE_H

#include "common/model/model.h"
#include "common/model/samples.h"

/* An image of format 2 may hold extras: tensors that the model does not declare. */
enum { IMAGE_FORMAT_PLAIN = 1, IMAGE_FORMAT = 2, DIGEST_TEXT_BYTES = 33 };

/* What an image says of itself. */
struct image_label {
    struct stamp stamp;
    char digest[DIGEST_TEXT_BYTES];
    bool has_nan; /* in a declared tensor of any kind */
    /* A job may resume from the image only if it agrees on all of these. */
    uint64_t model_digest, seed, samples, batch_size, shares;
    bool shuffle, drop_last, has_extras;
    struct result_settings result_settings;
    uint64_t data_hash; /* from reknit_describe_data, or 0; only membership compares it */
};

/* With an empty digest. */
struct image_label image_label_of(const Model *model, const struct schedule *schedule,
                                  struct stamp stamp);
/* True if `found` belongs to the same job as `ours`. Otherwise the error names what differs. */
bool image_label_agrees(const struct image_label *ours, const struct image_label *found,
                        struct error *error);

/* The state's digest, from the hashes of a whole-state audit: XXH3-64 of each piece that
 * state_range_next gives, then one hash of all extras if it has them. It covers names, types,
 * shapes and values, and not the stamp. */
void state_digest(const Model *model, const uint64_t *hashes, size_t hash_count,
                  char digest[DIGEST_TEXT_BYTES]);

/* ---- The header. An image is its header and then every state tensor, with no gaps. */

/* Where a model's tensors go in the images that we write. Zeroed, it may be released. */
struct image_layout {
    size_t header_bytes, image_bytes;
    uint64_t *offsets; /* by tensor, from the start of the image */
    char *table;       /* the header's entries for them, as a JSON object */
};

/* Fails if the names and shapes need a larger header than safetensors readers accept. */
bool image_layout_init(struct image_layout *layout, const Model *model, struct error *error);
void image_layout_release(struct image_layout *layout);
/* Fills the first `header_bytes` of an image. */
void image_write_header(const struct image_layout *layout, const struct image_label *label,
                        char *image);

enum { IMAGE_PREFIX_BYTES = 8 };

/* How much of an image the two calls below look at, given its first IMAGE_PREFIX_BYTES, or all of
 * an image that is shorter. Never more than `image_bytes`. */
size_t image_header_bytes(const char *image, size_t image_bytes);

enum image_verdict {
    IMAGE_SOUND, /* as far as its header and size can tell */
    IMAGE_DAMAGED,
    IMAGE_UNKNOWN, /* of a later format or another program, and so not ours to set aside */
};

/* Any verdict but the first comes with its cause. */
enum image_verdict image_read_label(const char *image, size_t image_bytes,
                                    struct image_label *label, struct error *error);
/* The same, and true only if the image is sound and holds just the model's state tensors. Sets
 * `offsets`, by tensor, to where each lies in the image. */
bool image_locate(const char *image, size_t image_bytes, const Model *model,
                  struct image_label *label, uint64_t *offsets, struct error *error);
/* Fills an empty `extras` with what the header lists beside the model's tensors. The list and each
 * tensor in it are the caller's to free, even on failure. */
bool image_list_extras(const char *image, size_t image_bytes, const Model *model, Model *extras,
                       struct error *error);

#endif
