#include "services/drill/relay.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/io/address.h"
#include "common/io/clock.h"
#include "common/io/files.h"

enum { READ_BYTES = 64 * KIB, RETRY_MS = 2, CONNECT_TIMEOUT_US = 100000 };
enum { DIALER, LISTENER };

/* Services bound what they have in flight, and so how many of these wait. */
struct segment {
    STAILQ_ENTRY(segment) entry;
    uint64_t due_ms;
    size_t bytes, sent; /* no bytes stand for the end of the stream */
    char data[];
};

struct side {
    struct connection *connection;
    int socket; /* -1 while the listener has not answered */
    struct watch *watch;
    STAILQ_HEAD(, segment) sent; /* by this side, and not yet delivered */
};

struct connection {
    LIST_ENTRY(connection) entry;
    struct route *route;
    struct side sides[2];
};

struct route {
    SLIST_ENTRY(route) entry;
    struct relay *relay;
    char dialer[NAME_BYTES];
    unsigned port, own_port;
    int socket;
    struct watch *watch;
};

struct relay {
    struct loop *loop;
    SLIST_HEAD(, route) routes;
    LIST_HEAD(, connection) connections;
    struct owner {
        char name[NAME_BYTES];
        unsigned port;
    } * owners;
    struct hindrance *hindrances;
    size_t owner_count, owner_capacity, hindrance_count, hindrance_capacity;
};

struct relay *relay_new(struct loop *loop) {
    struct relay *relay = allocate(1, sizeof *relay);
    relay->loop = loop;
    return relay;
}

void relay_note_listener(struct relay *relay, const char *process, unsigned port) {
    relay->owners = reserve(relay->owners, &relay->owner_capacity, relay->owner_count + 1,
                            sizeof *relay->owners);
    SET_TEXT(relay->owners[relay->owner_count].name, process);
    relay->owners[relay->owner_count++].port = port;
}

/* NULL if no process of the job has listened there. */
static const char *listener_name(const struct route *route) {
    for (size_t i = route->relay->owner_count; i-- > 0;)
        if (route->relay->owners[i].port == route->port)
            return route->relay->owners[i].name;
    return NULL;
}

/* ---- Hindrances */

static bool is_between(const struct hindrance *hindrance, const char *process, const char *peer) {
    return strcmp(hindrance->process, process) == 0 &&
           (!*hindrance->peer || strcmp(hindrance->peer, peer) == 0);
}

static bool hinders(const struct hindrance *hindrance, const struct route *route, int sender) {
    const char *names[] = {[DIALER] = route->dialer, [LISTENER] = listener_name(route)};
    if (!names[LISTENER])
        return false;
    const char *from = names[sender], *to = names[!sender];
    return (hindrance->direction != DIRECTION_IN && is_between(hindrance, from, to)) ||
           (hindrance->direction != DIRECTION_OUT && is_between(hindrance, to, from));
}

static bool touches(const struct hindrance *hindrance, const struct connection *connection) {
    return connection->sides[LISTENER].socket >= 0 &&
           (hinders(hindrance, connection->route, DIALER) ||
            hinders(hindrance, connection->route, LISTENER));
}

void relay_hinder(struct relay *relay, const struct hindrance *hindrance) {
    relay->hindrances = reserve(relay->hindrances, &relay->hindrance_capacity,
                                relay->hindrance_count + 1, sizeof *relay->hindrances);
    relay->hindrances[relay->hindrance_count++] = *hindrance;
}

static uint64_t arrival_ms(const struct route *route, int sender, uint64_t now_ms) {
    uint64_t due_ms = now_ms;
    for (size_t i = 0; i < route->relay->hindrance_count; i++) {
        const struct hindrance *hindrance = &route->relay->hindrances[i];
        if (now_ms < hindrance->end_ms && hinders(hindrance, route, sender))
            due_ms =
                MAX(due_ms, hindrance->delay_ms ? now_ms + hindrance->delay_ms : hindrance->end_ms);
    }
    return due_ms;
}

/* ---- Connections */

static void drop_first(struct side *side) {
    struct segment *segment = STAILQ_FIRST(&side->sent);
    STAILQ_REMOVE_HEAD(&side->sent, entry);
    free(segment);
}

static void close_connection(struct connection *connection) {
    for (struct side *side = connection->sides; side < connection->sides + 2; side++) {
        watch_end(side->watch);
        close_if_open(side->socket);
        while (!STAILQ_EMPTY(&side->sent))
            drop_first(side);
    }
    LIST_REMOVE(connection, entry);
    free(connection);
}

static void on_readable(void *context) {
    struct side *side = context;
    char data[READ_BYTES];
    ssize_t count = recv(side->socket, data, sizeof data, MSG_DONTWAIT);
    if (count < 0 && errno == EAGAIN)
        return;
    struct connection *connection = side->connection;
    size_t bytes = (size_t)MAX(count, 0);
    struct segment *segment = allocate(1, sizeof *segment + bytes);
    segment->bytes = bytes;
    segment->due_ms = arrival_ms(connection->route, (int)(side - connection->sides), clock_ms());
    memcpy(segment->data, data, bytes);
    STAILQ_INSERT_TAIL(&side->sent, segment, entry);
    if (!bytes) {
        watch_end(side->watch);
        side->watch = NULL;
    }
}

static void take_socket(struct side *side, int socket) {
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    side->socket = socket;
    side->watch = loop_watch(side->connection->route->relay->loop, socket, on_readable, side);
}

static void on_knock(void *context) {
    struct route *route = context;
    int socket = accept4(route->socket, NULL, NULL, SOCK_CLOEXEC);
    if (socket < 0)
        return;
    struct connection *connection = allocate(1, sizeof *connection);
    connection->route = route;
    for (struct side *side = connection->sides; side < connection->sides + 2; side++) {
        *side = (struct side){.connection = connection, .socket = -1};
        STAILQ_INIT(&side->sent);
    }
    take_socket(&connection->sides[DIALER], socket);
    LIST_INSERT_HEAD(&route->relay->connections, connection, entry);
}

static bool reach_listener(struct connection *connection) {
    const struct sockaddr_in address = {.sin_family = AF_INET,
                                        .sin_port = htons(connection->route->port),
                                        .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int onward =
        listener_name(connection->route) ? socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0) : -1;
    if (onward < 0)
        return false;
    const struct timeval patience = {.tv_usec = CONNECT_TIMEOUT_US};
    setsockopt(onward, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    if (connect(onward, (const struct sockaddr *)&address, sizeof address) != 0) {
        close(onward);
        return false;
    }
    take_socket(&connection->sides[LISTENER], onward);
    return true;
}

/* False once the end of the stream is due. */
static bool deliver(struct side *from, const struct side *to, uint64_t now_ms, uint64_t *next_ms) {
    for (struct segment *segment; (segment = STAILQ_FIRST(&from->sent)); drop_first(from)) {
        if (segment->due_ms > now_ms) {
            *next_ms = MIN(*next_ms, segment->due_ms);
            return true;
        }
        if (!segment->bytes)
            return false;
        ssize_t count = send(to->socket, segment->data + segment->sent,
                             segment->bytes - segment->sent, MSG_DONTWAIT | MSG_NOSIGNAL);
        bool is_gone = count < 0 && errno != EAGAIN; /* its own stream will end, and say so */
        segment->sent += (size_t)MAX(count, 0);
        if (!is_gone && segment->sent < segment->bytes) {
            *next_ms = MIN(*next_ms, now_ms + 1);
            return true;
        }
    }
    return true;
}

/* While nobody listens, the dialer is kept waiting. It would take prompt hang-ups for a refusal of
 * its secret. */
static bool pump_connection(struct connection *connection, uint64_t now_ms, uint64_t *next_ms) {
    struct side *dialer = &connection->sides[DIALER], *listener = &connection->sides[LISTENER];
    if (listener->socket < 0 && !reach_listener(connection)) {
        *next_ms = MIN(*next_ms, now_ms + RETRY_MS);
        return dialer->watch;
    }
    return deliver(dialer, listener, now_ms, next_ms) && deliver(listener, dialer, now_ms, next_ms);
}

uint64_t relay_pump(struct relay *relay, uint64_t now_ms) {
    uint64_t next_ms = UINT64_MAX;
    for (struct connection *connection = LIST_FIRST(&relay->connections), *next; connection;
         connection = next) {
        next = LIST_NEXT(connection, entry);
        if (!pump_connection(connection, now_ms, &next_ms))
            close_connection(connection);
    }
    return next_ms;
}

bool relay_has_link(const struct relay *relay, const struct hindrance *hindrance) {
    const struct connection *connection;
    LIST_FOREACH(connection, &relay->connections, entry) {
        if (touches(hindrance, connection))
            return true;
    }
    return false;
}

void relay_reset(struct relay *relay, const struct hindrance *hindrance) {
    const struct linger abruptly = {.l_onoff = 1};
    for (struct connection *connection = LIST_FIRST(&relay->connections), *next; connection;
         connection = next) {
        next = LIST_NEXT(connection, entry);
        if (!touches(hindrance, connection))
            continue;
        for (struct side *side = connection->sides; side < connection->sides + 2; side++)
            setsockopt(side->socket, SOL_SOCKET, SO_LINGER, &abruptly, sizeof abruptly);
        close_connection(connection);
    }
}

/* ---- Routes */

unsigned relay_route(struct relay *relay, const char *process, unsigned port) {
    struct route *route;
    SLIST_FOREACH(route, &relay->routes, entry) {
        if (route->port == port && strcmp(route->dialer, process) == 0)
            return route->own_port;
    }
    struct address address = {.host = "127.0.0.1"};
    struct error ignored;
    int socket = address_listen(&address, &ignored);
    if (socket < 0)
        return 0;
    route = allocate(1, sizeof *route);
    *route =
        (struct route){.relay = relay, .port = port, .own_port = address.port, .socket = socket};
    SET_TEXT(route->dialer, process);
    route->watch = loop_watch(relay->loop, socket, on_knock, route);
    SLIST_INSERT_HEAD(&relay->routes, route, entry);
    return route->own_port;
}

void relay_free(struct relay *relay) {
    if (!relay)
        return;
    for (struct connection *connection = LIST_FIRST(&relay->connections), *next; connection;
         connection = next) {
        next = LIST_NEXT(connection, entry);
        close_connection(connection);
    }
    for (struct route *route; (route = SLIST_FIRST(&relay->routes)); free(route)) {
        SLIST_REMOVE_HEAD(&relay->routes, entry);
        watch_end(route->watch);
        close(route->socket);
    }
    free(relay->owners);
    free(relay->hindrances);
    free(relay);
}
