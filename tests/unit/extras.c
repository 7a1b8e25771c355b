#include "services/worker/extras.h"

#include "services/worker/state.h"
#include "tests/support/image_cases.h"

static struct error error;
static float weight[3] = {1, 2, 3};
static void *const data[] = {weight};
static struct device host = {.index = -1};
static Model *model;
static struct state *state;
static struct extras *extras;
static struct image_label label;

static void set_up(void) {
    Tensor *tensor = TENSOR_OF("weight", PARAM, F32, 3);
    model = wire_copy(
        PART(Model, model, .tensors = &tensor, .n_tensors = 1, .features = FEATURE_EXTRAS));
    state = state_new(model, data, &host, NULL, &error);
    extras = extras_new();
    label = label_at(model, stamp_at(2, 50));
}

static void tear_down(void) {
    extras_free(extras);
    state_free(state);
    wire_free(model);
}

TestSuite(extras, .init = set_up, .fini = tear_down, .timeout = 60);

static const char bytes[] = "0123456789abcdefghijklmnopqrstuvwxyz";

static struct block *export(void) {
    extra_list_sort(&extras->saved);
    struct block *image = state_export(state, &label, &extras->saved, &error);
    cr_assert_not_null(image, "%s", error.text);
    return image;
}

static struct block *export_some(void) {
    extra_list_add(&extras->saved, wire_copy(TENSOR_OF("moment", STATE, I16, 2, 3)), bytes);
    extra_list_add(&extras->saved, wire_copy(SCALAR_OF("count", STATE, U64)), bytes + 1);
    extra_list_add(&extras->saved, wire_copy(TENSOR_OF("empty", STATE, F32, 0)), NULL);
    return export();
}

static bool verify(const struct block *image) {
    extra_list_clear(&extras->loaded);
    return state_verify(state, image, &label, &extras->loaded, &error);
}

Test(extras, of_every_type_come_back_aligned) {
    for (enum dtype dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        Tensor *tensor = TENSOR_OF((char *)dtype_name(dtype), STATE, F32, 3);
        tensor->dtype = dtype;
        extra_list_add(&extras->saved, wire_copy(tensor), bytes);
    }
    struct block *image = export();
    cr_assert(verify(image), "%s", error.text);
    cr_assert(extras_are_as_loaded(extras, &error), "%s", error.text);
    cr_assert_eq(extras->loaded.count, DTYPE_COUNT);
    for (size_t i = 0; i < DTYPE_COUNT; i++) {
        const struct extra *extra = &extras->loaded.items[i];
        cr_assert_str_eq(extra->tensor->name, dtype_name(extra->tensor->dtype));
        cr_assert_eq((uintptr_t)extra->data % dtype_bytes(extra->tensor->dtype), 0);
        cr_assert_arr_eq(extra->data, bytes, tensor_bytes(extra->tensor));
    }
    block_drop(image);
}

Test(extras, are_in_the_digest_as_an_audit_takes_it) {
    struct block *image = export_some();
    uint64_t hashes[2];
    size_t count = 0;
    cr_assert(state_hash(state, 0, AUDIT_EVERYTHING, hashes, &count, &error));
    hashes[count++] = extra_list_hash(&extras->saved);
    char digest[DIGEST_TEXT_BYTES];
    state_digest(model, hashes, count, digest);
    struct image_label found;
    cr_assert_eq(image_read_label(image->data, image->bytes, &found, &error), IMAGE_SOUND);
    cr_assert_str_eq(found.digest, digest);
    /* Checkpoints hold it, so it may never change. */
    cr_assert_str_eq(digest, "3c05eacf2c2f23020505ba4427c90f74");
    block_drop(image);
}

Test(extras, may_be_none_yet) {
    struct block *image = export();
    cr_assert(verify(image) && !extras->loaded.count);
    block_drop(image);
}

Test(extras, show_any_damaged_byte_and_any_truncation) {
    struct block *image = export_some();
    size_t whole_bytes = image->bytes;
    for (size_t i = 0; i < whole_bytes; i++) {
        image->data[i] ^= 1;
        cr_assert_not(verify(image), "byte %zu", i);
        image->data[i] ^= 1;
        image->bytes = i;
        cr_assert_not(verify(image), "%zu bytes", i);
        image->bytes = whole_bytes;
    }
    cr_assert(verify(image), "%s", error.text);
    block_drop(image);
}

Test(extras, show_a_change_that_keeps_the_header_sound) {
    const char *edits[][2] = {{"moment", "mement"}, {"I16", "U16"}, {"[2,3]", "[3,2]"}};
    struct block *image = export_some();
    for (size_t i = 0; i < COUNT_OF(edits); i++) {
        edit_image(image, edits[i][0], edits[i][1]);
        cr_assert_not(verify(image));
        cr_assert_str_eq(error.text, "its tensors do not match its digest");
        edit_image(image, edits[i][1], edits[i][0]);
    }
    block_drop(image);
}

Test(extras, must_be_expected_by_the_trainer) {
    struct block *image = export();
    label.has_extras = false;
    cr_assert_not(state_verify(state, image, &label, NULL, &error));
    cr_assert_not_null(strstr(error.text, "this trainer keeps none"), "%s", error.text);
    block_drop(image);
}

Test(extras, name_the_one_that_loading_changed) {
    struct block *image = export_some();
    cr_assert(verify(image), "%s", error.text);
    extras->saved.items[2].data = bytes + 2;
    cr_assert_not(extras_are_as_loaded(extras, &error));
    cr_assert_not_null(strstr(error.text, "moment"), "%s", error.text);
    extra_list_clear(&extras->saved);
    cr_assert_not(extras_are_as_loaded(extras, &error));
    cr_assert_not_null(strstr(error.text, "count"), "%s", error.text);
    block_drop(image);
}
