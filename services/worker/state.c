#include "services/worker/state.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

#include "common/io/shared_memory.h"
#include "common/model/non_finite.h"
#include "common/model/strides.h"

/* Enough for a wait to cost little beside the copies that it waits for. */
#define STAGING_BYTES (8 * MIB)

struct state {
    const Model *model;
    void *const *data;
    struct device *device;
    struct queue *queue;
    struct block *staging; /* pinned; NULL if the tensors can be read as they lie */
    uint64_t *hashes;      /* room for the call in progress */
    size_t exported_count; /* of them, that the last export left */
    uint8_t *non_finite;   /* by tensor, in the last export: a mask of enum non_finite */
    uint64_t *offsets;     /* by tensor, in the image that was last verified */
};

static bool needs_staging(const Model *model, const struct device *device) {
    bool needs = device->index >= 0;
    for (size_t i = 0; i < model->n_tensors; i++)
        needs |= model->tensors[i]->n_strides > 0;
    return needs;
}

static bool make_staging(struct state *state, struct error *error) {
    struct block *block = shared_memory_reserve("reknit-staging", STAGING_BYTES, error);
    if (!block || !state->device->ops->pin(state->device, block->data, block->bytes, error)) {
        block_drop(block);
        return fail_within(error, "cannot reserve memory to copy the state through");
    }
    state->staging = block;
    return true;
}

struct state *state_new(const Model *model, void *const *data, struct device *device,
                        struct queue *queue, struct error *error) {
    struct state *state = allocate(1, sizeof *state);
    *state = (struct state){.model = model,
                            .data = data,
                            .device = device,
                            .queue = queue,
                            .non_finite = allocate(model->n_tensors + 1, sizeof *state->non_finite),
                            .hashes = allocate(model->n_tensors + 1, sizeof *state->hashes)};
    /* Better to learn now that no image can be made than at the first checkpoint. */
    struct image_layout layout;
    bool fits = image_layout_init(&layout, model, error);
    image_layout_release(&layout);
    if (fits && (!needs_staging(model, device) || make_staging(state, error)))
        return state;
    state_free(state);
    return NULL;
}

void state_free(struct state *state) {
    if (!state)
        return;
    if (state->staging)
        state->device->ops->unpin(state->device, state->staging->data);
    block_drop(state->staging);
    free(state->hashes);
    free(state->non_finite);
    free(state->offsets);
    free(state);
}

static struct state_range whole_state(const struct state *state) {
    return (struct state_range){.model = state->model, .bytes = UINT64_MAX};
}

/* ---- A GPU's tensors, and those that are not row-major, pass through the staging block end to
 * end, one load at a time. */

/* Walks a range in parts: its pieces, cut where a load is full. Set `range`, and zero the rest. */
struct walk {
    struct state_range range;
    size_t piece_bytes_left, load_bytes;
    bool ended;
    /* The current part. */
    size_t tensor, offset, bytes;
    char *staged;
};

/* False at the end of each load; the next call then begins another, unless the walk has ended. */
static bool walk_next(const struct state *state, struct walk *walk) {
    if (!walk->piece_bytes_left) {
        walk->ended = !state_range_next(&walk->range);
        walk->piece_bytes_left = walk->ended ? 0 : walk->range.piece_bytes;
    }
    if (walk->ended || walk->load_bytes == STAGING_BYTES) {
        walk->load_bytes = 0;
        return false;
    }
    walk->tensor = walk->range.tensor;
    walk->offset = walk->range.piece_offset + walk->range.piece_bytes - walk->piece_bytes_left;
    walk->bytes = MIN(walk->piece_bytes_left, STAGING_BYTES - walk->load_bytes);
    walk->staged = state->staging->data + walk->load_bytes;
    walk->piece_bytes_left -= walk->bytes;
    walk->load_bytes += walk->bytes;
    return true;
}

/* Brings in the load that the walk is about to cross. */
static bool download(struct state *state, struct walk walk, struct error *error) {
    while (walk_next(state, &walk))
        pack_tensor(state->queue, state->model->tensors[walk.tensor], walk.staged,
                    state->data[walk.tensor], walk.offset, walk.bytes);
    return state->queue->ops->wait(state->queue, error) ||
           fail_within(error, "cannot read the state");
}

static bool hash_staged(struct state *state, struct state_range range, uint64_t *hashes,
                        size_t *hash_count, struct error *error) {
    XXH3_state_t hash = {0};
    XXH3_64bits_reset(&hash);
    for (struct walk walk = {.range = range}; !walk.ended;) {
        if (!download(state, walk, error))
            return false;
        while (walk_next(state, &walk)) {
            XXH3_64bits_update(&hash, walk.staged, walk.bytes);
            if (!walk.piece_bytes_left) {
                hashes[(*hash_count)++] = XXH3_64bits_digest(&hash);
                XXH3_64bits_reset(&hash);
            }
        }
    }
    return true;
}

static bool export_staged(struct state *state, char *image, const uint64_t *offsets,
                          struct error *error) {
    for (struct walk walk = {.range = whole_state(state)}; !walk.ended;) {
        if (!download(state, walk, error))
            return false;
        while (walk_next(state, &walk))
            memcpy(image + offsets[walk.tensor] + walk.offset, walk.staged, walk.bytes);
    }
    return true;
}

static bool import_staged(struct state *state, const char *image, struct error *error) {
    for (struct walk walk = {.range = whole_state(state)}; !walk.ended;) {
        while (walk_next(state, &walk)) {
            memcpy(walk.staged, image + state->offsets[walk.tensor] + walk.offset, walk.bytes);
            unpack_tensor(state->queue, state->model->tensors[walk.tensor],
                          state->data[walk.tensor], walk.staged, walk.offset, walk.bytes);
        }
        if (!state->queue->ops->wait(state->queue, error))
            return fail_within(error, "cannot replace the state");
    }
    return true;
}

/* ---- Either way */

bool state_hash(struct state *state, uint64_t offset, uint64_t bytes, uint64_t *hashes,
                size_t *hash_count, struct error *error) {
    struct state_range range = {.model = state->model, .offset = offset, .bytes = bytes};
    *hash_count = 0;
    if (state->staging)
        return hash_staged(state, range, hashes, hash_count, error);
    while (state_range_next(&range))
        hashes[(*hash_count)++] = XXH3_64bits(
            (const char *)state->data[range.tensor] + range.piece_offset, range.piece_bytes);
    return true;
}

bool state_find_non_finite(struct state *state, size_t tensor_index, size_t offset, size_t bytes,
                           unsigned *found, struct error *error) {
    const Tensor *tensor = state->model->tensors[tensor_index];
    const char *data = state->data[tensor_index];
    /* The order of the elements does not matter, as long as they fill their memory. */
    bool is_dense = !tensor->n_strides || slot_strides(tensor);
    if (state->device->index < 0 && is_dense) {
        *found = find_non_finite(tensor->dtype, data + offset, bytes);
        return true;
    }
    *found = 0;
    for (size_t end = offset + bytes; offset < end; offset += STAGING_BYTES) {
        size_t part_bytes = MIN(end - offset, STAGING_BYTES);
        pack_tensor(state->queue, tensor, state->staging->data, data, offset, part_bytes);
        if (!state->queue->ops->wait(state->queue, error))
            return fail_within(error, "cannot read the state");
        *found |= find_non_finite(tensor->dtype, state->staging->data, part_bytes);
    }
    return true;
}

/* Returns how many hashes went into the digest. */
static size_t digest_image(struct state *state, const char *image, const uint64_t *offsets,
                           const struct extra_list *extras, char digest[DIGEST_TEXT_BYTES]) {
    size_t count = 0;
    for (struct state_range range = whole_state(state); state_range_next(&range);)
        state->hashes[count++] = XXH3_64bits(image + offsets[range.tensor], range.piece_bytes);
    if (extras)
        state->hashes[count++] = extra_list_hash(extras);
    state_digest(state->model, state->hashes, count, digest);
    return count;
}

static bool export_tensors(struct state *state, char *image, const uint64_t *offsets,
                           struct error *error) {
    if (state->staging)
        return export_staged(state, image, offsets, error);
    for (struct state_range range = whole_state(state); state_range_next(&range);)
        memcpy(image + offsets[range.tensor], state->data[range.tensor], range.piece_bytes);
    return true;
}

/* Everything that an image holds, extras last. The caller frees the list of tensors. */
static Model with_extras(const Model *model, const struct extra_list *extras) {
    Model all = *model;
    size_t count = extras ? extras->count : 0;
    all.tensors = allocate(model->n_tensors + count, sizeof(Tensor *));
    memcpy(all.tensors, model->tensors, model->n_tensors * sizeof(Tensor *));
    for (size_t i = 0; i < count; i++)
        all.tensors[all.n_tensors++] = extras->items[i].tensor;
    return all;
}

/* Returns the union of the tensors' masks. */
static unsigned scan_image(struct state *state, const char *image, const uint64_t *offsets) {
    unsigned all_found = 0;
    for (struct state_range range = whole_state(state); state_range_next(&range);) {
        unsigned found = find_non_finite(state->model->tensors[range.tensor]->dtype,
                                         image + offsets[range.tensor], range.piece_bytes);
        state->non_finite[range.tensor] = (uint8_t)found;
        all_found |= found;
    }
    return all_found;
}

static struct block *fill_image(struct state *state, const struct image_layout *layout,
                                struct image_label label, const struct extra_list *extras,
                                struct error *error) {
    struct block *image = shared_memory_reserve("reknit-image", layout->image_bytes, error);
    if (!image || !export_tensors(state, image->data, layout->offsets, error)) {
        block_drop(image);
        return NULL;
    }
    for (size_t i = 0; extras && i < extras->count; i++)
        if (tensor_bytes(extras->items[i].tensor))
            memcpy(image->data + layout->offsets[state->model->n_tensors + i],
                   extras->items[i].data, tensor_bytes(extras->items[i].tensor));
    state->exported_count = digest_image(state, image->data, layout->offsets, extras, label.digest);
    label.has_nan = scan_image(state, image->data, layout->offsets) & HAS_NAN;
    image_write_header(layout, &label, image->data);
    return image;
}

struct block *state_export(struct state *state, const struct image_label *label,
                           const struct extra_list *extras, struct error *error) {
    state->exported_count = 0;
    Model all = with_extras(state->model, extras);
    struct image_layout layout = {0};
    struct block *image =
        (!extras || model_check(&all, error)) && image_layout_init(&layout, &all, error)
            ? fill_image(state, &layout, *label, extras, error)
            : NULL;
    image_layout_release(&layout);
    free(all.tensors);
    if (!image)
        error_prefix(error, "cannot make an image of the state");
    return image;
}

unsigned state_get_exported_non_finite(const struct state *state, size_t tensor_index) {
    return state->non_finite[tensor_index];
}

size_t state_exported_hashes(const struct state *state, uint64_t *hashes) {
    memcpy(hashes, state->hashes, state->exported_count * sizeof *hashes);
    return state->exported_count;
}

static bool check_stamp(struct stamp wanted, struct stamp found, struct error *error) {
    return stamp_equal(wanted, found) ||
           fail(error,
                "it holds step %" PRIu64 " of generation %" PRIu64 ", not the step %" PRIu64
                " of generation %" PRIu64 " that was asked for",
                found.step, generation_number(found.generation), wanted.step,
                generation_number(wanted.generation));
}

static bool list_extras(const struct state *state, const struct block *image,
                        struct extra_list *extras, struct error *error) {
    Model listed = {0};
    bool is_sound = image_list_extras(image->data, image->bytes, state->model, &listed, error);
    for (size_t i = 0; i < listed.n_tensors; i++)
        extra_list_add(extras, listed.tensors[i], NULL);
    free(listed.tensors);
    extra_list_sort(extras);
    return is_sound;
}

static bool locate(struct state *state, const struct block *image, struct extra_list *extras,
                   struct image_label *found, struct error *error) {
    if (extras && !list_extras(state, image, extras, error))
        return false;
    Model all = with_extras(state->model, extras);
    free(state->offsets);
    state->offsets = allocate(all.n_tensors, sizeof *state->offsets);
    bool is_located = image_locate(image->data, image->bytes, &all, found, state->offsets, error);
    free(all.tensors);
    for (size_t i = 0; is_located && extras && i < extras->count; i++)
        extras->items[i].data = image->data + state->offsets[state->model->n_tensors + i];
    return is_located;
}

bool state_verify(struct state *state, const struct block *image, const struct image_label *label,
                  struct extra_list *extras, struct error *error) {
    struct image_label found;
    if (!locate(state, image, extras, &found, error) || !image_label_agrees(label, &found, error) ||
        !check_stamp(label->stamp, found.stamp, error))
        return false;
    char digest[DIGEST_TEXT_BYTES];
    digest_image(state, image->data, state->offsets, extras, digest);
    return strcmp(digest, found.digest) == 0 || fail(error, "its tensors do not match its digest");
}

bool state_import(struct state *state, const struct block *image, struct error *error) {
    if (state->staging)
        return import_staged(state, image->data, error);
    for (struct state_range range = whole_state(state); state_range_next(&range);)
        memcpy(state->data[range.tensor], image->data + state->offsets[range.tensor],
               range.piece_bytes);
    return true;
}

static void copy_byte(struct state *state, char *to, const char *from) {
    struct error error; /* sticks to the queue, and is reported by its next use */
    state->queue->ops->copy(state->queue, to, from, 1);
    state->queue->ops->wait(state->queue, &error);
}

void state_flip_bit(struct state *state) {
    for (size_t i = 0; i < state->model->n_tensors; i++) {
        const Tensor *tensor = state->model->tensors[i];
        if (tensor->kind != KIND__PARAM || !tensor_elements(tensor))
            continue;
        char *byte = (char *)state->data[i] + tensor_bytes(tensor) / tensor_elements(tensor) / 2;
        char plain = 0, *copy = state->staging ? state->staging->data : &plain;
        copy_byte(state, copy, byte);
        *copy ^= 1;
        copy_byte(state, byte, copy);
        return;
    }
}
