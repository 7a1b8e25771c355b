#include "services/worker/state.h"

#include <sys/mman.h>
#include <xxhash.h>

#include "tests/support/image_cases.h"
#include "tests/support/random.h"
#include "tests/support/scratch.h"

/* ---- A replica keeps its tensors in host memory, or on a mock GPU. The GPU's addresses fault when
 * touched, and its copies run only at a wait, only to or from pinned memory. */

struct copy {
    char *to;
    const char *from;
    size_t bytes;
};

struct replica {
    struct device device;
    struct queue queue;
    char *memory, *addresses; /* the same on the host */
    size_t bytes;
    void **data;
    struct state *state;

    char *pinned;
    size_t pinned_bytes;
    struct copy *copies;
    size_t copy_count, copy_capacity, waits;
    bool broken;
};

static struct error error;

static struct replica *replica_of(struct queue *queue) {
    return (struct replica *)((char *)queue - offsetof(struct replica, queue));
}

static bool mock_pin(struct device *device, void *data, size_t bytes, struct error *cause) {
    struct replica *replica = (struct replica *)device;
    if (replica->broken)
        return fail(cause, "the GPU fell off the bus");
    replica->pinned = data;
    replica->pinned_bytes = bytes;
    return true;
}

static void mock_unpin(struct device *device, void *data) {
    struct replica *replica = (struct replica *)device;
    cr_assert_eq(data, replica->pinned);
    replica->pinned = NULL;
}

static char *resolve(const struct replica *replica, const char *address, size_t bytes) {
    uintptr_t offset = (uintptr_t)address - (uintptr_t)replica->addresses;
    if (offset < replica->bytes && offset + bytes <= replica->bytes)
        return replica->memory + offset;
    offset = (uintptr_t)address - (uintptr_t)replica->pinned;
    if (offset >= replica->pinned_bytes || offset + bytes > replica->pinned_bytes)
        cr_assert_fail("a copy uses memory that is neither the GPU's nor pinned");
    return replica->pinned + offset;
}

static void mock_copy(struct queue *queue, void *to, const void *from, size_t bytes) {
    struct replica *replica = replica_of(queue);
    replica->copies = reserve(replica->copies, &replica->copy_capacity, replica->copy_count + 1,
                              sizeof *replica->copies);
    replica->copies[replica->copy_count++] =
        (struct copy){resolve(replica, to, bytes), resolve(replica, from, bytes), bytes};
}

static bool mock_wait(struct queue *queue, struct error *cause) {
    struct replica *replica = replica_of(queue);
    replica->waits++;
    while (replica->copy_count) {
        struct copy copy = replica->copies[--replica->copy_count];
        memcpy(copy.to, copy.from, copy.bytes);
    }
    return !replica->broken || fail(cause, "the GPU fell off the bus");
}

enum place { HOST = -1, GPU = 0 };

/* Its memory is the state's bytes in declared order, drawn from the seed. */
static struct replica *replica_new(const Model *model, enum place place, uint64_t seed) {
    static const struct device_ops device_ops = {.pin = mock_pin, .unpin = mock_unpin};
    static const struct queue_ops queue_ops = {.copy = mock_copy, .wait = mock_wait};
    struct replica *replica = allocate(1, sizeof *replica);
    replica->device = (struct device){.ops = &device_ops, .index = place};
    replica->queue.ops = &queue_ops;
    replica->bytes = model_state_bytes(model);
    uint64_t *words = allocate(divide_up(replica->bytes, sizeof *words), sizeof *words);
    for (size_t i = 0; i < divide_up(replica->bytes, sizeof *words); i++)
        words[i] = random_next(&seed);
    replica->addresses = replica->memory = (char *)words;
    if (place == GPU)
        replica->addresses = mmap(NULL, replica->bytes, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
    replica->data = allocate(model->n_tensors, sizeof *replica->data);
    for (size_t i = 0, offset = 0; i < model->n_tensors; i++) {
        size_t bytes = tensor_is_state(model->tensors[i]) ? tensor_bytes(model->tensors[i]) : 0;
        replica->data[i] = bytes ? replica->addresses + offset : NULL;
        offset += bytes;
    }
    replica->state = state_new(model, replica->data, &replica->device, &replica->queue, &error);
    cr_assert_not_null(replica->state, "%s", error.text);
    return replica;
}

static void replica_free(struct replica *replica) {
    state_free(replica->state);
    cr_assert_null(replica->pinned);
    cr_assert_eq(replica->copy_count, 0);
    if (replica->addresses != replica->memory)
        munmap(replica->addresses, replica->bytes);
    free(replica->memory);
    free(replica->data);
    free(replica->copies);
    free(replica);
}

/* ---- Cases */

/* Small tensors of every type, and in their midst one of `large_bytes`. */
static Model *random_model(uint64_t seed, size_t count, size_t large_bytes) {
    Model built =
        *PART(Model, model, .n_tensors = count, .tensors = allocate(count, sizeof(Tensor *)));
    for (size_t i = 0; i < count; i++) {
        char name[32];
        snprintf(name, sizeof name, "layer.%zu", i);
        Tensor *small = TENSOR_OF(name, STATE, F32, random_below(&seed, 9), random_below(&seed, 9));
        small->dtype = random_below(&seed, DTYPE_COUNT);
        small->n_shape = random_below(&seed, 3);
        built.tensors[i] =
            wire_copy(i == count / 2 ? TENSOR_OF(name, PARAM, F16, large_bytes / 2) : small);
    }
    Model *model = wire_copy(&built);
    for (size_t i = 0; i < count; i++)
        wire_free(built.tensors[i]);
    free(built.tensors);
    cr_assert(model_check(model, &error), "%s", error.text);
    return model;
}

static struct block *export(const struct replica *replica, const struct image_label *label) {
    struct block *image = state_export(replica->state, label, NULL, &error);
    cr_assert_not_null(image, "%s", error.text);
    return image;
}

static void assert_digest_is_an_audits(const Model *model, const struct replica *replica,
                                       const struct block *image) {
    uint64_t *hashes = allocate(model->n_tensors, sizeof *hashes);
    size_t count = 0;
    cr_assert(state_hash(replica->state, 0, UINT64_MAX, hashes, &count, &error));
    char digest[DIGEST_TEXT_BYTES];
    state_digest(model, hashes, count, digest);
    struct image_label found;
    cr_assert_eq(image_read_label(image->data, image->bytes, &found, &error), IMAGE_SOUND);
    cr_assert_str_eq(found.digest, digest);
    free(hashes);
}

static void assert_state_travels(Model *model, enum place from, enum place to) {
    struct image_label label = label_at(model, stamp_at(2, 50));
    struct replica *donor = replica_new(model, from, 1);
    struct replica *joiner = replica_new(model, to, 2);
    struct block *image = export(donor, &label);
    cr_assert(state_verify(joiner->state, image, &label, NULL, &error), "%s", error.text);
    cr_assert_neq(memcmp(donor->memory, joiner->memory, donor->bytes), 0);
    cr_assert(state_import(joiner->state, image, &error), "%s", error.text);
    cr_assert_eq(memcmp(donor->memory, joiner->memory, donor->bytes), 0);
    assert_digest_is_an_audits(model, joiner, image);

    struct block *again = export(joiner, &label);
    cr_assert(again->bytes == image->bytes && !memcmp(again->data, image->data, image->bytes));
    block_drop(again);
    block_drop(image);
    replica_free(donor);
    replica_free(joiner);
    wire_free(model);
}

TestSuite(state, .timeout = 60);

Test(state, awkward_tensors_travel_between_any_two_places) {
    for (enum place from = HOST; from <= GPU; from++)
        for (enum place to = HOST; to <= GPU; to++)
            assert_state_travels(awkward_model(), from, to);
}

Test(state, tensors_that_outgrow_the_staging_block_travel) {
    assert_state_travels(random_model(1, 200, 17 * MIB + 6), HOST, GPU);
    assert_state_travels(random_model(2, 1, 8 * MIB), GPU, HOST);
}

Test(state, a_tensor_may_end_just_where_a_load_does) {
    Tensor *tensors[] = {TENSOR_OF("first", PARAM, F32, 2 * MIB), TENSOR_OF("next", STATE, U8, 5)};
    assert_state_travels(wire_copy(PART(Model, model, .tensors = tensors, .n_tensors = 2)), GPU,
                         GPU);
}

Test(state, many_small_tensors_share_one_wait) {
    Model *model = random_model(3, 10000, 64);
    struct image_label label = label_at(model, stamp_at(1, 1));
    struct replica *replica = replica_new(model, GPU, 1);
    struct block *image = export(replica, &label);
    cr_assert_eq(replica->waits, 1);
    cr_assert(state_verify(replica->state, image, &label, NULL, &error));
    cr_assert(state_import(replica->state, image, &error));
    cr_assert_eq(replica->waits, 2);
    block_drop(image);
    replica_free(replica);
    wire_free(model);
}

static void assert_range_hashes(const Model *model, const struct replica *replica, uint64_t offset,
                                uint64_t bytes) {
    uint64_t *hashes = allocate(model->n_tensors, sizeof *hashes);
    size_t count = 0;
    cr_assert(state_hash(replica->state, offset, bytes, hashes, &count, &error));
    struct state_range range = {.model = model, .offset = offset, .bytes = bytes};
    size_t piece = 0;
    for (; state_range_next(&range); offset += range.piece_bytes)
        cr_assert_eq(hashes[piece++], XXH3_64bits(replica->memory + offset, range.piece_bytes));
    cr_assert_eq(count, piece);
    free(hashes);
}

Test(state, any_range_hashes_as_its_bytes_do) {
    Model *model = random_model(4, 40, 300);
    uint64_t seed = 5;
    for (enum place place = HOST; place <= GPU; place++) {
        struct replica *replica = replica_new(model, place, 1);
        for (int round = 0; round < 100; round++) {
            uint64_t offset = random_below(&seed, replica->bytes + 50);
            assert_range_hashes(model, replica, offset, random_below(&seed, replica->bytes));
        }
        assert_range_hashes(model, replica, 5, 0);
        replica_free(replica);
    }
    wire_free(model);
}

Test(state, no_flipped_bit_of_an_image_passes) {
    Model *model = awkward_model();
    struct image_label label = label_at(model, stamp_at(2, 50));
    struct replica *replica = replica_new(model, HOST, 1);
    struct block *image = export(replica, &label);
    for (size_t bit = 0; bit < 8 * image->bytes; bit++) {
        image->data[bit / 8] ^= 1 << bit % 8;
        if (state_verify(replica->state, image, &label, NULL, &error))
            cr_assert_fail("bit %zu went unseen", bit);
        image->data[bit / 8] ^= 1 << bit % 8;
    }
    assert_mentions(error.text, "do not match its digest");
    cr_assert(state_verify(replica->state, image, &label, NULL, &error));
    block_drop(image);
    replica_free(replica);
    wire_free(model);
}

Test(state, an_image_of_another_stamp_or_job_is_refused) {
    Model *model = awkward_model();
    struct image_label label = label_at(model, stamp_at(2, 50));
    struct replica *replica = replica_new(model, HOST, 1);
    struct block *image = export(replica, &label);
    label.stamp = stamp_at(3, 50);
    cr_assert_not(state_verify(replica->state, image, &label, NULL, &error));
    assert_mentions(error.text, "holds step 50 of generation 2");
    label = label_at(model, stamp_at(2, 50));
    label.seed++;
    cr_assert_not(state_verify(replica->state, image, &label, NULL, &error));
    assert_mentions(error.text, "seed");
    block_drop(image);
    replica_free(replica);
    wire_free(model);
}

Test(state, a_failing_gpu_fails_every_call_that_needs_it) {
    Model *model = awkward_model();
    struct image_label label = label_at(model, stamp_at(2, 50));
    struct replica *replica = replica_new(model, GPU, 1);
    struct block *image = export(replica, &label);
    replica->broken = true;
    uint64_t hashes[6];
    size_t count = 0;
    cr_assert_not(state_hash(replica->state, 0, UINT64_MAX, hashes, &count, &error));
    cr_assert_null(state_export(replica->state, &label, NULL, &error));
    cr_assert(state_verify(replica->state, image, &label, NULL, &error));
    cr_assert_not(state_import(replica->state, image, &error));
    cr_assert_null(state_new(model, replica->data, &replica->device, &replica->queue, &error));
    assert_mentions(error.text, "fell off the bus");
    block_drop(image);
    replica_free(replica);
    wire_free(model);
}
