/* Whatever decodes can be copied, and takes memory in proportion to its bytes. */
#include <stdlib.h>
#include <string.h>

#include "tests/fuzz/fuzz.h"

/* An unknown field of two bytes costs a scan record, a struct and a padded copy, pages double, and
 * a message of another version is decoded twice. */
enum { MAX_GROWTH = 256 };

static uint8_t *packed(const Message *message) {
    uint8_t *bytes = allocate(message__get_packed_size(message), 1);
    message__pack(message, bytes);
    return bytes;
}

static void check_copy(const Message *message) {
    Message *copy = wire_copy(message);
    size_t byte_count = message__get_packed_size(message);
    uint8_t *ours = packed(message), *theirs = packed(copy);
    assert(message__get_packed_size(copy) == byte_count && !memcmp(ours, theirs, byte_count));
    free(ours);
    free(theirs);
    wire_free(copy);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t byte_count) {
    struct decoder decoder = {0};
    bool decodes = wire_decode(&decoder, bytes, byte_count);
    assert(decoder.total <= 4 * KIB + MAX_GROWTH * byte_count);
    /* The second time it reuses the memory of the first. */
    const Message *message = wire_decode(&decoder, bytes, byte_count);
    assert(decodes == (message != NULL));
    if (message) {
        assert((message->version == WIRE_VERSION) ==
               (message->body_case != MESSAGE__BODY__NOT_SET));
        check_copy(message);
    }
    decoder_release(&decoder);
    return 0;
}

static void add_message(const Message *message) {
    uint8_t *bytes = packed(message);
    add_seed(bytes, message__get_packed_size(message));
    free(bytes);
}

void make_seeds(void) {
    Attach *attach = PART(Attach, attach, .name = "worker", .model = toy_model(), .gpu = "");
    add_message(WIRE(ATTACH, attach, attach, 1, 2));
    add_message(WIRE(FETCH, fetch, SIGNAL_PART, 1, 2));
    Sum *sum = PART(Sum, sum, .weight = 2, .present = {2, (uint8_t[]){1, 0}});
    add_message(WIRE(SUM, sum, sum, 1, 2));
    Audit *audit = PART(Audit, audit, .n_hashes = 2, .hashes = (uint64_t[]){3, 4});
    Message *newer = WIRE(AUDIT, audit, audit, 1, 2);
    add_message(newer);
    newer->version++;
    add_message(newer);
}
