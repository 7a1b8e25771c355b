/* Models and images for the tests of stored state. */
#ifndef REKNIT_TESTS_IMAGE_CASES_H
#define REKNIT_TESTS_IMAGE_CASES_H

#include <criterion/criterion.h>
#include <string.h>

#include "common/base/block.h"
#include "common/model/image.h"

#define TENSOR_OF(name_, kind_, dtype_, ...)                                                       \
    PART(Tensor, tensor, .name = (name_), .kind = KIND__##kind_, .dtype = DTYPE_##dtype_,          \
         .shape = (uint64_t[]){__VA_ARGS__}, .n_shape = COUNT_OF(((uint64_t[]){__VA_ARGS__})))
#define SCALAR_OF(name_, kind_, dtype_)                                                            \
    PART(Tensor, tensor, .name = (name_), .kind = KIND__##kind_, .dtype = DTYPE_##dtype_)

/* Every kind and element size, in an order that would misalign them. Free it with wire_free. */
static inline Model *awkward_model(void) {
    Tensor *tensors[] = {
        TENSOR_OF("mask", STATE, BOOL, 3),     TENSOR_OF("weight", PARAM, F32, 3, 5),
        SCALAR_OF("loss", METRIC, F64),        TENSOR_OF("half \"é\"\\\n", PARAM, BF16, 7),
        TENSOR_OF("empty", BUFFER, F32, 4, 0), SCALAR_OF("count", BUFFER, I64),
    };
    return wire_copy(
        PART(Model, model, .tensors = tensors, .n_tensors = COUNT_OF(tensors), .samples = 1000));
}

static inline struct stamp stamp_at(uint64_t generation, uint64_t step) {
    return (struct stamp){generation_make(generation, 0xfedcba98), step};
}

static inline struct image_label label_at(const Model *model, struct stamp stamp) {
    struct schedule schedule = {
        .seed = 7, .samples = model->samples, .batch_size = 256, .shares = 8, .shuffle = true};
    return image_label_of(model, &schedule, stamp);
}

/* A sound header, and zeros for the tensors. */
static inline struct block *blank_image(const Model *model, const struct image_label *label) {
    struct image_layout layout;
    struct error error;
    cr_assert(image_layout_init(&layout, model, &error), "%s", error.text);
    struct block *image = block_new(layout.image_bytes);
    memset(image->data, 0, image->bytes);
    image_write_header(&layout, label, image->data);
    image_layout_release(&layout);
    return image;
}

/* Any text as a header, and zeros after it. */
static inline struct block *image_with_header(const char *json, size_t data_bytes) {
    uint64_t json_bytes = strlen(json);
    struct block *image = block_new(sizeof json_bytes + json_bytes + data_bytes);
    memset(image->data, 0, image->bytes);
    memcpy(mempcpy(image->data, &json_bytes, sizeof json_bytes), json, json_bytes);
    return image;
}

/* With text of the same length. */
static inline void edit_image(struct block *image, const char *from, const char *to) {
    size_t bytes = strlen(from);
    char *place = memmem(image->data, image->bytes, from, bytes);
    cr_assert(place && strlen(to) == bytes, "cannot edit %s", from);
    memcpy(place, to, bytes);
}

#endif
