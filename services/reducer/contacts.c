/* Links to the peers of the last plan, and telling membership which of them have gone quiet. */
#include <stdlib.h>

#include "services/reducer/round.h"

static int compare_ids(const void *a, const void *b) {
    uint64_t left = ((const struct contact *)a)->card->id;
    uint64_t right = ((const struct contact *)b)->card->id;
    return compare_numbers(left, right);
}

static struct contact *find(struct contact *contacts, size_t count, uint64_t id) {
    const struct contact key = {.card = &(Host){.id = id}};
    return count ? bsearch(&key, contacts, count, sizeof key, compare_ids) : NULL;
}

static struct contact keep_or_dial(struct reducer *r, const Host *peer) {
    const struct contact *known = find(r->contacts, r->contact_count, peer->id);
    if (known)
        return *known;
    r->ports.dial(r->ports.context, peer);
    Host card = *peer;
    card.n_members = 0;
    return (struct contact){.card = wire_copy(&card), .heard_ms = r->now_ms};
}

void contacts_follow_plan(struct reducer *r, const Plan *plan) {
    struct contact *contacts = allocate(plan->n_hosts + 1, sizeof *contacts);
    size_t count = 0;
    for (size_t i = 0; i < plan->n_hosts; i++)
        if (plan->hosts[i]->id != r->id)
            contacts[count++] = keep_or_dial(r, plan->hosts[i]);
    if (plan->buffers)
        contacts[count++] = keep_or_dial(r, plan->buffers);
    qsort(contacts, count, sizeof *contacts, compare_ids);

    for (size_t i = 0; i < r->contact_count; i++) {
        Host *old = r->contacts[i].card;
        if (!find(contacts, count, old->id)) {
            r->ports.hang_up(r->ports.context, old->id);
            wire_free(old);
        }
    }
    free(r->contacts);
    r->contacts = contacts;
    r->contact_count = count;
}

void contacts_free(struct reducer *r) {
    for (size_t i = 0; i < r->contact_count; i++)
        wire_free(r->contacts[i].card);
    free(r->contacts);
}

void reducer_fail_job(struct reducer *r, const char *reason) {
    SET_TEXT(r->failure.text, reason);
    contacts_send_heartbeat(r);
}

void contacts_send_heartbeat(struct reducer *r) {
    if (r->ended)
        return;
    uint64_t unheard[MAX_HOSTS];
    struct load_storage load;
    Heartbeat *card =
        PART(Heartbeat, heartbeat, .id = r->id, .name = r->name, .address = r->address,
             .token = r->token, .keeps_checkpoints = r->keeps_checkpoints, .has_only_keeps = true,
             .only_keeps = r->only_keeps, .urgency = r->urgency, .has_reconnecting_count = true,
             .reconnecting_count = survivors_count_pending(r),
             .reason = r->urgency ? r->reason.text : "", .unheard = unheard,
             .failure = r->failure.text[0] ? r->failure.text : NULL,
             .highest_generation = r->highest_generation, .load = meter_report(r, &load));
    for (size_t i = 0; i < r->contact_count && card->n_unheard < COUNT_OF(unheard); i++)
        if (r->contacts[i].unheard)
            unheard[card->n_unheard++] = r->contacts[i].card->id;
    reducer_send_up(r, WIRE(HEARTBEAT, heartbeat, card, r->generation, r->committed_step));
}

/* A peer is heard when it answers on the link that we dialled. Its own pings would not do: it sends
 * them only while its last plan names us, and they say nothing of that link. */
void contacts_take_ping(struct reducer *r, uint64_t route, const Ping *ping) {
    if (route) {
        r->ports.answer(r->ports.context, route,
                        WIRE(PING, ping, PART(Ping, ping, .id = r->id), r->generation, 0));
        return;
    }
    struct contact *contact = find(r->contacts, r->contact_count, ping->id);
    if (!contact)
        return;
    contact->heard_ms = r->now_ms;
    if (contact->unheard) {
        contact->unheard = false;
        contacts_send_heartbeat(r);
    }
}

void contacts_ping(struct reducer *r) {
    const Message *ping = WIRE(PING, ping, PART(Ping, ping, .id = r->id), r->generation, 0);
    for (size_t i = 0; i < r->contact_count && !r->ended; i++)
        r->ports.to_peer(r->ports.context, r->contacts[i].card->id, ping, NULL);
}

void reducer_link_lost(struct reducer *r, uint64_t peer) {
    const struct contact *contact = find(r->contacts, r->contact_count, peer);
    if (contact && r->round && round_relies_on(r->round, peer))
        reducer_want_swap(r, URGENCY__AT_ONCE, "%s has lost its link to %s", r->name,
                          contact->card->name);
}

uint64_t contacts_watch(struct reducer *r, bool overslept) {
    /* Longer than the lease by a beat, so that a frozen host is evicted before it is mistaken for
     * one side of a partition. */
    uint64_t lease_ms = r->uplink.lease_ms;
    uint64_t patience_ms = lease_ms + pace_interval_ms(lease_ms);
    uint64_t next_ms = UINT64_MAX;
    bool changed = false;
    for (size_t i = 0; i < r->contact_count; i++) {
        struct contact *contact = &r->contacts[i];
        if (overslept)
            contact->heard_ms = r->now_ms;
        if (r->now_ms < contact->heard_ms + patience_ms) {
            next_ms = MIN(next_ms, contact->heard_ms + patience_ms);
            continue;
        }
        changed |= !contact->unheard;
        contact->unheard = true;
        if (should_redial(contact->heard_ms, &contact->dialed_ms, r->now_ms, lease_ms)) {
            r->ports.hang_up(r->ports.context, contact->card->id);
            r->ports.dial(r->ports.context, contact->card);
            reducer_link_lost(r, contact->card->id);
        }
    }
    if (changed)
        contacts_send_heartbeat(r);
    return next_ms;
}
