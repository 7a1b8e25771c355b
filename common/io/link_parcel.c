/* A message is cut into frames of FRAME_BYTES, and ends with the first that is shorter, which may
 * be empty. Any frames after that are the payload. Nearly always each of the two is one frame, and
 * then the payload is handed over where ZeroMQ put it. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/io/link_private.h"

/* A spare parcel does not keep the memory of a rare, large message, such as a model. */
#define MAX_SPARE_DECODER_BYTES (4 * MIB)

/* One frame as it came, or a copy of several. */
struct run {
    zmq_msg_t frame;
    size_t frame_bytes; /* less its seal */
    char *joined;
    size_t bytes;
};

struct carrier {
    struct parcel parcel;
    struct network *network;
    struct decoder decoder;
    struct run payload;
};

struct slice parcel_pack(struct network *network, const Message *message,
                         const struct slice *payload) {
    Message ours = *message;
    ours.job = network->job;
    size_t bytes = message__get_packed_size(&ours);
    if (bytes > WIRE_MAX_BYTES || (payload && payload->bytes > WIRE_MAX_BYTES)) {
        network->dropped++;
        network_complain(network, COMPLAINT_OVERSIZED, "did not send a message of over %zu MiB",
                         WIRE_MAX_BYTES / MIB);
        return (struct slice){0};
    }
    network->packed = reserve(network->packed, &network->packed_capacity, bytes, 1);
    return (struct slice){.data = network->packed, .bytes = message__pack(&ours, network->packed)};
}

static struct slice piece_at(const struct slice *whole, size_t offset) {
    return (struct slice){whole->block, (const char *)whole->data + offset,
                          MIN(whole->bytes - offset, FRAME_BYTES)};
}

static void return_block(void *data, void *block) {
    (void)data;
    block_drop(block);
}

/* A frame is refused only when the connection has broken, which the monitor reports. */
static void send_piece(struct socket *socket, struct seal *seal, struct slice piece, bool more) {
    if (!seal && !piece.block) {
        socket_send(socket, piece.data, piece.bytes, more);
        return;
    }
    zmq_msg_t frame;
    if (seal) {
        require_memory(zmq_msg_init_size(&frame, piece.bytes + SEAL_BYTES) == 0);
        seal_frame(seal, zmq_msg_data(&frame), piece.data, piece.bytes, more);
    } else {
        require_memory(zmq_msg_init_data(&frame, (void *)piece.data, piece.bytes, return_block,
                                         block_hold(piece.block)) == 0);
    }
    socket_send_frame(socket, &frame, more);
}

void parcel_send(struct socket *socket, struct seal *seal, const struct slice *packed,
                 const struct slice *payload) {
    size_t payload_bytes = payload ? payload->bytes : 0;
    for (size_t offset = 0; offset <= packed->bytes; offset += FRAME_BYTES) {
        struct slice piece = piece_at(packed, offset);
        send_piece(socket, seal, piece, piece.bytes == FRAME_BYTES || payload_bytes);
    }
    for (size_t offset = 0; offset < payload_bytes; offset += FRAME_BYTES) {
        struct slice piece = piece_at(payload, offset);
        send_piece(socket, seal, piece, offset + piece.bytes < payload_bytes);
    }
}

static void run_start(struct run *run) {
    *run = (struct run){0};
    zmq_msg_init(&run->frame);
}

static void run_end(struct run *run) {
    zmq_msg_close(&run->frame);
    free(run->joined);
}

static const void *run_data(struct run *run) {
    return run->joined ? run->joined : zmq_msg_data(&run->frame);
}

/* Past the limit it only counts. */
static void run_append_frame(struct run *run) {
    size_t offset = run->bytes;
    run->bytes += run->frame_bytes;
    if (run->bytes == offset || run->bytes > WIRE_MAX_BYTES)
        return;
    char *grown = realloc(run->joined, run->bytes);
    require_memory(grown);
    run->joined = grown;
    memcpy(grown + offset, zmq_msg_data(&run->frame), run->bytes - offset);
}

static bool run_continues(const struct run *run, size_t shortest_inner_frame) {
    return zmq_msg_more(&run->frame) && run->frame_bytes >= shortest_inner_frame;
}

/* A frame that does not open counts as empty. */
static bool run_receive_frame(struct run *run, struct socket *socket, struct seal *seal) {
    if (!socket_receive(socket, &run->frame))
        return false;
    size_t bytes = zmq_msg_size(&run->frame);
    if (seal)
        bytes = seal_open_frame(seal, zmq_msg_data(&run->frame), bytes, zmq_msg_more(&run->frame))
                    ? bytes - SEAL_BYTES
                    : 0;
    run->frame_bytes = bytes;
    return true;
}

/* ZeroMQ delivers all the frames of a message or none. */
static bool run_receive(struct run *run, struct socket *socket, struct seal *seal,
                        size_t shortest_inner_frame) {
    if (!run_receive_frame(run, socket, seal))
        return false;
    if (!run_continues(run, shortest_inner_frame)) {
        run->bytes = run->frame_bytes;
        return true;
    }
    do
        run_append_frame(run);
    while (run_continues(run, shortest_inner_frame) && run_receive_frame(run, socket, seal));
    return true;
}

static void release(struct parcel *parcel) {
    struct carrier *carrier = (struct carrier *)parcel;
    run_end(&carrier->payload);
    if (carrier->decoder.total > MAX_SPARE_DECODER_BYTES)
        decoder_release(&carrier->decoder);
    *parcel = (struct parcel){.next = carrier->network->spare_parcels};
    carrier->network->spare_parcels = parcel;
}

static struct carrier *take_carrier(struct network *network) {
    struct carrier *carrier = (struct carrier *)network->spare_parcels;
    if (carrier)
        network->spare_parcels = carrier->parcel.next;
    else
        carrier = allocate(1, sizeof *carrier);
    carrier->parcel = (struct parcel){.release = release};
    carrier->network = network;
    run_start(&carrier->payload);
    return carrier;
}

void parcel_free_spares(struct network *network) {
    while (network->spare_parcels) {
        struct carrier *carrier = (struct carrier *)network->spare_parcels;
        network->spare_parcels = carrier->parcel.next;
        decoder_release(&carrier->decoder);
        free(carrier);
    }
}

static struct parcel *unpack(struct network *network, struct socket *socket, struct seal *seal,
                             struct run *packed) {
    struct carrier *carrier = take_carrier(network);
    struct parcel *parcel = &carrier->parcel;
    if (zmq_msg_more(&packed->frame) && run_receive(&carrier->payload, socket, seal, 0)) {
        parcel->payload = run_data(&carrier->payload);
        parcel->payload_bytes = carrier->payload.bytes;
    }
    if (!seal_is_broken(seal))
        parcel->message = wire_decode(&carrier->decoder, run_data(packed), packed->bytes);
    if (parcel->message && parcel->payload_bytes <= WIRE_MAX_BYTES)
        return parcel;

    network->dropped++;
    if (seal_is_broken(seal))
        network_complain(network, COMPLAINT_FORGED,
                         "gave up a connection: a message was changed on its way");
    else
        network_complain(network, COMPLAINT_MALFORMED,
                         "dropped a malformed or oversized message of %zu bytes",
                         packed->bytes + parcel->payload_bytes);
    release(parcel);
    return NULL;
}

bool parcel_receive(struct network *network, struct socket *socket, struct seal *seal,
                    struct parcel **parcel) {
    struct run packed;
    run_start(&packed);
    bool received = run_receive(&packed, socket, seal, FRAME_BYTES);
    *parcel = received ? unpack(network, socket, seal, &packed) : NULL;
    run_end(&packed);
    return received;
}

bool parcel_is_foreign(const struct network *network, const struct parcel *parcel) {
    return parcel->message->version != WIRE_VERSION || parcel->message->job != network->job;
}

void parcel_reject(struct network *network, struct parcel *parcel, const char *peer,
                   struct error *cause) {
    uint32_t version = parcel->message->version;
    if (version == WIRE_VERSION)
        error_set(cause, "wrong job: %s runs a job of another name", peer);
    else
        error_set(cause, "wrong version: %s speaks protocol %" PRIu32 ", and this is protocol %d",
                  peer, version, WIRE_VERSION);
    network->dropped++;
    network_complain(network, version == WIRE_VERSION ? COMPLAINT_JOB : COMPLAINT_VERSION,
                     "dropped a message: %s", cause->text);
    release(parcel);
}
