/* A checkpoint's header. Every tensor that it locates lies inside the file. */
#include "common/model/image.h"

#include <stdlib.h>
#include <string.h>

#include "tests/fuzz/fuzz.h"

static bool locates(const char *image, size_t image_bytes) {
    /* Callers map no more than image_header_bytes asks for. */
    size_t header_bytes = image_header_bytes(image, image_bytes);
    assert(header_bytes <= image_bytes);
    char *header = memcpy(allocate(header_bytes, 1), image, header_bytes);

    const Model *model = toy_model();
    struct image_label label;
    struct error error;
    uint64_t offsets[TOY_LOSS + 1];
    bool is_sound = image_read_label(header, image_bytes, &label, &error) == IMAGE_SOUND;
    if (!is_sound)
        assert_one_line(error.text);
    bool located = image_locate(header, image_bytes, model, &label, offsets, &error);
    free(header);
    if (!located) {
        assert_one_line(error.text);
        return false;
    }
    assert(is_sound);
    for (size_t i = 0; i < model->n_tensors; i++)
        assert(!tensor_is_state(model->tensors[i]) ||
               (offsets[i] >= header_bytes && offsets[i] <= image_bytes &&
                tensor_bytes(model->tensors[i]) <= image_bytes - offsets[i]));
    return true;
}

/* To a model that declares nothing, every tensor is an extra. */
static size_t count_extras(const char *image, size_t image_bytes) {
    Model extras = {0};
    struct error error;
    if (!image_list_extras(image, image_bytes, &(Model){0}, &extras, &error))
        assert_one_line(error.text);
    for (size_t i = 0; i < extras.n_tensors; i++) {
        assert(tensor_check(extras.tensors[i], &error));
        wire_free(extras.tensors[i]);
    }
    free(extras.tensors);
    return extras.n_tensors;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t byte_count) {
    count_extras((const char *)bytes, byte_count);
    locates((const char *)bytes, byte_count);
    return 0;
}

void make_seeds(void) {
    const Model *model = toy_model();
    const struct schedule schedule = {.samples = model->samples, .batch_size = 8, .shares = 2};
    struct image_label label = image_label_of(model, &schedule, (struct stamp){1, 2});
    memset(label.digest, 'a', sizeof label.digest - 1);
    struct image_layout layout;
    assert(image_layout_init(&layout, model, &(struct error){""}));
    char *image = allocate(layout.image_bytes, 1);
    image_write_header(&layout, &label, image);
    assert(locates(image, layout.image_bytes) && count_extras(image, layout.image_bytes));
    add_seed(image, layout.image_bytes);
    free(image);
    image_layout_release(&layout);
}
