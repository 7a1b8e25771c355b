/* Messages as bytes and back, and the values that every message is filtered by. */
#ifndef REKNIT_WIRE_WIRE_H
#define REKNIT_WIRE_WIRE_H

#include <stdbool.h>
#include <stdint.h>

#include "common/base/basics.h"
#include "common/base/error.h"
#include "wire.pb-c.h"

enum { WIRE_VERSION = 4 };
#define WIRE_MAX_BYTES GIB

/* A message with the given body, as a compound literal. Whoever carries it fills in the job. */
#define WIRE(CASE, field, body, generation_, step_)                                                \
    (&(Message){.base = PROTOBUF_C_MESSAGE_INIT(&message__descriptor),                             \
                .version = WIRE_VERSION,                                                           \
                .generation = (generation_),                                                       \
                .step = (step_),                                                                   \
                .body_case = MESSAGE__BODY_##CASE,                                                 \
                .field = (body)})

/* Any part of a message, as a compound literal: PART(Offer, offer, .buckets = 3). */
#define PART(Type, type, ...)                                                                      \
    (&(Type){.base = PROTOBUF_C_MESSAGE_INIT(&type##__descriptor), __VA_ARGS__})
#define SIGNAL_PART (&(Signal){.base = PROTOBUF_C_MESSAGE_INIT(&signal__descriptor)})

/* Memory for one decoded message at a time. It keeps what it grew to, so steady use never
 * allocates. Zeroed, it is ready. */
struct decoder {
    struct decoder_page *pages;
    size_t used, total;
};

/* NULL if the bytes are no well-formed message with a body. The result lasts until the next call.
 * A message of another version decodes to its envelope alone. */
Message *wire_decode(struct decoder *decoder, const void *bytes, size_t byte_count);
void decoder_release(struct decoder *decoder);

/* Explains that a worker's libreknit and its reducer have different wire versions. */
void wire_describe_library_mismatch(uint32_t library_version, uint32_t reducer_version,
                                    struct error *error);

/* A deep copy of any part of a message, to be freed with wire_free, which accepts NULL. */
void *wire_copy(const void *part);
void wire_free(void *part);

/* A received message and the tensor bytes that came with it. Its holder must release it. */
struct parcel {
    Message *message;
    const void *payload; /* not aligned */
    size_t payload_bytes;
    void (*release)(struct parcel *);
    struct parcel *next; /* for the holder's use */
};

static inline void parcels_release(struct parcel *first) {
    for (struct parcel *next; first; first = next) {
        next = first->next;
        first->release(first);
    }
}

static inline uint64_t generation_number(uint64_t generation) {
    return generation >> 32;
}

static inline uint64_t generation_make(uint64_t number, uint32_t tag) {
    return number << 32 | tag;
}

struct stamp {
    uint64_t generation, step;
};

static inline struct stamp stamp_of(const Stamp *wire) {
    return (struct stamp){wire->generation, wire->step};
}

#define STAMP_PART(value) PART(Stamp, stamp, .generation = (value).generation, .step = (value).step)

static inline bool stamp_equal(struct stamp a, struct stamp b) {
    return a.generation == b.generation && a.step == b.step;
}

/* By generation first: a job that fell back to a checkpoint has abandoned the later steps. */
static inline bool stamp_before(struct stamp a, struct stamp b) {
    return a.generation != b.generation ? a.generation < b.generation : a.step < b.step;
}

#endif
