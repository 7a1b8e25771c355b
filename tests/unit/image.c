#include "common/model/image.h"

#include "tests/support/image_cases.h"
#include "tests/support/random.h"
#include "tests/support/scratch.h"

static Model *model;
static struct image_label label, found;
static struct block *image;
static struct error error;

static void set_up(void) {
    model = awkward_model();
    label = label_at(model, stamp_at(3, 120));
    SET_TEXT(label.digest, "0123456789abcdef0123456789abcdef");
    image = blank_image(model, &label);
}

static void tear_down(void) {
    block_drop(image);
    wire_free(model);
}

TestSuite(image, .init = set_up, .fini = tear_down, .timeout = 60);

static void use_image(struct block *other) {
    block_drop(image);
    image = other;
}

static enum image_verdict judge(void) {
    return image_read_label(image->data, image->bytes, &found, &error);
}

static bool locate(uint64_t *offsets) {
    return image_locate(image->data, image->bytes, model, &found, offsets, &error);
}

Test(image, the_widest_label_comes_back_whole) {
    label.stamp = (struct stamp){UINT64_MAX, UINT64_MAX};
    label.model_digest = label.seed = label.samples = label.batch_size = label.shares = UINT64_MAX;
    label.shuffle = false;
    use_image(blank_image(model, &label));
    cr_assert_eq(judge(), IMAGE_SOUND, "%s", error.text);
    cr_assert(stamp_equal(found.stamp, label.stamp));
    cr_assert_str_eq(found.digest, label.digest);
    cr_assert(image_label_agrees(&label, &found, &error), "%s", error.text);
}

Test(image, tensors_are_aligned_and_leave_no_gap) {
    uint64_t offsets[6] = {0};
    cr_assert(locate(offsets), "%s", error.text);
    uint64_t start = image_header_bytes(image->data, image->bytes);
    cr_assert_eq(start % TENSOR_ALIGNMENT, 0);
    uint64_t expected[6] = {start + 82, start + 8, 0, start + 68, start + 68, start};
    cr_assert_arr_eq(offsets, expected, sizeof expected);
    cr_assert_eq(image->bytes, start + 85);
}

/* Checkpoints on users' disks hold these values, so a change to either needs a new IMAGE_FORMAT. */
Test(image, the_digest_and_the_checksum_are_those_of_format_1) {
    char digest[DIGEST_TEXT_BYTES];
    state_digest(model, (uint64_t[]){1, 2, 3, 4}, 4, digest);
    cr_assert_str_eq(digest, "d8c000839ba1e9818303a1aebe6fce7e", "%s", digest);
    assert_mentions(image->data + IMAGE_PREFIX_BYTES, "\"reknit.checksum\":\"51d6d5c6c2551819\"");
}

static bool digest_is(const char *expected, const uint64_t *hashes) {
    char digest[DIGEST_TEXT_BYTES];
    state_digest(model, hashes, 4, digest);
    return strcmp(digest, expected) == 0;
}

Test(image, the_digest_covers_the_state_and_nothing_else) {
    const uint64_t hashes[] = {1, 2, 3, 4};
    char digest[DIGEST_TEXT_BYTES];
    state_digest(model, hashes, 4, digest);
    model->samples++;
    model->tensors[2]->name[0] = 'm'; /* the metric */
    cr_assert(digest_is(digest, hashes));
    cr_assert_not(digest_is(digest, (uint64_t[]){1, 2, 4, 3}));

    Tensor *weight = model->tensors[1];
    weight->name[0] = 'h';
    cr_assert_not(digest_is(digest, hashes));
    weight->name[0] = 'w';
    weight->dtype = DTYPE_I32;
    cr_assert_not(digest_is(digest, hashes));
    weight->dtype = DTYPE_F32;
    cr_assert(digest_is(digest, hashes));
    memcpy(weight->shape, (uint64_t[]){5, 3}, 2 * sizeof(uint64_t));
    cr_assert_not(digest_is(digest, hashes));
}

static void assert_disagrees(const char *cause) {
    cr_assert_not(image_label_agrees(&label, &found, &error));
    assert_mentions(error.text, cause);
    found = label;
}

Test(image, another_jobs_label_is_told_by_what_differs) {
    found = label_at(model, stamp_at(9, 9));
    cr_assert(image_label_agrees(&label, &found, &error));
    found.seed = 8;
    assert_disagrees("its seed is 8 and this job's is 7");
    found.batch_size = 128;
    assert_disagrees("batch.size is 128");
    found.shares = 4;
    assert_disagrees("batch.shares is 4");
    found.shuffle = false;
    assert_disagrees("shuffle is false");
    found.drop_last = true;
    assert_disagrees("drop_last is true");
    found.model_digest += 2;
    assert_disagrees("another model");
    model->samples = 999;
    found = label_at(model, label.stamp);
    assert_disagrees("samples is 999");
}

Test(image, a_flipped_bit_in_the_label_is_damage_unless_it_names_a_later_format) {
    const char *text = image->data + IMAGE_PREFIX_BYTES;
    size_t label_end = strchr(text, '}') + 1 - image->data;
    const char *format = strstr(text, "format\":\"1") + strlen("format\":\"");
    for (size_t bit = 0; bit < 8 * label_end; bit++) {
        image->data[bit / 8] ^= 1 << bit % 8;
        bool later = *format > '1' && *format <= '9';
        cr_assert_eq(judge(), later ? IMAGE_UNKNOWN : IMAGE_DAMAGED, "bit %zu", bit);
        image->data[bit / 8] ^= 1 << bit % 8;
    }
}

Test(image, every_other_length_is_damage) {
    for (size_t bytes = 0; bytes <= image->bytes + 1; bytes++) {
        /* Just the bytes that it may look at, so that a sanitizer sees any look beyond them. */
        size_t header_bytes = image_header_bytes(image->data, bytes);
        cr_assert_leq(header_bytes, bytes);
        char *header = memcpy(allocate(header_bytes, 1), image->data, header_bytes);
        cr_assert_eq(image_read_label(header, bytes, &found, &error),
                     bytes == image->bytes ? IMAGE_SOUND : IMAGE_DAMAGED, "%zu bytes", bytes);
        if (bytes < image->bytes)
            assert_mentions(error.text, "truncated");
        free(header);
    }
}

Test(image, a_later_format_is_refused_by_name_whatever_else_it_holds) {
    use_image(image_with_header("{\"__metadata__\":{\"reknit.format\":\"3\"},\"new\":7}", 3));
    cr_assert_eq(judge(), IMAGE_UNKNOWN);
    assert_mentions(error.text, "format 3");
}

Test(image, another_programs_file_is_not_damage) {
    use_image(image_with_header("{\"__metadata__\":{\"format\":\"pt\"},"
                                "\"w\":{\"dtype\":\"I8\",\"shape\":[2],\"data_offsets\":[0,2]}}",
                                2));
    cr_assert_eq(judge(), IMAGE_UNKNOWN);
    assert_mentions(error.text, "reknit did not write");
}

Test(image, an_oversized_header_is_refused_unread) {
    uint64_t json_bytes = GIB;
    cr_assert_eq(image_header_bytes((char *)&json_bytes, 2 * GIB), sizeof json_bytes);
    cr_assert_eq(image_read_label((char *)&json_bytes, 2 * GIB, &found, &error), IMAGE_DAMAGED);
}

Test(image, only_the_models_own_tensors_are_located) {
    uint64_t offsets[6];
    model->tensors[1]->shape[0] = 5;
    model->tensors[1]->shape[1] = 3;
    cr_assert_not(locate(offsets));
    assert_mentions(error.text, "weight has another type or shape");
    model->tensors[1]->kind = KIND__METRIC;
    cr_assert_not(locate(offsets));
    assert_mentions(error.text, "tensors that the model lacks");
    model->tensors[0]->name[0] = 't';
    cr_assert_not(locate(offsets));
    assert_mentions(error.text, "lacks the tensor task");
}

Test(image, no_edit_of_the_table_places_a_tensor_outside_the_image) {
    static const char alphabet[] = "0123456789-,.[]e\" ";
    char *table = strchr(image->data + IMAGE_PREFIX_BYTES, '}');
    size_t table_bytes = strrchr(table, '}') - table;
    uint64_t seed = 1;
    size_t accepted = 0;
    for (int round = 0; round < 10000; round++) {
        char *place = table + random_below(&seed, table_bytes);
        char before[2] = {place[0], place[1]};
        for (size_t i = 0, edits = 1 + random_below(&seed, 2); i < edits; i++)
            place[i] = alphabet[random_below(&seed, sizeof alphabet - 1)];
        uint64_t offsets[6] = {0};
        if (locate(offsets)) {
            accepted++;
            for (size_t i = 0; i < model->n_tensors; i++)
                cr_assert_leq(offsets[i] + tensor_bytes(model->tensors[i]), image->bytes);
        }
        memcpy(place, before, sizeof before);
    }
    cr_assert_gt(accepted, 0);
}
