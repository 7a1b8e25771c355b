/* A ZeroMQ socket's descriptor does not say that messages are waiting, only that the socket has
 * news for itself, and any call on the socket may take that news in. So a socket is read until it
 * is empty, and is looked at again after every send. */
#include <assert.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/io/link_private.h"

/* After this many the loop's other work, and its owner's timers, get their turn. */
enum { STEPS_PER_TURN = 64 };

static void serve(void *context) {
    struct socket *socket = context;
    bool closed = false, more = true;
    socket->closed = &closed;
    for (int i = 0; more && i < STEPS_PER_TURN; i++) {
        more = socket->step(socket->context);
        if (closed)
            return;
    }
    socket->closed = NULL;
    if (more)
        watch_again(socket->watch);
}

void socket_set_bytes(struct socket *socket, int option, const void *value, size_t bytes) {
    int failed __attribute__((unused)) = zmq_setsockopt(socket->zmq, option, value, bytes);
    assert(!failed);
}

void socket_set(struct socket *socket, int option, int value) {
    socket_set_bytes(socket, option, &value, sizeof value);
}

bool socket_open(struct socket *socket, struct network *network, int type, socket_step *step,
                 void *context) {
    *socket = (struct socket){
        .zmq = zmq_socket(network->context, type), .step = step, .context = context};
    if (!socket->zmq)
        return false;
    socket_set(socket, ZMQ_LINGER, 0);
    /* At its limit a queue would drop messages, and a monitor's would stall the I/O thread. */
    socket_set(socket, ZMQ_SNDHWM, 0);
    socket_set(socket, ZMQ_RCVHWM, 0);

    int descriptor;
    zmq_getsockopt(socket->zmq, ZMQ_FD, &descriptor, &(size_t){sizeof descriptor});
    socket->watch = loop_watch(network->loop, descriptor, serve, socket);
    watch_again(socket->watch);
    return true;
}

bool socket_monitor(struct socket *monitor, struct network *network, const struct socket *subject,
                    int event_kinds, socket_step *step) {
    char name[NAME_BYTES];
    snprintf(name, sizeof name, "inproc://monitor-%" PRIu64, ++network->last_number);
    return socket_open(monitor, network, ZMQ_PAIR, step, subject->context) &&
           zmq_socket_monitor(subject->zmq, name, event_kinds) == 0 &&
           TEMP_FAILURE_RETRY(zmq_connect(monitor->zmq, name)) == 0;
}

static void close_one(struct socket *socket) {
    if (!socket || !socket->zmq)
        return;
    if (socket->closed)
        *socket->closed = true;
    watch_end(socket->watch);
    zmq_close(socket->zmq);
    *socket = (struct socket){0};
}

void socket_close(struct socket *socket, struct socket *monitor) {
    /* First, because an event with nobody to take it would block the I/O thread for ever. */
    if (socket->zmq)
        zmq_socket_monitor(socket->zmq, NULL, 0);
    close_one(monitor);
    close_one(socket);
}

bool socket_send_frame(struct socket *socket, zmq_msg_t *frame, bool more) {
    if (!socket->closed) /* one that is being served is read again anyway */
        watch_again(socket->watch);
    int flags = ZMQ_DONTWAIT | (more ? ZMQ_SNDMORE : 0);
    if (TEMP_FAILURE_RETRY(zmq_msg_send(frame, socket->zmq, flags)) >= 0)
        return true;
    int cause = errno;
    zmq_msg_close(frame);
    errno = cause;
    return false;
}

bool socket_send(struct socket *socket, const void *data, size_t bytes, bool more) {
    zmq_msg_t frame;
    require_memory(zmq_msg_init_size(&frame, bytes) == 0);
    memcpy(zmq_msg_data(&frame), data, bytes);
    return socket_send_frame(socket, &frame, more);
}

bool socket_receive(struct socket *socket, zmq_msg_t *frame) {
    return TEMP_FAILURE_RETRY(zmq_msg_recv(frame, socket->zmq, ZMQ_DONTWAIT)) >= 0;
}

bool socket_receive_event(struct socket *monitor, struct socket_event *event) {
    zmq_msg_t frame;
    zmq_msg_init(&frame);
    bool received = socket_receive(monitor, &frame);
    if (received) {
        const char *bytes = zmq_msg_data(&frame);
        memcpy(&event->kind, bytes, sizeof event->kind);
        memcpy(&event->value, bytes + sizeof event->kind, sizeof event->value);
        socket_receive(monitor, &frame); /* an address that we know */
    }
    zmq_msg_close(&frame);
    return received;
}
