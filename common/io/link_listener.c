/* ZeroMQ reports a broken connection only by its descriptor, on another socket than its messages,
 * and the descriptor may at once belong to a newcomer. But no newcomer speaks before we have
 * admitted it, routes are numbered in order of admission, and we read the monitor before we admit
 * anyone. So a report concerns exactly the routes on that descriptor that were admitted before we
 * read it. It takes effect once the socket is empty, which is after their last message. */
#include <errno.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/io/address.h"
#include "common/io/link_private.h"
#include "common/io/link_routes.h"

enum { UNBIND_TIMEOUT_MS = 1000 };

struct listener {
    struct network *network;
    struct listener *next;
    struct listener_events events;
    struct socket socket, monitor;
    struct routes routes;
    unsigned port;
    char zap_domain[NAME_BYTES];
    char token[TOKEN_LENGTH + 1];
    json_t *salts; /* that have been taken, as keys */
};

static void end_routes(struct listener *listener, int descriptor, uint64_t through) {
    routes_end(&listener->routes, descriptor, through);
    watch_again(listener->socket.watch);
}

/* ---- Admission */

static void explain_failed_handshake(struct listener *listener, uint32_t code) {
    if (code == ZMQ_PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC)
        network_complain(listener->network, COMPLAINT_SECRET,
                         "refused a peer on port %u: wrong secret", listener->port);
    else
        network_complain(listener->network, COMPLAINT_HANDSHAKE, "refused a peer on port %u: %s",
                         listener->port,
                         code == ZMQ_PROTOCOL_ERROR_ZMTP_MECHANISM_MISMATCH
                             ? "it does not agree on how to be admitted"
                             : "it does not speak our protocol");
}

static bool read_event(void *context) {
    struct listener *listener = context;
    struct socket_event event;
    if (!socket_receive_event(&listener->monitor, &event))
        return false;
    if (event.kind == ZMQ_EVENT_DISCONNECTED)
        end_routes(listener, (int)event.value, listener->network->last_number);
    else if (event.kind == ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL)
        explain_failed_handshake(listener, event.value);
    return true;
}

struct listener *listener_find(const struct network *network, const char *zap_domain) {
    struct listener *listener = network->listeners;
    while (listener && strcmp(listener->zap_domain, zap_domain) != 0)
        listener = listener->next;
    return listener;
}

static bool is_equal(const void *shown, size_t shown_bytes, const void *expected, size_t bytes) {
    return shown_bytes == bytes && sodium_memcmp(shown, expected, bytes) == 0;
}

static bool take_salt(struct listener *listener, const char *salt, const void *proof,
                      size_t proof_bytes) {
    char expected[PROOF_LENGTH + 1];
    token_prove(expected, listener->token, salt);
    if (strlen(salt) != SALT_LENGTH || !is_equal(proof, proof_bytes, expected, PROOF_LENGTH) ||
        json_object_get(listener->salts, salt))
        return false;
    require_memory(json_object_set_new_nocheck(listener->salts, salt, json_null()) == 0);
    return true;
}

uint64_t listener_admit(struct listener *listener, const char *peer, const char *salt,
                        const void *credential, size_t credential_bytes) {
    struct network *network = listener->network;
    const struct key_pair *keys = &network->dialer_keys;
    bool by_token = listener->token[0];
    if (by_token
            ? !take_salt(listener, salt, credential, credential_bytes)
            : !is_equal(credential, credential_bytes, keys->public_key, sizeof keys->public_key)) {
        network_complain(network, by_token ? COMPLAINT_TOKEN : COMPLAINT_SECRET,
                         "refused %s on port %u: wrong %s", peer, listener->port,
                         by_token ? "token" : "secret");
        return 0;
    }
    while (read_event(listener))
        ;
    return ++network->last_number;
}

/* ---- Messages */

/* False if the peer has gone. */
static bool begin_message(struct listener *listener, const struct route *route) {
    return socket_send(&listener->socket, route->identity, sizeof route->identity, true);
}

void listener_send(struct listener *listener, uint64_t number, const Message *message) {
    const struct route *route = routes_find(&listener->routes, number);
    struct slice packed = route ? parcel_pack(listener->network, message, NULL) : (struct slice){0};
    if (!packed.data)
        return;
    if (begin_message(listener, route))
        parcel_send(&listener->socket, route->seal, &packed, NULL);
    else
        end_routes(listener, route->descriptor, number);
}

/* The route that a message came by, or NULL if it has been reported lost or is not one of ours. */
static const struct route *route_of(struct listener *listener, zmq_msg_t *identity) {
    const char *user = zmq_msg_gets(identity, "User-Id");
    char *salt = NULL;
    struct route route = {.number = user ? strtoull(user, &salt, 10) : 0};
    const struct route *known = routes_find(&listener->routes, route.number);
    if (known || !route.number)
        return known;

    route.descriptor = zmq_msg_get(identity, ZMQ_SRCFD);
    if (route.descriptor < 0 || zmq_msg_size(identity) != sizeof route.identity)
        return NULL;
    memcpy(route.identity, zmq_msg_data(identity), sizeof route.identity);
    route.seal = seal_new(listener->token, salt + 1, false);
    if (!routes_add(&listener->routes, &route))
        seal_free(route.seal);
    return routes_find(&listener->routes, route.number);
}

static void drop_rest(struct listener *listener, zmq_msg_t *frame) {
    while (zmq_msg_more(frame) && socket_receive(&listener->socket, frame))
        ;
    listener->network->dropped++;
    network_complain(listener->network, COMPLAINT_MALFORMED,
                     "dropped a message that came by no live connection");
}

/* A ROUTER cannot hang up on one peer. The peer does, when it gets a frame that has no seal. */
static void cut_off(struct listener *listener, const struct route *route) {
    if (begin_message(listener, route))
        socket_send(&listener->socket, "", 0, false);
    end_routes(listener, route->descriptor, route->number);
}

/* Returns the route of a parcel that is to be delivered, and otherwise 0. */
static uint64_t receive_rest(struct listener *listener, zmq_msg_t *identity,
                             struct parcel **parcel) {
    const struct route *route = route_of(listener, identity);
    if (!route) {
        drop_rest(listener, identity);
        return 0;
    }
    parcel_receive(listener->network, &listener->socket, route->seal, parcel);
    if (seal_is_broken(route->seal))
        cut_off(listener, route);
    if (!*parcel || !parcel_is_foreign(listener->network, *parcel))
        return *parcel ? route->number : 0;

    struct error cause;
    parcel_reject(listener->network, *parcel, zmq_msg_gets(identity, "Peer-Address"), &cause);
    /* Any message will do: its envelope tells the peer our job and version. */
    listener_send(listener, route->number, WIRE(PING, ping, PART(Ping, ping, .id = 0), 0, 0));
    return 0;
}

static bool report_lost(struct listener *listener) {
    uint64_t route = routes_take_ended(&listener->routes);
    if (route && listener->events.lost)
        listener->events.lost(listener->events.context, route);
    return route;
}

static bool read_message(void *context) {
    struct listener *listener = context;
    zmq_msg_t identity;
    zmq_msg_init(&identity);
    struct parcel *parcel = NULL;
    bool received = socket_receive(&listener->socket, &identity);
    uint64_t route = received ? receive_rest(listener, &identity, &parcel) : 0;
    zmq_msg_close(&identity);

    if (route)
        listener->events.received(listener->events.context, route, parcel);
    return received || report_lost(listener);
}

/* ---- Opening and closing */

static void demand_credentials(struct listener *listener, enum protection protection) {
    struct socket *socket = &listener->socket;
    struct network *network = listener->network;
    snprintf(listener->zap_domain, sizeof listener->zap_domain, "%" PRIu64, ++network->last_number);
    socket_set_bytes(socket, ZMQ_ZAP_DOMAIN, listener->zap_domain, strlen(listener->zap_domain));
    if (protection == BY_SECRET) {
        socket_set(socket, ZMQ_CURVE_SERVER, 1);
        socket_set_bytes(socket, ZMQ_CURVE_SECRETKEY, network->listener_keys.secret_key,
                         sizeof network->listener_keys.secret_key);
    } else {
        token_draw(listener->token, protection == BY_TOKEN_SEALED);
        listener->salts = json_object();
        socket_set(socket, ZMQ_PLAIN_SERVER, 1);
    }
}

/* On success the descriptor is ZeroMQ's. */
static bool start(struct listener *listener, int descriptor, enum protection protection) {
    const int events =
        ZMQ_EVENT_DISCONNECTED | ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL | ZMQ_EVENT_CLOSED;
    struct socket *socket = &listener->socket;
    if (!socket_open(socket, listener->network, ZMQ_ROUTER, read_message, listener) ||
        !socket_monitor(&listener->monitor, listener->network, socket, events, read_event))
        return false;
    network_configure(socket, false);
    demand_credentials(listener, protection);
    socket_set(socket, ZMQ_ROUTER_MANDATORY, 1);
    socket_set(socket, ZMQ_USE_FD, descriptor);
    /* Given a descriptor, it takes no more from the address than the transport. */
    return TEMP_FAILURE_RETRY(zmq_bind(socket->zmq, "tcp://*:*")) == 0;
}

static void destroy(struct listener *listener) {
    socket_close(&listener->socket, &listener->monitor);
    routes_release(&listener->routes);
    json_decref(listener->salts);
    free(listener);
}

struct listener *listener_open(struct network *network, const char *host, unsigned port,
                               enum protection protection, const struct listener_events *events,
                               struct error *error) {
    struct address address = {.port = port};
    SET_TEXT(address.host, host);
    int descriptor = address_listen(&address, error);
    if (descriptor < 0)
        return NULL;

    struct listener *listener = allocate(1, sizeof *listener);
    *listener = (struct listener){
        .network = network, .next = network->listeners, .events = *events, .port = address.port};
    if (!start(listener, descriptor, protection)) {
        error_set_errno(error, "cannot listen on port %u", address.port);
        close(descriptor);
        destroy(listener);
        return NULL;
    }
    network->listeners = listener;
    return listener;
}

/* The I/O thread closes the port. Waiting for that lets the caller open it again at once. */
static void give_up_port(struct listener *listener) {
    char endpoint[ADDRESS_BYTES];
    zmq_getsockopt(listener->socket.zmq, ZMQ_LAST_ENDPOINT, endpoint, &(size_t){sizeof endpoint});
    if (TEMP_FAILURE_RETRY(zmq_unbind(listener->socket.zmq, endpoint)) != 0)
        return;
    zmq_pollitem_t monitor = {.socket = listener->monitor.zmq, .events = ZMQ_POLLIN};
    struct socket_event event = {0};
    while (event.kind != ZMQ_EVENT_CLOSED &&
           TEMP_FAILURE_RETRY(zmq_poll(&monitor, 1, UNBIND_TIMEOUT_MS)) > 0)
        socket_receive_event(&listener->monitor, &event);
}

void listener_close(struct listener *listener) {
    if (!listener)
        return;
    struct listener **place = &listener->network->listeners;
    while (*place != listener)
        place = &(*place)->next;
    *place = listener->next;
    give_up_port(listener);
    destroy(listener);
}

unsigned listener_port(const struct listener *listener) {
    return listener->port;
}

const char *listener_token(const struct listener *listener) {
    return listener->token;
}
