#include "tests/fuzz/script.h"

#include <stdlib.h>
#include <string.h>

enum { PAYLOAD_FILLER = 0x3c }; /* makes a small number in every float type */

static uint64_t kinds_heard; /* a bit for each, since the latest turn began */
static uint8_t seed[16 * KIB];
static size_t seed_bytes;

bool script_next(struct script *script) {
    struct cue *cue = &script->cue;
    if (script->rest_bytes < sizeof *cue)
        return false;
    memcpy(cue, script->rest, sizeof *cue);
    cue->message_bytes = MIN(cue->message_bytes, script->rest_bytes - sizeof *cue);
    script->message = script->rest + sizeof *cue;
    script->rest = script->message + cue->message_bytes;
    script->rest_bytes -= sizeof *cue + cue->message_bytes;
    script->now_ms += cue->wait_ms;
    return true;
}

static void release(struct parcel *parcel) {
    wire_free(parcel->message);
    free(parcel);
}

static struct parcel *parcel_of(const Message *message, size_t payload_bytes) {
    struct parcel *parcel = allocate(1, sizeof *parcel + 1 + payload_bytes);
    char *odd_address = (char *)(parcel + 1) + 1;
    memset(odd_address, PAYLOAD_FILLER, payload_bytes);
    *parcel = (struct parcel){wire_copy(message), payload_bytes ? odd_address : NULL, payload_bytes,
                              release, NULL};
    return parcel;
}

void script_play(const uint8_t *bytes, size_t byte_count,
                 void (*take)(void *core, unsigned door, struct parcel *parcel, uint64_t now_ms),
                 void *core) {
    struct decoder decoder = {0};
    struct script script = {.rest = bytes, .rest_bytes = byte_count, .now_ms = SCRIPT_START_MS};
    while (script_next(&script)) {
        const Message *message = wire_decode(&decoder, script.message, script.cue.message_bytes);
        kinds_heard = 0;
        if (message)
            take(core, script.cue.door, parcel_of(message, script.cue.payload_bytes),
                 script.now_ms);
    }
    decoder_release(&decoder);
}

void overhear(const Message *message) {
    wire_free(wire_copy(message));
    kinds_heard |= UINT64_C(1) << message->body_case;
}

void overhear_port(void *context, const Message *message) {
    (void)context;
    overhear(message);
}

void overhear_route(void *context, uint64_t route, const Message *message) {
    (void)context, (void)route;
    overhear(message);
}

void ignore_port(void *context) {
    (void)context;
}

void seed_turn(unsigned door, const Message *message, size_t payload_bytes) {
    const struct cue cue = {door, 1, payload_bytes, message__get_packed_size(message)};
    assert(seed_bytes + sizeof cue + cue.message_bytes <= sizeof seed);
    message__pack(message, mempcpy(seed + seed_bytes, &cue, sizeof cue));
    seed_bytes += sizeof cue + cue.message_bytes;
}

void seed_expect(Message__BodyCase kind) {
    LLVMFuzzerTestOneInput(seed, seed_bytes);
    assert(kinds_heard >> kind & 1);
}

void seed_finish(void) {
    add_seed(seed, seed_bytes);
    seed_bytes = 0;
}
