/* The buffers service: collects each share's buffers and metrics, merges them by policy, and
 * answers every reducer. It follows the newest step that it hears of and keeps nothing from any
 * other, so it takes no part in a swap and its death loses nothing. There is no I/O here. */
#ifndef REKNIT_BUFFERS_CORE_H
#define REKNIT_BUFFERS_CORE_H

#include "services/buffers/poll.h"

struct plugin_call {
    const struct poll *poll;
    uint32_t plugin; /* the index in share 0's list */
    uint64_t step, limit_ms;
};

struct buffers_ports {
    void *context;
    void (*to_membership)(void *context, const Message *message);
    void (*redial_membership)(void *context);
    void (*to_reducer)(void *context, uint64_t route, const Message *message);
    void (*tell_supervisor)(void *context, const Message *message);
    /* Returns within the call's limit, with an answer that lasts until the next call, or NULL. */
    const Values *(*call_plugin)(void *context, const struct plugin_call *call,
                                 struct error *error);
};

struct buffers_setup {
    uint64_t id, lease_ms;
    const char *name, *address, *token; /* copied */
};

struct buffers *buffers_new(const struct buffers_ports *ports, const struct buffers_setup *setup,
                            uint64_t now_ms);
void buffers_free(struct buffers *buffers);

void buffers_membership_connected(struct buffers *buffers);
void buffers_from_membership(struct buffers *buffers, const Message *message, uint64_t now_ms);
/* Takes the parcel. */
void buffers_from_reducer(struct buffers *buffers, uint64_t route, struct parcel *parcel);
/* Calls a plug-in if one is due. Returns the time by which it must be called again. */
uint64_t buffers_tick(struct buffers *buffers, uint64_t now_ms);

uint64_t buffers_dropped(const struct buffers *buffers);

#endif
