/* Messages and descriptors between two processes of one user on one host, over a Unix stream
 * socket. Sending never blocks, and a steady exchange allocates nothing. One thread may send while
 * another receives. A message of another version is delivered, as its envelope alone. */
#ifndef REKNIT_IO_CHANNEL_H
#define REKNIT_IO_CHANNEL_H

#include <sys/types.h>

#include "common/base/error.h"
#include "common/wire/wire.h"

enum { CHANNEL_MAX_DESCRIPTORS = 3 };

/* The name is abstract, so it leaves no file behind, and only one process can hold it. Each returns
 * a non-blocking, close-on-exec descriptor or -1. Both ends hang up on another user. */
int channel_listen(const char *name, struct error *error);
int channel_accept(int listener, pid_t *peer);
int channel_connect(const char *name, struct error *error);

/* Takes the descriptor. */
struct channel *channel_new(int descriptor);
void channel_free(struct channel *channel); /* accepts NULL */
int channel_descriptor(const struct channel *channel);

/* Writes what the socket takes and queues the rest. The descriptors stay the caller's. A broken
 * channel swallows the message, and shows as closed on receiving. */
void channel_send(struct channel *channel, const Message *message, const int *descriptors,
                  size_t descriptor_count);
/* Writes more of the queue. True if some is left: call again when the socket is writable. */
bool channel_flush(struct channel *channel);

struct delivery {
    Message *message;                         /* lasts until the next channel_receive */
    int descriptors[CHANNEL_MAX_DESCRIPTORS]; /* now the caller's */
    size_t descriptor_count;
};

enum channel_state {
    CHANNEL_DELIVERED,
    CHANNEL_EMPTY, /* wait until the socket is readable */
    CHANNEL_CLOSED /* after all that the peer sent; also for a peer that sent garbage */
};

enum channel_state channel_receive(struct channel *channel, struct delivery *delivery);
/* Closes the descriptors that have not been taken, by being set to -1. */
void delivery_close(struct delivery *delivery);

#endif
