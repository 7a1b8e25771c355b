/* What the files behind link.h share.
 *
 *   link_network.c   the ZeroMQ context, the keys, and the options that every socket has
 *   link_socket.c    a ZeroMQ socket in the loop, and its monitor
 *   link_parcel.c    messages and payloads as frames, and back
 *   link_token.c     what a token proves, and the keys that it gives
 *   link_seal.c      frames encrypted with those keys
 *   link_zap.c       ZeroMQ's question whether a peer may come in
 *   link_listener.c  admission, and messages by route
 *   link_routes.c    a listener's table of peers
 *   link_dialer.c    attempts to connect, and what their failures mean */
#ifndef REKNIT_IO_LINK_PRIVATE_H
#define REKNIT_IO_LINK_PRIVATE_H

#include <sodium.h>
#include <zmq.h>

#include "common/io/link.h"
#include "common/io/link_seal.h"
#include "common/io/link_token.h"

/* ZeroMQ has one limit on a frame, and it holds before the handshake as after. So this is what a
 * stranger can make us allocate for each connection, and whatever is longer travels in pieces. */
#define FRAME_BYTES MIB

enum { HANDSHAKE_TIMEOUT_MS = 3000 };

/* ---- link_socket.c */

/* Does one piece of work, and returns false if there was none. Whatever may close the socket, such
 * as a call to link.h's user, must be the last thing that it does. */
typedef bool socket_step(void *context);

struct socket {
    void *zmq; /* NULL while closed */
    struct watch *watch;
    socket_step *step;
    void *context;
    bool *closed; /* while it is being served: how to tell the server that it is gone */
};

struct socket_event {
    uint16_t kind; /* ZMQ_EVENT_... */
    uint32_t value;
};

/* These two return false, with errno set, when the process has no descriptors left. */
bool socket_open(struct socket *socket, struct network *network, int type, socket_step *step,
                 void *context);
bool socket_monitor(struct socket *monitor, struct network *network, const struct socket *subject,
                    int event_kinds, socket_step *step);
/* Either may be closed already, and `monitor` may be NULL. */
void socket_close(struct socket *socket, struct socket *monitor);

void socket_set(struct socket *socket, int option, int value);
void socket_set_bytes(struct socket *socket, int option, const void *value, size_t bytes);

/* None of these blocks, and each that returns false has set errno. */
bool socket_send_frame(struct socket *socket, zmq_msg_t *frame, bool more); /* takes the frame */
bool socket_send(struct socket *socket, const void *data, size_t bytes, bool more);
bool socket_receive(struct socket *socket, zmq_msg_t *frame);
bool socket_receive_event(struct socket *monitor, struct socket_event *event);

/* ---- link_network.c */

/* Each has its own limit on lines logged, so that a flood of one cannot hide another. */
enum complaint {
    COMPLAINT_MALFORMED,
    COMPLAINT_OVERSIZED,
    COMPLAINT_SECRET,
    COMPLAINT_TOKEN,
    COMPLAINT_FORGED,
    COMPLAINT_JOB,
    COMPLAINT_VERSION,
    COMPLAINT_HANDSHAKE,
    COMPLAINT_REFUSED,
    COMPLAINT_REDIAL,
    COMPLAINT_COUNT
};

struct key_pair {
    uint8_t public_key[crypto_box_PUBLICKEYBYTES];
    uint8_t secret_key[crypto_box_SECRETKEYBYTES];
};

struct network {
    struct loop *loop;
    void *context;
    uint64_t job;
    struct key_pair listener_keys, dialer_keys;
    uint64_t last_number; /* of routes, listeners and monitors, which all count up from here */
    uint64_t dropped;
    uint64_t quiet_until_ms[COMPLAINT_COUNT];

    struct socket zap;
    struct listener *listeners;

    struct parcel *spare_parcels;
    uint8_t *packed; /* the message being sent */
    size_t packed_capacity;
};

/* Sets what both ends of a link have in common. */
void network_configure(struct socket *socket, bool looks_up_names);
/* Ends the process if not: a message left out in silence would break the promise of link.h. */
void require_memory(bool obtained);
void network_complain(struct network *network, enum complaint complaint, const char *format, ...)
    PRINTF_LIKE(3, 4);

/* ---- link_parcel.c */

/* The bytes of a message of this job, which last until the next call. They are NULL if the message
 * or the payload is too large, which is then counted and logged. */
struct slice parcel_pack(struct network *network, const Message *message,
                         const struct slice *payload);
/* Copies `packed`, and may lend `payload`. That and the seal may be NULL. */
void parcel_send(struct socket *socket, struct seal *seal, const struct slice *packed,
                 const struct slice *payload);

/* False if nothing was there. Otherwise `*parcel` is NULL if what came had to be dropped. */
bool parcel_receive(struct network *network, struct socket *socket, struct seal *seal,
                    struct parcel **parcel);
/* Whether it is of another version or job. */
bool parcel_is_foreign(const struct network *network, const struct parcel *parcel);
/* Counts, logs and releases a foreign parcel, and says why. */
void parcel_reject(struct network *network, struct parcel *parcel, const char *peer,
                   struct error *cause);
void parcel_free_spares(struct network *network);

/* ---- link_zap.c */

bool zap_start(struct network *network, struct error *error);

/* ---- link_listener.c */

struct listener *listener_find(const struct network *network, const char *zap_domain); /* or NULL */
/* Returns the route for a peer that shows the dialers' key, or a new salt and its proof, and 0 for
 * any other. */
uint64_t listener_admit(struct listener *listener, const char *peer, const char *salt,
                        const void *credential, size_t credential_bytes);

#endif
