#include "services/buffers/poll.h"

#include <inttypes.h>
#include <stdlib.h>

static int compare_tensors(const void *key, const void *item) {
    uint32_t wanted = *(const uint32_t *)key, found = (*(const Value *const *)item)->tensor;
    return (wanted > found) - (wanted < found);
}

const Value *poll_find(const struct poll *poll, uint32_t share, uint32_t tensor) {
    const ShareValues *given = poll->shares[share];
    Value **found = given->n_values ? bsearch(&tensor, given->values, given->n_values,
                                              sizeof(Value *), compare_tensors)
                                    : NULL;
    return found ? *found : NULL;
}

static const void *changed_bytes(const struct poll *poll, uint32_t share, const Value *lead) {
    const Value *value = poll_find(poll, share, lead->tensor);
    return value && value->data.len ? value->data.data : NULL;
}

const void *poll_ballot(const struct poll *poll, uint32_t share, const Value *lead) {
    const void *changed = changed_bytes(poll, share, lead);
    return changed || !lead->rule->committed.len ? changed : lead->rule->committed.data;
}

bool poll_is_changed(const struct poll *poll, const Value *lead) {
    if (lead_policy(lead) == POLICY_FIRST)
        return lead->data.len;
    bool is_weighted = policy_is_weighted(lead_policy(lead));
    for (uint32_t share = 0; share < poll->share_count; share++)
        if ((!is_weighted || poll->shares[share]->weight > 0) && changed_bytes(poll, share, lead))
            return true;
    return false;
}

size_t lead_bytes(const Value *lead) {
    if (!lead->rule)
        return lead->data.len;
    return lead->rule->committed.len ? lead->rule->committed.len : dtype_bytes(lead->rule->dtype);
}

size_t lead_elements(const Value *lead) {
    return lead_bytes(lead) / dtype_bytes(lead->rule->dtype);
}

size_t lead_room_bytes(const Value *lead) {
    return round_up(lead_bytes(lead), sizeof(double));
}

size_t poll_room_bytes(const struct poll *poll) {
    size_t bytes = 0;
    for (size_t i = 0; i < poll->shares[0]->n_values; i++)
        bytes += lead_room_bytes(poll->shares[0]->values[i]);
    return bytes;
}

/* Without a look at any other value. */
static bool rule_is_sound(const ValueRule *rule, size_t plugin_count) {
    if (rule->dtype >= DTYPE_COUNT || rule->policy >= POLICY_COUNT ||
        rule->policy == POLICY_FIRST || rule->policy == POLICY_LOCAL ||
        !policy_suits(rule->policy, rule->dtype) || rule->committed.len % dtype_bytes(rule->dtype))
        return false;
    if (rule->policy == POLICY_PLUGIN && (rule->plugin >= MIN(plugin_count, MAX_PLUGINS) ||
                                          !rule->name || rule->n_shape > MAX_DIMENSIONS))
        return false;
    return rule->committed.len || rule->policy == POLICY_MEAN;
}

static bool has_running_mean(const struct poll *poll, const Value *lead) {
    const Value *mean = poll_find(poll, 0, lead->rule->running_mean);
    return mean && lead_policy(mean) == POLICY_MEAN && mean->rule->committed.len &&
           lead_elements(mean) == lead_elements(lead);
}

static bool value_fits(const struct poll *poll, const ShareValues *given, size_t index) {
    const Value *value = given->values[index];
    const Value *lead = poll_find(poll, 0, value->tensor);
    return lead && (!index || value->tensor > given->values[index - 1]->tensor) &&
           (!value->data.len || value->data.len == lead_bytes(lead)) &&
           (lead_policy(lead) != POLICY_BATCH_NORM || has_running_mean(poll, lead));
}

bool poll_check(const struct poll *poll, struct error *error) {
    const ShareValues *leads = poll->shares[0];
    for (size_t i = 0; i < leads->n_values; i++)
        if (leads->values[i]->rule && !rule_is_sound(leads->values[i]->rule, leads->n_plugins))
            return fail(error, "share 0 sent a bad rule for tensor %" PRIu32,
                        leads->values[i]->tensor);
    for (uint32_t share = 0; share < poll->share_count; share++)
        for (size_t i = 0; i < poll->shares[share]->n_values; i++)
            if (!value_fits(poll, poll->shares[share], i))
                return fail(error, "share %" PRIu32 " sent a bad value for tensor %" PRIu32, share,
                            poll->shares[share]->values[i]->tensor);
    return true;
}
