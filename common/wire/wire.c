#include "common/wire/wire.h"

#include <stdalign.h>
#include <stdlib.h>

struct decoder_page {
    struct decoder_page *older;
    size_t bytes;
    alignas(max_align_t) char data[];
};

static bool add_page(struct decoder *decoder, size_t bytes) {
    struct decoder_page *page = malloc(sizeof *page + bytes);
    if (!page)
        return false;
    *page = (struct decoder_page){.older = decoder->pages, .bytes = bytes};
    decoder->pages = page;
    decoder->used = 0;
    decoder->total += bytes;
    return true;
}

static void *take(void *context, size_t bytes) {
    struct decoder *decoder = context;
    bytes = round_up(bytes, alignof(max_align_t));
    bool fits = decoder->pages && decoder->used + bytes <= decoder->pages->bytes;
    if (!fits && !add_page(decoder, MAX(MAX(bytes, decoder->total), KIB)))
        return NULL;
    decoder->used += bytes;
    return decoder->pages->data + decoder->used - bytes;
}

static void keep(void *context, void *memory) {
    (void)context;
    (void)memory;
}

void decoder_release(struct decoder *decoder) {
    while (decoder->pages) {
        struct decoder_page *older = decoder->pages->older;
        free(decoder->pages);
        decoder->pages = older;
    }
    *decoder = (struct decoder){0};
}

/* Several pages become one that is large enough for them all. */
static void rewind_decoder(struct decoder *decoder) {
    if (decoder->pages && decoder->pages->older) {
        size_t total = decoder->total;
        decoder_release(decoder);
        add_page(decoder, total);
    }
    decoder->used = 0;
}

/* protobuf-c lets field number 0 in when its tag is padded, but not as it would write the tag
 * itself. A message that has one could be neither copied nor passed on. */
static bool has_field_zero(const ProtobufCMessage *part) {
    for (size_t i = 0; i < part->n_unknown_fields; i++)
        if (!part->unknown_fields[i].tag)
            return true;
    for (size_t i = 0; i < part->descriptor->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &part->descriptor->fields[i];
        const void *quantifier = (const char *)part + field->quantifier_offset;
        const void *member = (const char *)part + field->offset;
        bool is_absent = field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF &&
                         *(const uint32_t *)quantifier != field->id;
        if (field->type != PROTOBUF_C_TYPE_MESSAGE || is_absent)
            continue;
        bool is_list = field->label == PROTOBUF_C_LABEL_REPEATED;
        ProtobufCMessage *const *items = is_list ? *(void *const *)member : member;
        for (size_t j = 0; j < (is_list ? *(const size_t *)quantifier : 1); j++)
            if (items[j] && has_field_zero(items[j]))
                return true;
    }
    return false;
}

Message *wire_decode(struct decoder *decoder, const void *bytes, size_t byte_count) {
    if (byte_count > WIRE_MAX_BYTES)
        return NULL;
    rewind_decoder(decoder);
    ProtobufCAllocator allocator = {take, keep, decoder};
    Message *message = message__unpack(&allocator, byte_count, bytes);
    if (message && message->version == WIRE_VERSION)
        return message->body_case && !has_field_zero(&message->base) ? message : NULL;

    Envelope *envelope = envelope__unpack(&allocator, byte_count, bytes);
    if (!envelope || envelope->version == WIRE_VERSION)
        return NULL;
    message = take(decoder, sizeof *message);
    if (message)
        *message = *PART(Message, message, .version = envelope->version, .job = envelope->job);
    return message;
}

void wire_describe_library_mismatch(uint32_t library_version, uint32_t reducer_version,
                                    struct error *error) {
    error_set(error,
              "the trainer's libreknit has wire version %u, but `reknit run` has version %u. "
              "Both must come from one release: check `ldd` of the trainer, or the Python "
              "package's version",
              library_version, reducer_version);
}

void *wire_copy(const void *part) {
    const ProtobufCMessage *original = part;
    size_t byte_count = protobuf_c_message_get_packed_size(original);
    uint8_t *bytes = allocate(byte_count, 1);
    protobuf_c_message_pack(original, bytes);
    void *copy = protobuf_c_message_unpack(original->descriptor, NULL, byte_count, bytes);
    free(bytes);
    if (!copy)
        abort();
    return copy;
}

void wire_free(void *part) {
    protobuf_c_message_free_unpacked(part, NULL);
}
