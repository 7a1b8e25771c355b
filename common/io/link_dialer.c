/* Each attempt to connect has a socket of its own, and we redial, not ZeroMQ. It would give up
 * after some failures. After others it would send the tail of one connection's queue down the next,
 * so that a peer saw messages whose predecessors were lost. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "common/io/address.h"
#include "common/io/clock.h"
#include "common/io/link_private.h"

enum {
    FIRST_PAUSE_MS = 10,
    LONGEST_PAUSE_MS = 100,
    CONNECT_TIMEOUT_MS = 1000,
    /* With its reconnection turned off, ZeroMQ would discard a peer's last messages unread. */
    NEVER_MS = 7 * 24 * 60 * 60 * 1000,
    /* A listener answers a wrong secret by hanging up, and one that dies does the same. But a dead
     * one stops accepting, and a frozen one lets the handshake run out of time. */
    HANG_UPS_FOR_REFUSAL = 3,
    PROMPT_HANG_UP_MS = HANDSHAKE_TIMEOUT_MS / 2,
};

/* A message that waits for a connection. */
struct letter {
    STAILQ_ENTRY(letter) entry;
    struct slice packed, payload;
    uint8_t bytes[];
};

struct attempt {
    struct socket socket, monitor;
    struct seal *seal;
    uint64_t started_ms;
    bool connected, token_refused, broken;
};

struct link {
    struct network *network;
    struct link_events events;
    char address[ADDRESS_BYTES];
    char token[TOKEN_LENGTH + 1];
    bool has_name, ipv6;

    struct attempt attempt;
    STAILQ_HEAD(, letter) letters;
    int timer;
    struct watch *timer_watch;
    int pause_ms;
    int hang_ups; /* in a row */
};

/* ---- Sending */

static void keep_letter(struct link *link, const struct slice *packed,
                        const struct slice *payload) {
    struct letter *letter = allocate(1, sizeof *letter + packed->bytes);
    memcpy(letter->bytes, packed->data, packed->bytes);
    letter->packed = (struct slice){.data = letter->bytes, .bytes = packed->bytes};
    if (payload && payload->bytes)
        letter->payload = (struct slice){block_hold(payload->block), payload->data, payload->bytes};
    STAILQ_INSERT_TAIL(&link->letters, letter, entry);
}

/* Sends them if there is a connection, and lets go of them either way. */
static void clear_letters(struct link *link) {
    struct letter *letter;
    while ((letter = STAILQ_FIRST(&link->letters))) {
        STAILQ_REMOVE_HEAD(&link->letters, entry);
        if (link->attempt.connected)
            parcel_send(&link->attempt.socket, link->attempt.seal, &letter->packed,
                        &letter->payload);
        block_drop(letter->payload.block);
        free(letter);
    }
}

void link_send(struct link *link, const Message *message, const struct slice *payload) {
    struct slice packed = parcel_pack(link->network, message, payload);
    if (!packed.data)
        return;
    if (link->attempt.connected)
        parcel_send(&link->attempt.socket, link->attempt.seal, &packed, payload);
    else
        keep_letter(link, &packed, payload);
}

/* ---- How an attempt ends */

static void end_attempt(struct link *link) {
    socket_close(&link->attempt.socket, &link->attempt.monitor);
    seal_free(link->attempt.seal);
    link->attempt = (struct attempt){0};
}

static void redial_after(struct link *link, int pause_ms) {
    end_attempt(link);
    /* A time of zero would stop the timer. */
    const struct itimerspec when = {.it_value.tv_nsec = MAX(pause_ms * 1000000L, 1)};
    timerfd_settime(link->timer, 0, &when, NULL);
}

static void redial_backing_off(struct link *link) {
    redial_after(link, link->pause_ms);
    link->pause_ms = MIN(2 * link->pause_ms, LONGEST_PAUSE_MS);
}

static void report_refusal(struct link *link, const struct error *cause) {
    if (link->events.refused)
        link->events.refused(link->events.context, cause->text);
}

/* ZeroMQ tries only one address of a name, so we ask for each kind in turn. */
static void after_no_answer(struct link *link) {
    link->hang_ups = 0;
    link->ipv6 ^= link->has_name;
    if (link->has_name && link->ipv6)
        redial_after(link, 0);
    else
        redial_backing_off(link);
}

static void after_failed_handshake(struct link *link) {
    bool prompt = clock_ms() - link->attempt.started_ms < PROMPT_HANG_UP_MS;
    link->hang_ups = prompt ? MIN(link->hang_ups + 1, HANG_UPS_FOR_REFUSAL) : 0;
    bool refused = link->attempt.token_refused || link->hang_ups == HANG_UPS_FOR_REFUSAL;
    redial_after(link, LONGEST_PAUSE_MS);
    if (!refused)
        return;

    struct error cause;
    if (link->token[0])
        error_set(&cause, "wrong token: %s does not accept ours", link->address);
    else
        error_set(&cause, "wrong secret: %s has another, or is not a reknit job", link->address);
    network_complain(link->network, COMPLAINT_REFUSED, "refused: %s", cause.text);
    report_refusal(link, &cause);
}

static bool report_lost(struct link *link) {
    if (!link->attempt.broken)
        return false;
    redial_backing_off(link);
    if (link->events.lost)
        link->events.lost(link->events.context);
    return true;
}

/* ---- An attempt */

static void after_handshake(struct link *link) {
    link->attempt.connected = true;
    link->pause_ms = FIRST_PAUSE_MS;
    link->hang_ups = 0;
    clear_letters(link);
    if (link->events.connected)
        link->events.connected(link->events.context);
}

static bool read_event(void *context) {
    struct link *link = context;
    struct attempt *attempt = &link->attempt;
    struct socket_event event;
    if (!socket_receive_event(&attempt->monitor, &event))
        return false;

    if (attempt->connected) { /* what the peer sent last is still to be read */
        attempt->broken = true;
        watch_again(attempt->socket.watch);
    } else if (event.kind == ZMQ_EVENT_HANDSHAKE_SUCCEEDED) {
        after_handshake(link);
    } else if (event.kind == ZMQ_EVENT_HANDSHAKE_FAILED_AUTH) {
        attempt->token_refused = true;
    } else if (event.kind == ZMQ_EVENT_DISCONNECTED) {
        after_failed_handshake(link);
    } else {
        after_no_answer(link);
    }
    return true;
}

static bool read_message(void *context) {
    struct link *link = context;
    struct parcel *parcel;
    bool received =
        parcel_receive(link->network, &link->attempt.socket, link->attempt.seal, &parcel);
    link->attempt.broken |= seal_is_broken(link->attempt.seal);
    if (!received || seal_is_broken(link->attempt.seal))
        return report_lost(link);

    if (parcel && parcel_is_foreign(link->network, parcel)) {
        struct error cause;
        parcel_reject(link->network, parcel, link->address, &cause);
        report_refusal(link, &cause);
    } else if (parcel) {
        link->events.received(link->events.context, parcel);
    }
    return true;
}

static void show_token(struct link *link) {
    char salt[SALT_LENGTH + 1], proof[PROOF_LENGTH + 1];
    token_draw_salt(salt);
    token_prove(proof, link->token, salt);
    socket_set_bytes(&link->attempt.socket, ZMQ_PLAIN_USERNAME, salt, SALT_LENGTH);
    socket_set_bytes(&link->attempt.socket, ZMQ_PLAIN_PASSWORD, proof, PROOF_LENGTH);
    link->attempt.seal = seal_new(link->token, salt, true);
}

static void show_keys(struct link *link) {
    struct socket *socket = &link->attempt.socket;
    const struct key_pair *ours = &link->network->dialer_keys;
    const struct key_pair *theirs = &link->network->listener_keys;

    socket_set_bytes(socket, ZMQ_CURVE_SERVERKEY, theirs->public_key, sizeof theirs->public_key);
    socket_set_bytes(socket, ZMQ_CURVE_PUBLICKEY, ours->public_key, sizeof ours->public_key);
    socket_set_bytes(socket, ZMQ_CURVE_SECRETKEY, ours->secret_key, sizeof ours->secret_key);
}

static bool start_attempt(struct link *link, struct error *error) {
    const int events = ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_HANDSHAKE_FAILED_AUTH |
                       ZMQ_EVENT_DISCONNECTED | ZMQ_EVENT_CONNECT_RETRIED;
    struct socket *socket = &link->attempt.socket;
    if (!socket_open(socket, link->network, ZMQ_DEALER, read_message, link) ||
        !socket_monitor(&link->attempt.monitor, link->network, socket, events, read_event))
        return fail_errno(error, "cannot dial %s", link->address);
    network_configure(socket, link->has_name);
    if (link->token[0])
        show_token(link);
    else
        show_keys(link);
    socket_set(socket, ZMQ_IPV6, link->ipv6);
    socket_set(socket, ZMQ_CONNECT_TIMEOUT, CONNECT_TIMEOUT_MS);
    socket_set(socket, ZMQ_RECONNECT_IVL, NEVER_MS);

    char endpoint[sizeof "tcp://" + ADDRESS_BYTES];
    snprintf(endpoint, sizeof endpoint, "tcp://%s", link->address);
    link->attempt.started_ms = clock_ms();
    return TEMP_FAILURE_RETRY(zmq_connect(socket->zmq, endpoint)) == 0 ||
           fail_errno(error, "cannot dial %s", link->address);
}

static void redial(void *context) {
    struct link *link = context;
    uint64_t expirations;
    struct error error;
    if (read(link->timer, &expirations, sizeof expirations) < 0 || start_attempt(link, &error))
        return;
    network_complain(link->network, COMPLAINT_REDIAL, "%s", error.text);
    redial_after(link, LONGEST_PAUSE_MS);
}

/* ---- Opening and closing */

static bool set_destination(struct link *link, const char *text, const char *token,
                            struct error *error) {
    struct address address;
    if (!address_parse(&address, text, error))
        return false;
    if (!address.host[0] || !address.port)
        return fail(error, "cannot dial %s: it needs both a host and a port", text);
    if (strlen(token) >= sizeof link->token)
        return fail(error, "cannot dial %s: its token is too long to be one of ours", text);
    address_format(&address, link->address);
    SET_TEXT(link->token, token);
    link->has_name = !host_is_numeric(address.host);
    link->ipv6 = strchr(address.host, ':');
    return true;
}

static bool start_timer(struct link *link, struct error *error) {
    link->timer = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);
    if (link->timer < 0)
        return fail_errno(error, "cannot dial %s", link->address);
    link->timer_watch = loop_watch(link->network->loop, link->timer, redial, link);
    return true;
}

struct link *link_dial(struct network *network, const char *address, const char *token,
                       const struct link_events *events, struct error *error) {
    struct link *link = allocate(1, sizeof *link);
    *link = (struct link){.network = network, .events = *events, .pause_ms = FIRST_PAUSE_MS};
    STAILQ_INIT(&link->letters);
    if (set_destination(link, address, token, error) && start_timer(link, error) &&
        start_attempt(link, error))
        return link;
    link_close(link);
    return NULL;
}

void link_close(struct link *link) {
    if (!link)
        return;
    end_attempt(link);
    clear_letters(link);
    if (link->timer_watch) {
        watch_end(link->timer_watch);
        close(link->timer);
    }
    free(link);
}
