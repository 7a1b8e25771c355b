/* A service's side of its lease: heartbeats to membership, and a watch on the answers. No I/O. */
#ifndef REKNIT_WIRE_UPLINK_H
#define REKNIT_WIRE_UPLINK_H

#include "common/base/pace.h"
#include "common/wire/wire.h"

struct uplink {
    struct pace pace;
    uint64_t lease_ms; /* as membership last gave it */
    uint64_t heard_ms, dialed_ms;
    bool answered;
};

static inline struct uplink uplink_new(uint64_t lease_ms, uint64_t now_ms) {
    return (struct uplink){.lease_ms = lease_ms, .heard_ms = now_ms, .dialed_ms = now_ms};
}

static inline void uplink_hear(struct uplink *uplink, const Message *message, uint64_t now_ms) {
    uplink->heard_ms = now_ms;
    uplink->answered = true;
    if (message->body_case == MESSAGE__BODY_PING && message->ping->lease_ms)
        uplink->lease_ms = message->ping->lease_ms;
}

/* After a partition TCP may take minutes to try again, so a silent link is dialled afresh. */
static inline bool should_redial(uint64_t heard_ms, uint64_t *dialed_ms, uint64_t now_ms,
                                 uint64_t lease_ms) {
    if (now_ms < MAX(heard_ms, *dialed_ms) + 2 * lease_ms)
        return false;
    *dialed_ms = now_ms;
    return true;
}

#endif
