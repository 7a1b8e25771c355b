/* A channel's framing. The first byte says how the rest is cut into writes, and the second which of
 * each eight writes carry a descriptor. None of those may be left open. */
#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/io/channel.h"
#include "tests/fuzz/fuzz.h"

enum { HEADER_BYTES = 2 };

static void write_piece(int socket, const uint8_t *bytes, size_t byte_count, int descriptor) {
    union {
        struct cmsghdr rights;
        char bytes[CMSG_SPACE(sizeof descriptor)];
    } control = {.rights = {CMSG_LEN(sizeof descriptor), SOL_SOCKET, SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.rights), &descriptor, sizeof descriptor);
    const struct msghdr header = {.msg_iov = &(struct iovec){(void *)bytes, byte_count},
                                  .msg_iovlen = 1,
                                  .msg_control = descriptor < 0 ? NULL : &control,
                                  .msg_controllen = descriptor < 0 ? 0 : sizeof control};
    assert(sendmsg(socket, &header, MSG_NOSIGNAL) == (ssize_t)byte_count);
}

static enum channel_state drain(struct channel *channel, size_t *delivered) {
    struct delivery delivery;
    enum channel_state state;
    for (; (state = channel_receive(channel, &delivery)) == CHANNEL_DELIVERED; ++*delivered) {
        wire_free(wire_copy(delivery.message));
        delivery_close(&delivery);
    }
    return state;
}

static size_t count_deliveries(const uint8_t *bytes, size_t byte_count) {
    int ends[2], witness[2];
    assert(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0 && pipe2(witness, O_NONBLOCK) == 0);
    struct channel *channel = channel_new(ends[0]);
    size_t piece_bytes = 1 + bytes[0], delivered = 0;
    bool is_open = true;
    for (size_t i = 0, at = HEADER_BYTES; is_open && at < byte_count; i++, at += piece_bytes) {
        write_piece(ends[1], bytes + at, MIN(piece_bytes, byte_count - at),
                    bytes[1] >> i % 8 & 1 ? witness[1] : -1);
        is_open = drain(channel, &delivered) == CHANNEL_EMPTY;
    }
    close(ends[1]);
    assert(drain(channel, &delivered) == CHANNEL_CLOSED);
    channel_free(channel);

    /* A pipe ends once every copy of its writing end is closed. */
    close(witness[1]);
    assert(read(witness[0], &(char){0}, 1) == 0);
    close(witness[0]);
    return delivered;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t byte_count) {
    if (byte_count >= HEADER_BYTES)
        count_deliveries(bytes, byte_count);
    return 0;
}

void make_seeds(void) {
    int ends[2];
    assert(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    struct channel *sender = channel_new(ends[0]);
    Attach *attach = PART(Attach, attach, .name = "worker", .model = toy_model(), .gpu = "");
    channel_send(sender, WIRE(OFFER, offer, PART(Offer, offer, .buckets = 1), 1, 2), NULL, 0);
    channel_send(sender, WIRE(ATTACH, attach, attach, 1, 2), &ends[0], 1);
    channel_free(sender);

    uint8_t seed[KIB] = {[1] = 1};
    ssize_t bytes = recv(ends[1], seed + HEADER_BYTES, sizeof seed - HEADER_BYTES, 0);
    close(ends[1]);
    for (unsigned piece_bytes = 4; piece_bytes <= 256; piece_bytes *= 8) {
        seed[0] = piece_bytes - 1;
        assert(count_deliveries(seed, HEADER_BYTES + bytes) == 2);
        add_seed(seed, HEADER_BYTES + bytes);
    }
}
