#include "services/buffers/tally.h"

#include <stdlib.h>
#include <string.h>

#include "services/buffers/policy.h"

static void release_shares(struct tally *tally) {
    for (uint32_t share = 0; share < tally->poll.share_count; share++) {
        if (tally->parcels[share])
            tally->parcels[share]->release(tally->parcels[share]);
        tally->parcels[share] = NULL;
    }
    tally->poll.share_count = tally->arrived = 0;
}

void tally_reset(struct tally *tally) {
    release_shares(tally);
    tally->stage = TALLY_COLLECTING;
    tally->plugins_due = 0;
}

void tally_release(struct tally *tally) {
    release_shares(tally);
    free(tally->merged.values);
    free(tally->values);
    free(tally->bytes);
}

bool tally_collect(struct tally *tally, struct parcel *parcel) {
    const ShareValues *given = parcel->message->share_values;
    if (tally->stage != TALLY_COLLECTING || given->shares > MAX_SHARES ||
        given->share >= given->shares ||
        (tally->arrived && given->shares != tally->poll.share_count) ||
        tally->parcels[given->share])
        return false;
    tally->poll.share_count = given->shares;
    tally->poll.shares[given->share] = given;
    tally->parcels[given->share] = parcel;
    tally->arrived++;
    return true;
}

bool tally_is_complete(const struct tally *tally) {
    return tally->arrived && tally->arrived == tally->poll.share_count;
}

static void start_outcome(struct tally *tally, const ShareValues *leads) {
    tally->bytes = reserve(tally->bytes, &tally->byte_capacity, poll_room_bytes(&tally->poll), 1);
    tally->values = reserve(tally->values, &tally->value_capacity, leads->n_values, sizeof(Value));
    tally->merged = *PART(Values, values, .part = leads->part,
                          .values = reserve(tally->merged.values, &tally->pointer_capacity,
                                            leads->n_values, sizeof(Value *)));
}

/* Adds the shares whose weight is 0, or else the others, to the names that have no sum yet. */
static bool sum_numbers(struct tally *tally, bool has_zero_weight, double weights[MAX_NUMBERS],
                        struct error *error) {
    struct numbers *numbers = &tally->numbers;
    const struct named_number *first_new = numbers->items + numbers->count;
    for (uint32_t share = 0; share < tally->poll.share_count; share++) {
        const ShareValues *given = tally->poll.shares[share];
        double weight = has_zero_weight ? 1 : given->weight;
        for (size_t i = 0; (given->weight == 0) == has_zero_weight && i < given->n_numbers; i++) {
            struct named_number *sum = numbers_find(numbers, given->numbers[i]->name);
            if (!sum)
                return fail(error, "its shares logged more than %d metrics", MAX_NUMBERS);
            if (sum < first_new)
                continue;
            sum->value += weight * given->numbers[i]->value;
            weights[sum - numbers->items] += weight;
        }
    }
    return true;
}

/* Each name's weighted mean over the shares that logged it, summed in the order of the shares. If
 * all of those have weight 0, it is their plain mean. */
static bool average_numbers(struct tally *tally, struct error *error) {
    struct numbers *numbers = &tally->numbers;
    double weights[MAX_NUMBERS] = {0};
    numbers->count = 0;
    if (!sum_numbers(tally, false, weights, error) || !sum_numbers(tally, true, weights, error))
        return false;
    for (size_t i = 0; i < numbers->count; i++)
        numbers->items[i].value /= weights[i];
    tally->merged.numbers = numbers_list(numbers, &tally->number_list);
    tally->merged.n_numbers = numbers->count;
    return true;
}

static void finish_if_answered(struct tally *tally) {
    tally->stage = tally->plugins_due ? TALLY_MERGING : TALLY_MERGED;
    if (tally->stage == TALLY_MERGED)
        release_shares(tally);
}

bool tally_merge(struct tally *tally, struct error *error) {
    const struct poll *poll = &tally->poll;
    if (!poll_check(poll, error))
        return false;
    const ShareValues *leads = poll->shares[0];
    start_outcome(tally, leads);
    if (!average_numbers(tally, error))
        return false;
    uint8_t *room = tally->bytes;
    for (size_t i = 0; i < leads->n_values; i++) {
        const Value *lead = leads->values[i];
        /* A mean of equal values is not exact, so a buffer that nobody changed is left alone. */
        if (!poll_is_changed(poll, lead))
            continue;
        Value *value = &tally->values[tally->merged.n_values];
        *value = *PART(Value, value, .tensor = lead->tensor, .data = {lead_bytes(lead), room});
        tally->merged.values[tally->merged.n_values++] = value;
        if (lead_policy(lead) == POLICY_PLUGIN)
            tally->plugins_due |= 1U << lead->rule->plugin;
        else
            policy_apply(poll, lead, room);
        room += lead_room_bytes(lead);
    }
    finish_if_answered(tally);
    return true;
}

bool tally_take_answer(struct tally *tally, uint32_t plugin, const Values *answer,
                       struct error *error) {
    size_t taken = 0;
    for (Value *value = tally->values; value < tally->values + tally->merged.n_values; value++) {
        if (!lead_has_plugin(poll_find(&tally->poll, 0, value->tensor), plugin))
            continue;
        const Value *given = taken < answer->n_values ? answer->values[taken++] : NULL;
        if (!given || given->tensor != value->tensor || given->data.len != value->data.len)
            return fail(error, "its answer does not fit its buffers");
        memcpy(value->data.data, given->data.data, value->data.len);
    }
    tally->plugins_due &= ~(1U << plugin);
    finish_if_answered(tally);
    return true;
}
