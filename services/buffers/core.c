#include "services/buffers/core.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/wire/uplink.h"
#include "services/buffers/tally.h"

enum { PLUGIN_ATTEMPTS = 2 };

struct buffers {
    struct buffers_ports ports;
    uint64_t id, dropped;
    char name[NAME_BYTES], address[ADDRESS_BYTES], token[NAME_BYTES];
    struct uplink uplink;
    struct error failure; /* that ends the job, or empty */

    /* The step being collected. */
    struct stamp step;
    uint64_t askers[MAX_HOSTS];
    size_t asker_count;
    struct part {
        struct tally tally;
        size_t answered;          /* askers */
        unsigned failed_attempts; /* of the plug-in that is due */
    } parts[VALUE_PARTS];
};

struct buffers *buffers_new(const struct buffers_ports *ports, const struct buffers_setup *setup,
                            uint64_t now_ms) {
    struct buffers *buffers = allocate(1, sizeof *buffers);
    buffers->ports = *ports;
    buffers->id = setup->id;
    SET_TEXT(buffers->name, setup->name);
    SET_TEXT(buffers->address, setup->address);
    SET_TEXT(buffers->token, setup->token);
    buffers->uplink = uplink_new(setup->lease_ms, now_ms);
    return buffers;
}

void buffers_free(struct buffers *buffers) {
    if (!buffers)
        return;
    for (struct part *part = buffers->parts; part < buffers->parts + VALUE_PARTS; part++)
        tally_release(&part->tally);
    free(buffers);
}

uint64_t buffers_dropped(const struct buffers *buffers) {
    return buffers->dropped;
}

static void send_heartbeat(struct buffers *buffers) {
    Heartbeat *card = PART(Heartbeat, heartbeat, .id = buffers->id, .name = buffers->name,
                           .is_buffers = true, .address = buffers->address, .token = buffers->token,
                           .reason = "", .highest_generation = buffers->step.generation,
                           .failure = buffers->failure.text[0] ? buffers->failure.text : NULL);
    buffers->ports.to_membership(buffers->ports.context, WIRE(HEARTBEAT, heartbeat, card, 0, 0));
}

/* The step stays unanswered, so it is never committed. Every heartbeat from now on says why. */
static void give_up(struct buffers *buffers, const struct error *error) {
    error_set(&buffers->failure, "the buffers of step %" PRIu64 " could not be merged: %s",
              buffers->step.step, error->text);
    send_heartbeat(buffers);
}

static bool collect(struct buffers *buffers, struct parcel *parcel) {
    uint32_t index = parcel->message->share_values->part;
    if (index >= VALUE_PARTS || !tally_collect(&buffers->parts[index].tally, parcel))
        return false;
    struct tally *tally = &buffers->parts[index].tally;
    struct error error;
    if (tally_is_complete(tally) && !tally_merge(tally, &error))
        give_up(buffers, &error);
    return true;
}

static bool follow(struct buffers *buffers, const Message *message) {
    struct stamp step = {message->generation, message->step};
    if (stamp_before(buffers->step, step)) {
        buffers->step = step;
        buffers->asker_count = 0;
        for (struct part *part = buffers->parts; part < buffers->parts + VALUE_PARTS; part++) {
            tally_reset(&part->tally);
            part->answered = part->failed_attempts = 0;
        }
    }
    return stamp_equal(buffers->step, step);
}

static void answer_askers(struct buffers *buffers) {
    for (struct part *part = buffers->parts; part < buffers->parts + VALUE_PARTS; part++)
        while (part->tally.stage == TALLY_MERGED && part->answered < buffers->asker_count)
            buffers->ports.to_reducer(buffers->ports.context, buffers->askers[part->answered++],
                                      WIRE(VALUES, values, &part->tally.merged,
                                           buffers->step.generation, buffers->step.step));
}

/* NULL if no plug-in is due. */
static struct part *part_with_plugin(struct buffers *buffers) {
    for (struct part *part = buffers->parts; part < buffers->parts + VALUE_PARTS; part++)
        if (part->tally.plugins_due && !buffers->failure.text[0])
            return part;
    return NULL;
}

/* Nobody hears from this service during a call, so a tick makes one, of at most half a lease. */
static void call_plugin(struct buffers *buffers, struct part *part) {
    struct tally *tally = &part->tally;
    const struct plugin_call call = {.poll = &tally->poll,
                                     .plugin = (uint32_t)__builtin_ctz(tally->plugins_due),
                                     .step = buffers->step.step,
                                     .limit_ms = buffers->uplink.lease_ms / 2};
    struct error error;
    const Values *answer = buffers->ports.call_plugin(buffers->ports.context, &call, &error);
    if (answer && tally_take_answer(tally, call.plugin, answer, &error)) {
        part->failed_attempts = 0;
        answer_askers(buffers);
    } else if (++part->failed_attempts == PLUGIN_ATTEMPTS) {
        error_prefix(&error, "plug-in %s", tally->poll.shares[0]->plugins[call.plugin]->path);
        give_up(buffers, &error);
    }
}

void buffers_from_reducer(struct buffers *buffers, uint64_t route, struct parcel *parcel) {
    const Message *message = parcel->message;
    bool is_kept = false;
    if (message->body_case == MESSAGE__BODY_PING)
        buffers->ports.to_reducer(buffers->ports.context, route,
                                  WIRE(PING, ping, PART(Ping, ping, .id = buffers->id), 0, 0));
    else if (message->body_case == MESSAGE__BODY_FETCH && follow(buffers, message) &&
             buffers->asker_count < MAX_HOSTS)
        buffers->askers[buffers->asker_count++] = route;
    else if (message->body_case == MESSAGE__BODY_SHARE_VALUES && follow(buffers, message) &&
             collect(buffers, parcel))
        is_kept = true;
    else
        buffers->dropped++;
    if (!is_kept)
        parcel->release(parcel);
    answer_askers(buffers);
}

void buffers_membership_connected(struct buffers *buffers) {
    send_heartbeat(buffers);
}

void buffers_from_membership(struct buffers *buffers, const Message *message, uint64_t now_ms) {
    uplink_hear(&buffers->uplink, message, now_ms);
}

uint64_t buffers_tick(struct buffers *buffers, uint64_t now_ms) {
    struct uplink *uplink = &buffers->uplink;
    if (pace_overslept(&uplink->pace, now_ms, uplink->lease_ms))
        uplink->heard_ms = now_ms;
    if (should_redial(uplink->heard_ms, &uplink->dialed_ms, now_ms, uplink->lease_ms))
        buffers->ports.redial_membership(buffers->ports.context);
    if (pace_beat(&uplink->pace, now_ms, uplink->lease_ms)) {
        send_heartbeat(buffers);
        buffers->ports.tell_supervisor(
            buffers->ports.context,
            WIRE(PROGRESS, progress, PART(Progress, progress, .notice = ""), 0, 0));
    }
    struct part *part = part_with_plugin(buffers);
    if (!part)
        return pace_next_beat_ms(&uplink->pace, uplink->lease_ms);
    call_plugin(buffers, part);
    return now_ms;
}
