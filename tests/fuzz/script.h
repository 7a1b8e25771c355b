/* An input as a conversation: turns, each a cue followed by the bytes of a message. */
#ifndef REKNIT_FUZZ_SCRIPT_H
#define REKNIT_FUZZ_SCRIPT_H

#include "tests/fuzz/fuzz.h"

enum { SCRIPT_START_MS = 1000, SCRIPT_TAG = 7 };
#define GENERATION(number) generation_make(number, SCRIPT_TAG)

struct cue {
    uint16_t door; /* where the message comes in, or what else happens, as the target sees fit */
    uint16_t wait_ms, payload_bytes, message_bytes;
};

/* Set the first two fields, and call script_next until it is false. */
struct script {
    const uint8_t *rest;
    size_t rest_bytes;
    struct cue cue;
    const uint8_t *message;
    uint64_t now_ms;
};
bool script_next(struct script *script);

/* Lends a script's messages to `take`, which is to release them. A turn that does not decode is
 * passed over, as on a link. Every part is an allocation of its own, so ASan sees an overrun. */
void script_play(const uint8_t *bytes, size_t byte_count,
                 void (*take)(void *core, unsigned door, struct parcel *parcel, uint64_t now_ms),
                 void *core);

/* For all that a core sends. It must be a message that its receiver can decode. */
void overhear(const Message *message);
void overhear_port(void *context, const Message *message);
void overhear_route(void *context, uint64_t route, const Message *message);
void ignore_port(void *context);

/* Seeds are written a turn at a time. */
void seed_turn(unsigned door, const Message *message, size_t payload_bytes);
/* Plays the turns so far, of which the last must make the core send a message of this kind. So a
 * seed cannot fall behind the protocol and quietly stop reaching what it was written for. */
void seed_expect(Message__BodyCase kind);
void seed_finish(void);

#endif
