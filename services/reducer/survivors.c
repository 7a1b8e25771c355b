/* The workers that have outlived the previous reducer, and have not attached to this one yet. */
#include <string.h>

#include "services/reducer/internal.h"

void reducer_expect_survivors(struct reducer *r, const Survivors *survivors, uint64_t now_ms) {
    wire_free(r->survivors);
    r->survivors = wire_copy(survivors);
    if (!r->survivors_since_ms)
        r->survivors_since_ms = now_ms;
}

static bool is_attached(const struct reducer *r, const char *name) {
    for (size_t i = 0; i < r->worker_count; i++)
        if (r->workers[i]->card && strcmp(r->workers[i]->card->name, name) == 0)
            return true;
    return false;
}

uint32_t survivors_count_pending(const struct reducer *r) {
    uint32_t pending_count = 0;
    for (size_t i = 0; r->survivors && i < r->survivors->n_names; i++)
        pending_count += !is_attached(r, r->survivors->names[i]);
    return pending_count;
}

void survivors_expire(struct reducer *r, bool overslept) {
    if (!r->survivors)
        return;
    if (overslept)
        r->survivors_since_ms = r->now_ms;
    if (survivors_count_pending(r) && r->now_ms < r->survivors_since_ms + r->uplink.lease_ms)
        return;
    wire_free(r->survivors);
    r->survivors = NULL;
    contacts_send_heartbeat(r);
}
