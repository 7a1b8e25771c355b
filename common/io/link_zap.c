/* The ZeroMQ Authentication Protocol (rfc.zeromq.org/spec/27). Without a handler, a listener would
 * admit any key and any password. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/io/link_private.h"

/* The frames of a request. CURVE shows a key. PLAIN shows a name and a password, which are a salt
 * and its proof. */
enum field {
    VERSION,
    REQUEST_ID,
    DOMAIN,
    PEER,
    ROUTING_ID,
    MECHANISM,
    KEY_OR_SALT,
    PROOF,
    FIELD_COUNT
};

struct field_value {
    char text[256]; /* ZMTP gives each of them a length of one byte */
    size_t bytes;
};

static bool receive_request(struct socket *zap, struct field_value request[FIELD_COUNT]) {
    zmq_msg_t frame;
    zmq_msg_init(&frame);
    size_t count = 0;
    for (bool more = true; more && socket_receive(zap, &frame); more = zmq_msg_more(&frame)) {
        struct field_value *value = &request[MIN(count, PROOF)];
        value->bytes = MIN(zmq_msg_size(&frame), sizeof value->text - 1);
        memcpy(value->text, zmq_msg_data(&frame), value->bytes);
        value->text[value->bytes] = '\0';
        count++;
    }
    zmq_msg_close(&frame);
    return count > 0;
}

/* The route and the salt go back as the user's id, which ZeroMQ then shows on each of the peer's
 * messages. */
static bool answer_request(void *context) {
    struct network *network = context;
    struct field_value request[FIELD_COUNT] = {0};
    if (!receive_request(&network->zap, request))
        return false;
    struct listener *listener = listener_find(network, request[DOMAIN].text);
    bool has_proof = request[PROOF].bytes;
    const char *salt = has_proof ? request[KEY_OR_SALT].text : "";
    const struct field_value *credential = &request[has_proof ? PROOF : KEY_OR_SALT];
    uint64_t route = listener ? listener_admit(listener, request[PEER].text, salt, credential->text,
                                               credential->bytes)
                              : 0;
    char user[NAME_BYTES];
    snprintf(user, sizeof user, "%" PRIu64 " %s", route, salt);

    /* A listener that has closed meanwhile refuses nobody: 300 is a failure that will pass. */
    const char *status = route ? "200" : listener ? "400" : "300";
    const char *reply[] = {"1.0", request[REQUEST_ID].text, status, "", user, ""};
    for (size_t i = 0; i < COUNT_OF(reply); i++)
        socket_send(&network->zap, reply[i], strlen(reply[i]), i + 1 < COUNT_OF(reply));
    return true;
}

bool zap_start(struct network *network, struct error *error) {
    return (socket_open(&network->zap, network, ZMQ_REP, answer_request, network) &&
            TEMP_FAILURE_RETRY(zmq_bind(network->zap.zmq, "inproc://zeromq.zap.01")) == 0) ||
           fail_errno(error, "cannot start ZeroMQ");
}
