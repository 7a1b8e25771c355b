/* Strided tensors: their slots, their copies, and their place in the state. */
#include "common/model/strides.h"

#include <stdlib.h>
#include <xxhash.h>

#include "services/worker/state.h"
#include "tests/support/image_cases.h"
#include "tests/support/random.h"

static struct error error;
static struct device *device;
static struct queue *queue;

static void open_host(void) {
    device = device_open_host(2);
    queue = device->ops->queue_new(device, &error);
}

static void close_host(void) {
    queue->ops->free(queue);
    device->ops->close(device);
}

TestSuite(strides, .timeout = 60, .init = open_host, .fini = close_host);

#define STRIDES(...) ((int64_t[]){__VA_ARGS__})
#define SHAPE(...) TENSOR_OF("t", PARAM, F32, __VA_ARGS__)

static Tensor *with_strides(Tensor *tensor, const int64_t *given, int64_t *room) {
    tensor->strides = strides_canonical(tensor, given, room);
    tensor->n_strides = tensor->strides ? tensor->n_shape : 0;
    return tensor;
}

#define STRIDED(tensor, ...)                                                                       \
    with_strides(tensor, STRIDES(__VA_ARGS__), (int64_t[MAX_DIMENSIONS]){0})

/* ---- Slots. The numbers are PyTorch's, from its bucket views. */

static bool slot_has(const Tensor *parameter, const int64_t *wanted) {
    int64_t found[MAX_DIMENSIONS];
    strides_expand(parameter, slot_strides(parameter), found);
    return memcmp(found, wanted, parameter->n_shape * sizeof *found) == 0;
}

Test(strides, a_slot_has_the_strides_of_a_parameter_that_has_no_gaps) {
    cr_expect(slot_has(STRIDED(SHAPE(2, 3, 2, 2), 12, 1, 6, 3), STRIDES(12, 1, 6, 3)));
    cr_expect(slot_has(STRIDED(SHAPE(2, 2), 4, 1), STRIDES(2, 1)));
    cr_expect(slot_has(STRIDED(SHAPE(2, 3), 1, 3), STRIDES(3, 1)));
}

Test(strides, a_gradient_is_copied_by_logical_index) {
    const Tensor *parameter = STRIDED(SHAPE(2, 3), 1, 2);
    float slot[6];
    copy_tensor(queue, parameter, slot, slot_strides(parameter), (float[]){1, 2, 3, 4, 5, 6}, NULL);
    cr_expect_arr_eq(slot, ((float[]){1, 4, 2, 5, 3, 6}), sizeof slot);
}

Test(strides, a_gradient_may_be_expanded_or_reversed) {
    const float source[] = {1, 2, 3};
    float slot[6];
    copy_tensor(queue, SHAPE(2, 3), slot, NULL, source + 2, STRIDES(0, -1));
    cr_expect_arr_eq(slot, ((float[]){3, 2, 1, 3, 2, 1}), sizeof slot);
}

Test(strides, those_that_place_no_element_do_not_count) {
    cr_expect_eq(STRIDED(SHAPE(4, 3, 1, 1), 3, 1, 3, 3)->n_strides, 0);
    cr_expect_eq(STRIDED(SHAPE(4, 0), 1, 9)->n_strides, 0);
    cr_expect_arr_eq(STRIDED(SHAPE(2, 1, 3), 1, 7, 2)->strides,
                     STRIDED(SHAPE(2, 1, 3), 1, 2, 2)->strides, 3 * sizeof(int64_t));
}

Test(strides, elements_may_not_overlap_or_lie_out_of_reach) {
    cr_expect(strides_are_distinct(STRIDED(SHAPE(2, 3), 5, 2)));
    cr_expect_not(strides_are_distinct(STRIDED(SHAPE(2, 3), 0, 1)));
    cr_expect_not(strides_are_distinct(STRIDED(SHAPE(2, 3), 2, 1)));
    cr_expect_not(strides_are_distinct(STRIDED(SHAPE(2, 2), 1, 1)));
    cr_expect_not(strides_are_distinct(STRIDED(SHAPE(2, 3), -3, 1)));
    cr_expect_not(strides_are_distinct(STRIDED(SHAPE(3, 3), INT64_MAX, 1)));
}

/* ---- Random layouts, against a loop over every index */

/* One tensor in memory. It points into itself, so it stays where it was made. */
struct specimen {
    Tensor tensor;
    int64_t strides[MAX_DIMENSIONS], canonical[MAX_DIMENSIONS];
    char *memory;
    size_t bytes;
};

static char *random_bytes(uint64_t *random, size_t bytes) {
    uint64_t *words = allocate(divide_up(bytes, sizeof *words), sizeof *words);
    for (size_t i = 0; i < divide_up(bytes, sizeof *words); i++)
        words[i] = random_next(random);
    return (char *)words;
}

static size_t offset_of(const struct specimen *specimen, size_t index) {
    size_t place = 0;
    for (size_t i = specimen->tensor.n_shape; i-- > 0; index /= specimen->tensor.shape[i])
        place += index % specimen->tensor.shape[i] * (size_t)specimen->strides[i];
    return place * dtype_bytes(specimen->tensor.dtype);
}

static void lay_out(struct specimen *specimen, const Tensor *shape, uint64_t *random, bool gaps) {
    specimen->tensor = *shape;
    size_t order[MAX_DIMENSIONS];
    for (size_t i = 0; i < shape->n_shape; i++) {
        size_t other = random_below(random, 2) ? i : random_below(random, i + 1);
        order[i] = i;
        order[i] = order[other];
        order[other] = i;
    }
    int64_t stride = 1;
    for (size_t i = shape->n_shape; i-- > 0;) {
        stride += gaps && !random_below(random, 3);
        specimen->strides[order[i]] = stride;
        stride *= (int64_t)MAX(shape->shape[order[i]], 1);
    }
    with_strides(&specimen->tensor, specimen->strides, specimen->canonical);
    cr_assert(strides_are_distinct(&specimen->tensor));
    size_t count = tensor_elements(shape);
    specimen->bytes = count ? offset_of(specimen, count - 1) + dtype_bytes(shape->dtype) : 0;
    specimen->memory = random_bytes(random, specimen->bytes);
}

static Tensor random_shape(uint64_t *random, uint64_t *lengths) {
    Tensor tensor = *PART(Tensor, tensor, .name = "t", .kind = KIND__STATE, .shape = lengths);
    tensor.dtype = random_below(random, DTYPE_COUNT);
    tensor.n_shape = random_below(random, MAX_DIMENSIONS + 1);
    for (size_t i = 0; i < tensor.n_shape; i++)
        lengths[i] =
            random_below(random, 40) ? 1 + random_below(random, 1 + 20 / tensor.n_shape) : 0;
    return tensor;
}

static char *row_major(const struct specimen *specimen) {
    size_t unit = dtype_bytes(specimen->tensor.dtype);
    size_t count = tensor_elements(&specimen->tensor);
    char *packed = allocate(count, unit);
    for (size_t i = 0; i < count; i++)
        memcpy(packed + i * unit, specimen->memory + offset_of(specimen, i), unit);
    return packed;
}

/* A copy of its memory, with this range of its row-major form replaced. */
static char *overwritten(const struct specimen *specimen, const char *part, size_t offset,
                         size_t bytes) {
    size_t unit = dtype_bytes(specimen->tensor.dtype);
    char *memory = memcpy(allocate(specimen->bytes, 1), specimen->memory, specimen->bytes);
    for (size_t byte = offset; byte < offset + bytes; byte++)
        memory[offset_of(specimen, byte / unit) + byte % unit] = part[byte - offset];
    return memory;
}

Test(strides, any_layout_is_copied_to_any_other) {
    for (uint64_t seed = 0; seed < 3000; seed++) {
        uint64_t random = seed, lengths[MAX_DIMENSIONS];
        const Tensor shape = random_shape(&random, lengths);
        struct specimen from, to;
        lay_out(&from, &shape, &random, true);
        lay_out(&to, &shape, &random, false);
        copy_tensor(queue, &shape, to.memory, slot_strides(&to.tensor), from.memory, from.strides);
        char *wanted = row_major(&from), *found = row_major(&to);
        cr_assert(!memcmp(found, wanted, tensor_bytes(&shape)), "seed %d", (int)seed);
        free(wanted), free(found), free(from.memory), free(to.memory);
    }
}

Test(strides, any_range_of_bytes_is_packed_and_unpacked_at_any_address) {
    for (uint64_t seed = 0; seed < 3000; seed++) {
        uint64_t random = seed, lengths[MAX_DIMENSIONS];
        const Tensor shape = random_shape(&random, lengths);
        struct specimen specimen;
        lay_out(&specimen, &shape, &random, true);
        size_t grain = seed % 2 ? 1 : dtype_bytes(shape.dtype);
        size_t grains = tensor_bytes(&shape) / grain;
        size_t offset = grain * random_below(&random, grains + 1);
        size_t bytes = grain * random_below(&random, grains - offset / grain + 1);
        size_t margin = 8 + grain * random_below(&random, 8);

        char *whole = row_major(&specimen);
        char *found = random_bytes(&random, bytes + 2 * margin);
        char *wanted = memcpy(allocate(bytes + 2 * margin, 1), found, bytes + 2 * margin);
        memcpy(wanted + margin, whole + offset, bytes);
        pack_tensor(queue, &specimen.tensor, found + margin, specimen.memory, offset, bytes);
        cr_assert(!memcmp(found, wanted, bytes + 2 * margin), "packing, seed %d", (int)seed);
        free(whole), free(found), free(wanted);

        char *part = random_bytes(&random, margin + bytes);
        wanted = overwritten(&specimen, part + margin, offset, bytes);
        unpack_tensor(queue, &specimen.tensor, specimen.memory, part + margin, offset, bytes);
        cr_assert(!memcmp(specimen.memory, wanted, specimen.bytes), "seed %d", (int)seed);
        free(part), free(wanted), free(specimen.memory);
    }
}

/* ---- The state */

enum { TENSORS = 5 };

struct replica {
    struct specimen specimens[TENSORS];
    Tensor *tensors[TENSORS];
    void *data[TENSORS];
    Model model;
    struct state *state;
};

static void replica_init(struct replica *replica, const Tensor *shapes, uint64_t *random) {
    for (size_t i = 0; i < TENSORS; i++) {
        lay_out(&replica->specimens[i], &shapes[i], random, true);
        replica->tensors[i] = &replica->specimens[i].tensor;
        replica->data[i] = replica->specimens[i].memory;
    }
    replica->model = *PART(Model, model, .tensors = replica->tensors, .n_tensors = TENSORS);
    replica->state = state_new(&replica->model, replica->data, device, queue, &error);
    cr_assert_not_null(replica->state, "%s", error.text);
}

static void replica_release(struct replica *replica) {
    state_free(replica->state);
    for (size_t i = 0; i < TENSORS; i++)
        free(replica->data[i]);
}

static void check_hashes(struct replica *replica, char *const *packed, uint64_t *random) {
    size_t total = model_state_bytes(&replica->model);
    struct state_range range = {.model = &replica->model};
    range.offset = random_below(random, total / 4 + 1);
    range.bytes = total - range.offset - random_below(random, total / 4 + 1);
    uint64_t hashes[TENSORS];
    size_t count = 0, checked = 0;
    cr_assert(state_hash(replica->state, range.offset, range.bytes, hashes, &count, &error));
    while (state_range_next(&range))
        cr_assert_eq(hashes[checked++],
                     XXH3_64bits(packed[range.tensor] + range.piece_offset, range.piece_bytes));
    cr_assert_eq(checked, count);
}

/* The joiner has other strides than the donor, as when a checkpoint is resumed channels-last. */
static void check_state(Tensor *shapes, uint64_t *random) {
    static char *const names[TENSORS] = {"a", "b", "c", "d", "e"};
    for (size_t i = 0; i < TENSORS; i++)
        shapes[i].name = names[i];
    struct replica donor, joiner;
    replica_init(&donor, shapes, random);
    replica_init(&joiner, shapes, random);
    struct image_label label = label_at(&donor.model, stamp_at(1, 1));
    struct block *image = state_export(donor.state, &label, NULL, &error);
    uint64_t offsets[TENSORS];
    cr_assert(image &&
              image_locate(image->data, image->bytes, &donor.model, &label, offsets, &error));

    char *packed[TENSORS], *wanted[TENSORS];
    for (size_t i = 0; i < TENSORS; i++) {
        packed[i] = row_major(&donor.specimens[i]);
        cr_assert(!memcmp(image->data + offsets[i], packed[i], tensor_bytes(&shapes[i])));
        wanted[i] = overwritten(&joiner.specimens[i], packed[i], 0, tensor_bytes(&shapes[i]));
    }
    label = label_at(&joiner.model, stamp_at(1, 1));
    cr_assert(state_verify(joiner.state, image, &label, NULL, &error), "%s", error.text);
    cr_assert(state_import(joiner.state, image, &error));
    check_hashes(&donor, packed, random);
    check_hashes(&joiner, packed, random);
    for (size_t i = 0; i < TENSORS; i++) {
        cr_assert(!memcmp(joiner.data[i], wanted[i], joiner.specimens[i].bytes));
        free(packed[i]), free(wanted[i]);
    }

    struct block *again = state_export(joiner.state, &label, NULL, &error);
    cr_assert(again && !memcmp(again->data, image->data, image->bytes), "its digest included");
    block_drop(again), block_drop(image);
    replica_release(&donor), replica_release(&joiner);
}

Test(strides, images_and_hashes_are_row_major_whatever_the_strides) {
    for (uint64_t seed = 0; seed < 40; seed++) {
        uint64_t random = seed, lengths[TENSORS][MAX_DIMENSIONS];
        Tensor shapes[TENSORS];
        for (size_t i = 0; i < TENSORS; i++)
            shapes[i] = random_shape(&random, lengths[i]);
        check_state(shapes, &random);
    }
}

Test(strides, a_tensor_may_straddle_two_loads_in_the_middle_of_an_element) {
    Tensor shapes[TENSORS] = {*TENSOR_OF("", STATE, BOOL, 3), *TENSOR_OF("", STATE, U8, 2, 5),
                              *TENSOR_OF("", PARAM, F64, 11, 317, 307), *SCALAR_OF("", BUFFER, I64),
                              *TENSOR_OF("", PARAM, F16, 3, 7)};
    check_state(shapes, &(uint64_t){1});
}
