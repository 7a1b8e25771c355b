/* A listener and dialers on one loop, which write down all that they hear. */
#ifndef REKNIT_TESTS_LINK_RIG_H
#define REKNIT_TESTS_LINK_RIG_H

#include <criterion/criterion.h>

#include "common/io/address.h"
#include "common/io/link.h"
#include "tests/support/process_probes.h"

#define PING(number) WIRE(PING, ping, PART(Ping, ping, .id = (number)), 0, 0)

/* The suite's timeout ends a wait for something that never happens. */
#define RUN_UNTIL(condition)                                                                       \
    while (!(condition))                                                                           \
    loop_turn(loop, -1)

enum { MAX_HEARD = 2048 };

/* A ping, or with id 0 the loss of the route. */
struct heard {
    uint64_t route, id;
};

struct server {
    struct listener *listener;
    struct heard heard[MAX_HEARD];
    size_t count, received, lost;
    struct parcel *last; /* held */
    bool echo;
};

struct client {
    struct link *link;
    size_t received, connected, lost, refused, received_when_lost;
    uint64_t last_id;
    struct error cause;
};

static const struct secret SECRET = {{1}}, OTHER_SECRET = {{2}};
static struct loop *loop;
static struct network *network;
static struct server server;
static struct error error;

static inline struct network *join(const struct secret *secret, const char *job_name) {
    struct network *joined = network_new(loop, secret, job_name, &error);
    cr_assert_not_null(joined, "%s", error.text);
    return joined;
}

static inline void rig_start(void) {
    capture_log();
    loop = loop_new(&error);
    network = join(&SECRET, "job");
}

static inline void server_forget_parcel(void) {
    if (server.last)
        server.last->release(server.last);
    server.last = NULL;
}

static inline void server_close(void) {
    listener_close(server.listener);
    server.listener = NULL;
}

static inline void rig_stop(void) {
    server_close();
    server_forget_parcel();
    network_free(network);
    loop_free(loop);
}

static inline void server_note(uint64_t route, uint64_t id) {
    cr_assert_lt(server.count, MAX_HEARD);
    server.heard[server.count++] = (struct heard){route, id};
}

static inline uint64_t id_of(const Message *message) {
    return message->body_case == MESSAGE__BODY_PING ? message->ping->id : UINT64_MAX;
}

static inline void server_received(void *context, uint64_t route, struct parcel *parcel) {
    (void)context;
    server_note(route, id_of(parcel->message));
    server.received++;
    server_forget_parcel();
    server.last = parcel;
    if (server.echo)
        listener_send(server.listener, route, parcel->message);
}

static inline void server_lost(void *context, uint64_t route) {
    (void)context;
    server_note(route, 0);
    server.lost++;
}

static inline void server_open(const char *host, unsigned port, enum protection protection) {
    const struct listener_events events = {server_received, server_lost, NULL};
    server.listener = listener_open(network, host, port, protection, &events, &error);
    cr_assert_not_null(server.listener, "%s", error.text);
}

static inline void client_received(void *context, struct parcel *parcel) {
    struct client *client = context;
    client->received++;
    client->last_id = id_of(parcel->message);
    parcel->release(parcel);
}

static inline void client_connected(void *context) {
    ((struct client *)context)->connected++;
}

static inline void client_lost(void *context) {
    struct client *client = context;
    client->lost++;
    client->received_when_lost = client->received;
}

static inline void client_refused(void *context, const char *cause) {
    struct client *client = context;
    client->refused++;
    SET_TEXT(client->cause.text, cause);
}

static inline const char *address_text(const char *host, unsigned port) {
    static char text[ADDRESS_BYTES];
    struct address address = {.port = port};
    SET_TEXT(address.host, host);
    address_format(&address, text);
    return text;
}

static inline const char *server_address(void) {
    return address_text("127.0.0.1", listener_port(server.listener));
}

static inline void client_dial(struct client *client, struct network *from, const char *address,
                               const char *token) {
    const struct link_events events = {client_received, client_connected, client_lost,
                                       client_refused, client};
    *client = (struct client){.link = link_dial(from, address, token, &events, &error)};
    cr_assert_not_null(client->link, "%s", error.text);
}

static inline void client_dial_server(struct client *client) {
    client_dial(client, network, server_address(), listener_token(server.listener));
}

#endif
