/* What all the shares of a step have said about one part of its values.
 *
 * Share 0 leads: it lists whatever may need merging, each with its rule. The others list only what
 * they changed, and the committed bytes from the rule stand in for the rest. */
#ifndef REKNIT_BUFFERS_POLL_H
#define REKNIT_BUFFERS_POLL_H

#include "common/model/policies.h"

struct poll {
    uint32_t share_count;
    const ShareValues *shares[MAX_SHARES];
};

/* Everything else here takes only a poll that has passed this. */
bool poll_check(const struct poll *poll, struct error *error);

/* NULL if the share did not list it. */
const Value *poll_find(const struct poll *poll, uint32_t share, uint32_t tensor);
/* A share's bytes of one of share 0's values, which is the `lead`. NULL for a metric that the share
 * did not log. */
const void *poll_ballot(const struct poll *poll, uint32_t share, const Value *lead);
/* False if no share that counts has changed it, so that the committed value stands. */
bool poll_is_changed(const struct poll *poll, const Value *lead);

static inline enum policy lead_policy(const Value *lead) {
    return lead->rule ? (enum policy)lead->rule->policy : POLICY_FIRST;
}

static inline bool lead_has_plugin(const Value *lead, uint32_t plugin) {
    return lead_policy(lead) == POLICY_PLUGIN && lead->rule->plugin == plugin;
}

size_t lead_bytes(const Value *lead);
size_t lead_elements(const Value *lead); /* of one that has a rule */
/* For merged values that lie one after another, each aligned for its type: one's room, and all's.
 */
size_t lead_room_bytes(const Value *lead);
size_t poll_room_bytes(const struct poll *poll);

#endif
