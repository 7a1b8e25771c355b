/* A link's framing, over a ZeroMQ pipe inside the process. Each turn is one frame. */
#include <string.h>

#include "common/io/link_private.h"
#include "tests/fuzz/script.h"

/* Bits of a door. A full frame is padded to FRAME_BYTES, and a forged message meets a seal. */
enum { HAS_MORE = 1, IS_FULL = 2, IS_FORGED = 4 };
enum { MAX_FULL_FRAMES = 3 };

static void *sender;
static struct socket receiver;

static void connect_pair(void) {
    void *context = zmq_ctx_new();
    sender = zmq_socket(context, ZMQ_PAIR);
    receiver.zmq = zmq_socket(context, ZMQ_PAIR);
    socket_set(&receiver, ZMQ_RCVHWM, 0);
    assert(zmq_bind(receiver.zmq, "inproc://link") == 0 &&
           zmq_connect(sender, "inproc://link") == 0);
}

/* Returns whether the frame ends a message. */
static bool send_frame(const struct script *script, unsigned *full_frames) {
    const struct cue *cue = &script->cue;
    bool is_full = cue->door & IS_FULL && ++*full_frames <= MAX_FULL_FRAMES;
    bool has_more = cue->door & HAS_MORE && script->rest_bytes >= sizeof *cue;
    zmq_msg_t frame;
    assert(zmq_msg_init_size(&frame, is_full ? FRAME_BYTES : cue->message_bytes) == 0);
    memset(zmq_msg_data(&frame), 0, zmq_msg_size(&frame));
    memcpy(zmq_msg_data(&frame), script->message, cue->message_bytes);
    assert(zmq_msg_send(&frame, sender, has_more ? ZMQ_SNDMORE : 0) >= 0);
    return !has_more;
}

/* Good or bad, one message in is one message out: no frame is left over to begin the next. */
static void receive_one(struct network *network, bool is_forged) {
    struct seal *seal = seal_new(is_forged ? "s, and so sealed" : "", "", false);
    struct parcel *parcel = NULL;
    assert(zmq_poll(&(zmq_pollitem_t){receiver.zmq, .events = ZMQ_POLLIN}, 1, -1) == 1);
    assert(parcel_receive(network, &receiver, seal, &parcel));
    assert(seal_is_broken(seal) == is_forged && !(is_forged && parcel));
    seal_free(seal);
    if (parcel && parcel_is_foreign(network, parcel)) {
        struct error cause;
        parcel_reject(network, parcel, "a peer", &cause);
        assert_one_line(cause.text);
    } else if (parcel) {
        overhear(parcel->message);
        parcel->release(parcel);
    }
    assert(!parcel_receive(network, &receiver, NULL, &parcel));
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t byte_count) {
    if (!sender)
        connect_pair();
    struct network network = {0};
    unsigned full_frames = 0;
    for (struct script script = {.rest = bytes, .rest_bytes = byte_count}; script_next(&script);)
        if (send_frame(&script, &full_frames))
            receive_one(&network, script.cue.door & IS_FORGED);
    parcel_free_spares(&network);
    return 0;
}

void make_seeds(void) {
    const Message *sum = WIRE(SUM, sum, PART(Sum, sum, .weight = 1), 1, 2);
    seed_turn(0, sum, 0);
    seed_expect(MESSAGE__BODY_SUM);
    for (int frame = 0; frame < 3; frame++)
        seed_turn(HAS_MORE, sum, 0);
    seed_turn(0, sum, 0);
    seed_turn(HAS_MORE, sum, 0);
    seed_turn(IS_FORGED, sum, 0);
    seed_finish();
}
