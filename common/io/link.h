/* Authenticated ZeroMQ links between services, over TCP.
 *
 * While a connection lasts, messages arrive in order and none is lost. Each end hears when it
 * breaks. Sending never blocks: callers bound what they have in flight. Messages that are
 * malformed, oversized, or of another job or version are dropped, counted and logged here.
 * Callbacks run from the loop, never from inside a call here, and may send on or close anything. */
#ifndef REKNIT_IO_LINK_H
#define REKNIT_IO_LINK_H

#include "common/base/block.h"
#include "common/io/loop.h"
#include "common/io/secret.h"
#include "common/wire/wire.h"

/* `job_name` goes, hashed, into every message that is sent. */
struct network *network_new(struct loop *loop, const struct secret *secret, const char *job_name,
                            struct error *error);
/* After its listeners and links, and after every parcel is released. Accepts NULL. */
void network_free(struct network *network);
uint64_t network_dropped(const struct network *network);

struct listener_events {
    /* A route names one connection: never 0, and never used again. */
    void (*received)(void *context, uint64_t route, struct parcel *parcel);
    /* Follows the route's last message. May be NULL. */
    void (*lost)(void *context, uint64_t route);
    void *context;
};

/* The last two admit holders of the listener's random token, which must reach them by the first. */
enum protection {
    BY_SECRET,       /* ZeroMQ's CURVE, with keys from the job's secret */
    BY_TOKEN_SEALED, /* encrypted too, and several times as fast */
    BY_TOKEN_CLEAR,
};

/* `host` is a name or a numeric address, and port 0 picks a free one. */
struct listener *listener_open(struct network *network, const char *host, unsigned port,
                               enum protection protection, const struct listener_events *events,
                               struct error *error);
void listener_close(struct listener *listener); /* accepts NULL */
unsigned listener_port(const struct listener *listener);
const char *listener_token(const struct listener *listener); /* empty if it has none */
/* To a route that is gone it does nothing. */
void listener_send(struct listener *listener, uint64_t route, const Message *message);

struct link_events {
    void (*received)(void *context, struct parcel *parcel);
    /* Each of these may be NULL. */
    void (*connected)(void *context);
    /* Follows the connection's last message. What was sent before it may have been lost, and never
     * turns up on a later connection. The link redials by itself. */
    void (*lost)(void *context);
    /* A wrong secret, token, job or version, as often as it shows. A wrong secret takes 0.2 s to be
     * told from a listener's death, and a wrong job or version shows after `connected`. */
    void (*refused)(void *context, const char *cause);
    void *context;
};

/* `address` is HOST:PORT, with an IPv6 host in brackets. An empty token stands for the secret.
 * What is sent before the connection stands waits for it. */
struct link *link_dial(struct network *network, const char *address, const char *token,
                       const struct link_events *events, struct error *error);
void link_close(struct link *link); /* drops what is queued; accepts NULL */
/* `payload` may be NULL. It may not be copied: its block is then held until ZeroMQ has sent it. */
void link_send(struct link *link, const Message *message, const struct slice *payload);

#endif
