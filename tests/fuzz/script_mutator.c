/* Changes one turn of a script. Mostly that is one field of its message, so that it still decodes
 * and gets as far as the core. */
#include <math.h>
#include <string.h>

#include "tests/fuzz/script.h"
#include "tests/support/random.h"

enum { MAX_LIST_ITEMS = 300, MAX_TEXT_BYTES = 2048, MAX_TURNS = 256 };

static uint64_t random_state;

static uint64_t draw(uint64_t bound) {
    return random_below(&random_state, bound);
}

static uint64_t other_number(uint64_t number) {
    const uint64_t choices[] = {draw(4),
                                draw(16),
                                number + 1,
                                number - 1,
                                number + (UINT64_C(1) << 32), /* the next generation */
                                number ^ UINT64_C(1) << draw(64),
                                UINT64_MAX >> draw(64)};
    return choices[draw(COUNT_OF(choices))];
}

/* The result lasts until the next call, and is terminated. */
static ProtobufCBinaryData other_bytes(const void *data, size_t bytes) {
    static uint8_t room[MAX_TEXT_BYTES + 1];
    bytes = MIN(bytes, MAX_TEXT_BYTES);
    if (bytes)
        memcpy(room, data, bytes);
    else
        room[bytes++] = 'x';
    bytes = LLVMFuzzerMutate(room, bytes, MAX_TEXT_BYTES);
    room[bytes] = '\0';
    return (ProtobufCBinaryData){bytes, room};
}

static void change_part(ProtobufCMessage *part);

static void change_value(ProtobufCType type, void *value) {
    static const double reals[] = {0, -1, 0.5, 1e308, 5e-324, INFINITY, NAN};
    ProtobufCBinaryData *binary = value;
    char **text = value;
    switch (type) {
    case PROTOBUF_C_TYPE_MESSAGE:
        if (*(ProtobufCMessage **)value)
            change_part(*(ProtobufCMessage **)value);
        break;
    case PROTOBUF_C_TYPE_STRING:
        *text = (char *)other_bytes(*text, *text ? strlen(*text) : 0).data;
        break;
    case PROTOBUF_C_TYPE_BYTES:
        *binary = other_bytes(binary->data, binary->len);
        break;
    case PROTOBUF_C_TYPE_DOUBLE:
        *(double *)value = reals[draw(COUNT_OF(reals))];
        break;
    case PROTOBUF_C_TYPE_BOOL:
        *(protobuf_c_boolean *)value = !*(protobuf_c_boolean *)value;
        break;
    case PROTOBUF_C_TYPE_INT64:
    case PROTOBUF_C_TYPE_UINT64:
    case PROTOBUF_C_TYPE_FIXED64:
        *(uint64_t *)value = other_number(*(uint64_t *)value);
        break;
    default:
        *(uint32_t *)value = other_number(*(uint32_t *)value);
    }
}

/* Every list on the wire is of pointers or of numbers. */
static void change_list(ProtobufCType type, char **items, size_t *count) {
    static uint64_t room[MAX_LIST_ITEMS];
    size_t item_bytes = type == PROTOBUF_C_TYPE_UINT32 ? sizeof(uint32_t) : sizeof *room;
    if (!*count)
        return;
    if (draw(3)) {
        change_value(type, *items + draw(*count) * item_bytes);
        return;
    }
    size_t new_count = draw(draw(8) ? MIN(*count + 3, MAX_LIST_ITEMS) : MAX_LIST_ITEMS);
    for (size_t i = 0; i < new_count; i++)
        memcpy((char *)room + i * item_bytes, *items + MIN(i, *count - 1) * item_bytes, item_bytes);
    *items = (char *)room;
    *count = new_count;
}

static void change_part(ProtobufCMessage *part) {
    const ProtobufCMessageDescriptor *type = part->descriptor;
    if (!type->n_fields)
        return;
    const ProtobufCFieldDescriptor *field = &type->fields[draw(type->n_fields)];
    void *quantifier = (char *)part + field->quantifier_offset;
    void *value = (char *)part + field->offset;
    bool is_pointer =
        field->type == PROTOBUF_C_TYPE_MESSAGE || field->type == PROTOBUF_C_TYPE_STRING;
    bool is_body = field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF;
    if (field->label == PROTOBUF_C_LABEL_REPEATED)
        change_list(field->type, value, quantifier);
    else if (field->label == PROTOBUF_C_LABEL_OPTIONAL && is_pointer && !is_body && !draw(4))
        *(void **)value = NULL;
    else
        change_value(field->type, value);
}

static void change_message(struct cue *cue, uint8_t bytes[UINT16_MAX]) {
    struct decoder decoder = {0};
    Message *message = wire_decode(&decoder, bytes, cue->message_bytes);
    if (message && message->version == WIRE_VERSION && draw(8)) {
        change_part(&message->base);
        if (message__get_packed_size(message) <= UINT16_MAX)
            cue->message_bytes = message__pack(message, bytes);
    } else {
        cue->message_bytes = LLVMFuzzerMutate(bytes, cue->message_bytes, UINT16_MAX);
    }
    decoder_release(&decoder);
}

/* Returns how many times the turn is to be taken. */
static size_t change_turn(struct cue *cue, uint8_t message[UINT16_MAX]) {
    switch (draw(16)) {
    case 0:
        return draw(3);
    case 1:
        cue->door = draw(16);
        return 1;
    case 2:
        cue->wait_ms = draw(4000);
        return 1;
    case 3:
        cue->payload_bytes = other_number(cue->payload_bytes);
        return 1;
    default:
        change_message(cue, message);
        return 1;
    }
}

size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t byte_count, size_t capacity, unsigned seed) {
    static struct script turns[MAX_TURNS];
    static uint8_t turn[sizeof(struct cue) + UINT16_MAX];
    random_state = seed;
    size_t count = 0;
    for (struct script script = {.rest = bytes, .rest_bytes = byte_count};
         count < MAX_TURNS && script_next(&script);)
        turns[count++] = script;
    if (!count)
        return LLVMFuzzerMutate(bytes, byte_count, capacity);

    /* The changed turn takes the place of its original, or else comes before some other. */
    const struct script *original = &turns[draw(count)];
    bool replaces = draw(4);
    struct cue cue = original->cue;
    size_t start = (replaces ? original : &turns[draw(count)])->message - sizeof cue - bytes;
    size_t end = start + (replaces ? sizeof cue + cue.message_bytes : 0);

    memcpy(turn + sizeof cue, original->message, cue.message_bytes);
    size_t copies = change_turn(&cue, turn + sizeof cue);
    memcpy(turn, &cue, sizeof cue);
    size_t turn_bytes = sizeof cue + cue.message_bytes;
    size_t new_end = start + copies * turn_bytes;
    if (new_end + byte_count - end > capacity)
        return byte_count;
    memmove(bytes + new_end, bytes + end, byte_count - end);
    for (size_t i = 0; i < copies; i++)
        memcpy(bytes + start + i * turn_bytes, turn, turn_bytes);
    return new_end + byte_count - end;
}
