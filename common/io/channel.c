/* On the socket a message follows a 32-bit prefix: its length, and a flag if it has descriptors.
 * Those are sent with the prefix's first byte, so they never arrive after their message. One read
 * may hold several messages, and the flag says which of them the descriptors belong to. */
#include "common/io/channel.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/io/log.h"

#define HAS_DESCRIPTORS (UINT32_C(1) << 31)
#define PREFIX_BYTES sizeof(uint32_t)
#define READ_BYTES (16 * KIB)

static_assert(WIRE_MAX_BYTES < HAS_DESCRIPTORS, "a length must leave the flag free");

/* The descriptors of one message. */
struct attachment {
    int descriptors[CHANNEL_MAX_DESCRIPTORS];
    size_t count;
    size_t offset; /* in the outgoing bytes, of its message */
    STAILQ_ENTRY(attachment) entry;
};

/* One direction of a channel. The bytes from `start` to `end` are still to be sent or delivered. */
struct stream {
    uint8_t *bytes;
    size_t start, end, capacity;
    STAILQ_HEAD(, attachment) attachments;
    bool broken;
};

struct channel {
    int descriptor;
    struct stream out, in;
    struct decoder decoder;
};

struct control {
    alignas(struct cmsghdr) char bytes[CMSG_SPACE(CHANNEL_MAX_DESCRIPTORS * sizeof(int))];
};

static struct attachment *add_attachment(struct stream *stream) {
    struct attachment *attachment = allocate(1, sizeof *attachment);
    attachment->offset = stream->end;
    STAILQ_INSERT_TAIL(&stream->attachments, attachment, entry);
    return attachment;
}

static void drop_attachment(struct stream *stream) {
    struct attachment *oldest = STAILQ_FIRST(&stream->attachments);
    STAILQ_REMOVE_HEAD(&stream->attachments, entry);
    for (size_t i = 0; i < oldest->count; i++)
        close(oldest->descriptors[i]);
    free(oldest);
}

/* What is left moves to the front only when that gains as much as it copies, so that a long queue
 * is not copied for every message. */
static void make_room(struct stream *stream, size_t bytes) {
    size_t left = stream->end - stream->start;
    if (stream->start && stream->start >= left) {
        memmove(stream->bytes, stream->bytes + stream->start, left);
        for (struct attachment *attachment = STAILQ_FIRST(&stream->attachments); attachment;
             attachment = STAILQ_NEXT(attachment, entry))
            attachment->offset -= stream->start;
        stream->start = 0;
        stream->end = left;
    }
    stream->bytes = reserve(stream->bytes, &stream->capacity, stream->end + bytes, 1);
}

static void discard(struct stream *stream) {
    while (!STAILQ_EMPTY(&stream->attachments))
        drop_attachment(stream);
    free(stream->bytes);
    stream->bytes = NULL;
    stream->start = stream->end = stream->capacity = 0;
}

/* The other direction, which may be in use on another thread, finds out from the socket. `cause` is
 * NULL when the peer has simply gone. */
static void hang_up(struct channel *channel, struct stream *stream, const char *cause) {
    if (cause)
        log_line("closed a channel: %s", cause);
    shutdown(channel->descriptor, SHUT_RDWR);
    discard(stream);
    stream->broken = true;
}

static const char *cause_of(int code) {
    return code == EPIPE || code == ECONNRESET ? NULL : strerror(code);
}

struct channel *channel_new(int descriptor) {
    fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    struct channel *channel = allocate(1, sizeof *channel);
    channel->descriptor = descriptor;
    STAILQ_INIT(&channel->out.attachments);
    STAILQ_INIT(&channel->in.attachments);
    return channel;
}

void channel_free(struct channel *channel) {
    if (!channel)
        return;
    close(channel->descriptor);
    discard(&channel->out);
    discard(&channel->in);
    decoder_release(&channel->decoder);
    free(channel);
}

int channel_descriptor(const struct channel *channel) {
    return channel->descriptor;
}

/* ---- Sending */

static void attach(struct msghdr *header, struct control *control, const struct attachment *what) {
    size_t bytes = what->count * sizeof(int);
    header->msg_control = control->bytes;
    header->msg_controllen = CMSG_SPACE(bytes);
    struct cmsghdr *rights = CMSG_FIRSTHDR(header);
    rights->cmsg_len = CMSG_LEN(bytes);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(rights), what->descriptors, bytes);
}

/* One write, which stops short of the next message that has descriptors. */
static bool write_some(struct channel *channel) {
    struct stream *out = &channel->out;
    struct iovec data = {.iov_base = out->bytes + out->start};
    struct msghdr header = {.msg_iov = &data, .msg_iovlen = 1};
    struct control control = {0};

    const struct attachment *next = STAILQ_FIRST(&out->attachments);
    bool attaching = next && next->offset == out->start;
    if (attaching) {
        attach(&header, &control, next);
        next = STAILQ_NEXT(next, entry);
    }
    data.iov_len = (next ? next->offset : out->end) - out->start;

    ssize_t written = sendmsg(channel->descriptor, &header, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (written < 0) {
        if (errno != EAGAIN)
            hang_up(channel, out, cause_of(errno));
        return false;
    }
    out->start += (size_t)written;
    if (attaching)
        drop_attachment(out);
    return true;
}

bool channel_flush(struct channel *channel) {
    const struct stream *out = &channel->out;
    while (out->start < out->end && write_some(channel))
        ;
    return out->start < out->end;
}

static bool queue_descriptors(struct stream *out, const int *descriptors, size_t count) {
    struct attachment *attachment = add_attachment(out);
    while (attachment->count < count) {
        int copy = fcntl(descriptors[attachment->count], F_DUPFD_CLOEXEC, 0);
        if (copy < 0)
            return false;
        attachment->descriptors[attachment->count++] = copy;
    }
    return true;
}

void channel_send(struct channel *channel, const Message *message, const int *descriptors,
                  size_t descriptor_count) {
    assert(descriptor_count <= CHANNEL_MAX_DESCRIPTORS);
    struct stream *out = &channel->out;
    if (out->broken)
        return;
    size_t bytes = message__get_packed_size(message);
    if (bytes > WIRE_MAX_BYTES) {
        hang_up(channel, out, "a message is too large to send");
        return;
    }
    make_room(out, PREFIX_BYTES + bytes);
    if (descriptor_count && !queue_descriptors(out, descriptors, descriptor_count)) {
        hang_up(channel, out, strerror(errno));
        return;
    }
    uint32_t prefix = (uint32_t)bytes | (descriptor_count ? HAS_DESCRIPTORS : 0);
    memcpy(out->bytes + out->end, &prefix, PREFIX_BYTES);
    out->end += PREFIX_BYTES + message__pack(message, out->bytes + out->end + PREFIX_BYTES);
    channel_flush(channel);
}

/* ---- Receiving */

/* False if some were lost: there were too many, for a message or for this process. */
static bool keep_descriptors(struct stream *in, struct msghdr *header) {
    bool whole = !(header->msg_flags & MSG_CTRUNC);
    const struct cmsghdr *rights = CMSG_FIRSTHDR(header);
    if (!rights || rights->cmsg_type != SCM_RIGHTS)
        return whole;
    struct attachment *attachment = add_attachment(in);
    attachment->count = (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int);
    memcpy(attachment->descriptors, CMSG_DATA(rights), attachment->count * sizeof(int));
    return whole;
}

/* The buffer grows with what arrives, and not with what a prefix claims. */
static bool read_some(struct channel *channel) {
    struct stream *in = &channel->in;
    make_room(in, READ_BYTES);
    struct iovec data = {in->bytes + in->end, in->capacity - in->end};
    struct control control;
    struct msghdr header = {.msg_iov = &data,
                            .msg_iovlen = 1,
                            .msg_control = control.bytes,
                            .msg_controllen = CMSG_LEN(CHANNEL_MAX_DESCRIPTORS * sizeof(int))};

    ssize_t bytes = recvmsg(channel->descriptor, &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (bytes < 0 && errno == EAGAIN)
        return false;
    if (bytes <= 0)
        hang_up(channel, in, bytes ? cause_of(errno) : NULL);
    else if (!keep_descriptors(in, &header))
        hang_up(channel, in, "no room for the descriptors that came with a message");
    else
        in->end += (size_t)bytes;
    return !in->broken;
}

static bool take_descriptors(struct stream *in, struct delivery *delivery) {
    struct attachment *oldest = STAILQ_FIRST(&in->attachments);
    if (!oldest)
        return false;
    memcpy(delivery->descriptors, oldest->descriptors, oldest->count * sizeof(int));
    delivery->descriptor_count = oldest->count;
    oldest->count = 0;
    drop_attachment(in);
    return true;
}

/* Delivers the first message in the buffer, if all of it is there. */
static enum channel_state take_message(struct channel *channel, struct delivery *delivery) {
    struct stream *in = &channel->in;
    uint32_t prefix;
    if (in->end - in->start < PREFIX_BYTES)
        return CHANNEL_EMPTY;
    memcpy(&prefix, in->bytes + in->start, PREFIX_BYTES);
    size_t bytes = prefix & ~HAS_DESCRIPTORS;
    if (bytes > WIRE_MAX_BYTES)
        return CHANNEL_CLOSED;
    if (in->end - in->start < PREFIX_BYTES + bytes)
        return CHANNEL_EMPTY;

    Message *message = wire_decode(&channel->decoder, in->bytes + in->start + PREFIX_BYTES, bytes);
    if (!message || (prefix & HAS_DESCRIPTORS && !take_descriptors(in, delivery)))
        return CHANNEL_CLOSED;
    in->start += PREFIX_BYTES + bytes;
    delivery->message = message;
    return CHANNEL_DELIVERED;
}

enum channel_state channel_receive(struct channel *channel, struct delivery *delivery) {
    *delivery = (struct delivery){0};
    for (size_t i = 0; i < CHANNEL_MAX_DESCRIPTORS; i++)
        delivery->descriptors[i] = -1;

    if (channel->in.broken)
        return CHANNEL_CLOSED;
    enum channel_state state;
    while ((state = take_message(channel, delivery)) == CHANNEL_EMPTY)
        if (!read_some(channel))
            return channel->in.broken ? CHANNEL_CLOSED : CHANNEL_EMPTY;
    if (state == CHANNEL_CLOSED)
        hang_up(channel, &channel->in, "the peer sent something that is not a message");
    return state;
}

void delivery_close(struct delivery *delivery) {
    for (size_t i = 0; i < delivery->descriptor_count; i++) {
        if (delivery->descriptors[i] >= 0)
            close(delivery->descriptors[i]);
        delivery->descriptors[i] = -1;
    }
}
