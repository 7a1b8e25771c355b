#include <criterion/criterion.h>
#include <string.h>

#include "common/wire/wire.h"
#include "tests/support/random.h"

enum { TENSORS = 500 };

static struct decoder decoder;
static uint8_t bytes[64 * KIB];

static void stop(void) {
    decoder_release(&decoder);
}

TestSuite(wire, .timeout = 30, .fini = stop);

/* Many small parts, so that decoding it takes several pages. */
static size_t pack_attach(size_t tensor_count) {
    uint64_t shape[] = {3, 1ULL << 40};
    Tensor *tensors[TENSORS];
    Tensor *tensor = PART(Tensor, tensor, .name = "weight", .n_shape = 2, .shape = shape);
    for (size_t i = 0; i < tensor_count; i++)
        tensors[i] = tensor;
    Model *model = PART(Model, model, .n_tensors = tensor_count, .tensors = tensors);
    Attach *attach = PART(Attach, attach, .id = 5, .name = "w0", .model = model, .gpu = "");
    return message__pack(WIRE(ATTACH, attach, attach, generation_make(2, 9), 77), bytes);
}

static void assert_is_attach(const Message *message, size_t tensor_count) {
    cr_assert_not_null(message);
    cr_assert_eq(message->body_case, MESSAGE__BODY_ATTACH);
    cr_assert(generation_number(message->generation) == 2 && message->step == 77);
    cr_assert_eq(message->attach->model->n_tensors, tensor_count);
    for (size_t i = 0; i < tensor_count; i++) {
        cr_assert_str_eq(message->attach->model->tensors[i]->name, "weight");
        cr_assert_eq(message->attach->model->tensors[i]->shape[1], 1ULL << 40);
    }
}

Test(wire, a_decoder_stops_growing) {
    for (int i = 0; i < 2; i++)
        assert_is_attach(wire_decode(&decoder, bytes, pack_attach(TENSORS)), TENSORS);
    const struct decoder settled = decoder;
    for (size_t count = 0; count <= TENSORS; count += 50) {
        assert_is_attach(wire_decode(&decoder, bytes, pack_attach(count)), count);
        cr_assert(decoder.pages == settled.pages && decoder.total == settled.total);
    }
}

Test(wire, a_copy_owes_nothing_to_its_original) {
    Message *copy = wire_copy(wire_decode(&decoder, bytes, pack_attach(3)));
    decoder_release(&decoder);
    memset(bytes, 0, sizeof bytes);
    assert_is_attach(copy, 3);
    wire_free(copy);
    wire_free(NULL);
}

Test(wire, no_truncation_is_a_message) {
    size_t whole = pack_attach(3);
    for (size_t count = 0; count < whole; count++)
        cr_assert_null(wire_decode(&decoder, bytes, count), "%zu of %zu bytes", count, whole);
    cr_assert_null(wire_decode(&decoder, bytes, WIRE_MAX_BYTES + 1));
}

Test(wire, another_version_is_only_an_envelope) {
    Message *whole = WIRE(FETCH, fetch, SIGNAL_PART, 1, 2);
    whole->version = WIRE_VERSION + 1;
    whole->job = 42;
    const ProtobufCMessage *forms[] = {
        &whole->base, &PART(Envelope, envelope, .version = WIRE_VERSION + 1, .job = 42)->base};
    for (size_t i = 0; i < COUNT_OF(forms); i++) {
        Message *message = wire_decode(&decoder, bytes, protobuf_c_message_pack(forms[i], bytes));
        cr_assert_not_null(message);
        cr_assert(message->version == WIRE_VERSION + 1 && message->job == 42);
        cr_assert_eq(message->body_case, MESSAGE__BODY__NOT_SET);
    }
}

Test(wire, damaged_bytes_are_refused_or_well_formed) {
    uint64_t seed = 1;
    size_t refused = 0, accepted = 0;
    for (int round = 0; round < 20000; round++) {
        size_t count = pack_attach(2);
        for (uint64_t flips = 1 + random_below(&seed, 3); flips; flips--)
            bytes[random_below(&seed, count)] = (uint8_t)random_next(&seed);
        Message *message = wire_decode(&decoder, bytes, count);
        refused += !message;
        if (message && message->version == WIRE_VERSION) {
            accepted++;
            if (!protobuf_c_message_check(&message->base) || !message->body_case)
                cr_assert_fail("round %d", round);
        }
    }
    cr_assert(refused && accepted);
}

Test(wire, stamps_compare_by_generation_first) {
    const struct stamp abandoned = {generation_make(1, UINT32_MAX), 90};
    const struct stamp resumed = {generation_make(2, 0), 50};
    const struct stamp next = {resumed.generation, 51};
    cr_assert(stamp_before(abandoned, resumed) && stamp_before(resumed, next));
    cr_assert_not(stamp_before(resumed, abandoned) || stamp_before(next, next));
    cr_assert(stamp_equal(stamp_of(STAMP_PART(next)), next) && !stamp_equal(resumed, next));
}
