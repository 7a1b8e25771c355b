/* Who is there: admission by heartbeat, leases, and departures. */
#include <stdlib.h>
#include <string.h>

#include "common/model/occasion.h"
#include "services/membership/internal.h"

enum { MAX_PEERS = MAX_HOSTS + 8 }; /* a buffers service, and its replacements */

struct peer *roster_find(const struct membership *m, uint64_t route) {
    for (size_t i = 0; i < m->peer_count; i++)
        if (m->peers[i]->route == route)
            return m->peers[i];
    return NULL;
}

static struct peer *find_by_id(const struct membership *m, uint64_t id) {
    for (size_t i = 0; i < m->peer_count; i++)
        if (m->peers[i]->card->id == id)
            return m->peers[i];
    return NULL;
}

struct peer *roster_buffers(const struct membership *m) {
    for (size_t i = 0; i < m->peer_count; i++)
        if (m->peers[i]->card->is_buffers)
            return m->peers[i];
    return NULL;
}

bool roster_next_worker(const struct membership *m, struct worker_cursor *cursor) {
    for (; cursor->next_host < m->peer_count; cursor->next_host++, cursor->next_worker = 0) {
        cursor->host = m->peers[cursor->next_host];
        const HostReport *report = cursor->host->report;
        size_t index = cursor->next_worker;
        if (report && index < report->n_workers + (cursor->with_guests ? report->n_guests : 0)) {
            cursor->worker = index < report->n_workers ? report->workers[index]
                                                       : report->guests[index - report->n_workers];
            cursor->next_worker++;
            return true;
        }
    }
    return false;
}

bool roster_has_reported(const struct membership *m) {
    for (size_t i = 0; i < m->peer_count; i++)
        if (m->peers[i]->asked && !m->peers[i]->report)
            return false;
    return true;
}

int compare_seniority(uint64_t since, const char *name, uint64_t other_since,
                      const char *other_name) {
    /* 0 wraps round to the youngest. */
    return since != other_since ? compare_numbers(since - 1, other_since - 1)
                                : strverscmp(name, other_name);
}

const char *roster_worker_name(const struct membership *m, uint64_t id) {
    for (struct worker_cursor at = {0}; roster_next_worker(m, &at);)
        if (at.worker->id == id)
            return at.worker->name;
    return "a worker";
}

bool peer_cannot_hear(const struct peer *peer, const struct peer *other) {
    for (size_t i = 0; i < peer->card->n_unheard; i++)
        if (peer->card->unheard[i] == other->card->id)
            return true;
    return false;
}

void roster_remove(struct membership *m, struct peer *peer) {
    size_t index = 0;
    while (m->peers[index] != peer)
        index++;
    memmove(m->peers + index, m->peers + index + 1, (--m->peer_count - index) * sizeof *m->peers);
    wire_free(peer->card);
    wire_free(peer->report);
    free(peer);
}

void roster_lose(struct membership *m, struct peer *peer, const char *what_happened) {
    char name[NAME_BYTES];
    SET_TEXT(name, peer->card->name);
    bool was_working = peer->planned && !peer->benched;
    /* Workers outlive their reducer, and bring their state back when it is replaced. */
    if (!peer->card->is_buffers)
        m->doubt_until_ms = m->now_ms + m->settings.membership.lease_ms;
    absent_hosts_handle_loss(m, peer);
    roster_remove(m, peer);
    if (m->phase == ENDED)
        return;
    membership_record(m, "lost", "{ss ss}", "name", name, "reason", what_happened);
    if (was_working)
        swap_request(m, URGENCY__AT_ONCE, "%s %s", name, what_happened);
}

void roster_confirm_lease(struct membership *m, const struct peer *peer) {
    Ping *ping = PART(Ping, ping, .lease_ms = m->settings.membership.lease_ms);
    membership_send(m, peer, WIRE(PING, ping, ping, m->generation, m->position.step));
}

void roster_renew_leases(struct membership *m) {
    for (size_t i = 0; i < m->peer_count; i++) {
        m->peers[i]->heard_ms = m->now_ms;
        roster_confirm_lease(m, m->peers[i]);
    }
    if (m->doubt_until_ms)
        m->doubt_until_ms = m->now_ms + m->settings.membership.lease_ms;
    absent_hosts_extend_deadlines(m);
}

uint64_t roster_expire_leases(struct membership *m) {
    absent_hosts_expire(m);
    uint64_t next_ms = UINT64_MAX;
    for (size_t i = 0; i < m->peer_count;) {
        uint64_t expiry_ms = m->peers[i]->heard_ms + m->settings.membership.lease_ms;
        if (m->now_ms >= expiry_ms) {
            roster_lose(m, m->peers[i], "was silent for a lease");
        } else {
            next_ms = MIN(next_ms, expiry_ms);
            i++;
        }
    }
    if (m->now_ms >= m->doubt_until_ms)
        m->doubt_until_ms = 0;
    return m->doubt_until_ms ? MIN(next_ms, m->doubt_until_ms) : next_ms;
}

static void send_dismissal(struct membership *m, const struct peer *host, const char *name,
                           End *end) {
    bool refused = end->outcome == OUTCOME__REFUSED;
    membership_record(m, refused ? "refused" : "left", "{ss ss}", "name", name, "reason",
                      end->reason);
    membership_notify(m, refused ? "%s was turned away: %s" : "%s %s", name, end->reason);
    membership_send(m, host, WIRE(END, end, end, m->generation, m->position.step));
}

void roster_dismiss_worker(struct membership *m, struct worker_cursor *cursor, Outcome outcome,
                           const char *reason) {
    send_dismissal(
        m, cursor->host, cursor->worker->name,
        PART(End, end, .outcome = outcome, .reason = (char *)reason, .worker = cursor->worker->id));
    roster_omit_worker(cursor);
}

static void remove_report(Report **reports, size_t *count, size_t index) {
    wire_free(reports[index]);
    memmove(reports + index, reports + index + 1, (--*count - index) * sizeof(Report *));
}

void roster_omit_worker(struct worker_cursor *cursor) {
    HostReport *report = cursor->host->report;
    size_t index = --cursor->next_worker;
    if (index < report->n_workers)
        remove_report(report->workers, &report->n_workers, index);
    else
        remove_report(report->guests, &report->n_guests, index - report->n_workers);
    cursor->worker = NULL;
}

void roster_dismiss_host(struct membership *m, struct peer *host, Outcome outcome,
                         const char *reason) {
    send_dismissal(m, host, host->card->name,
                   PART(End, end, .outcome = outcome, .reason = (char *)reason));
    roster_remove(m, host);
}

/* In order of name, so that a replacement gets the shares of the one that it replaces. */
static struct peer *admit(struct membership *m, uint64_t route, const Heartbeat *card) {
    struct peer *peer = allocate(1, sizeof *peer);
    *peer = (struct peer){.route = route, .heard_ms = m->now_ms, .card = wire_copy(card)};
    m->peers = reserve(m->peers, &m->peer_capacity, m->peer_count + 1, sizeof *m->peers);
    size_t index = m->peer_count++;
    for (; index && strverscmp(m->peers[index - 1]->card->name, card->name) > 0; index--)
        m->peers[index] = m->peers[index - 1];
    m->peers[index] = peer;
    absent_hosts_handle_join(m, peer);
    return peer;
}

static bool same_unheard(const Heartbeat *a, const Heartbeat *b) {
    return a->n_unheard == b->n_unheard &&
           (!a->n_unheard || !memcmp(a->unheard, b->unheard, a->n_unheard * sizeof *a->unheard));
}

static void note_unheard(struct membership *m, struct peer *peer, const Heartbeat *card) {
    wire_free(peer->card);
    peer->card = wire_copy(card);
    bool any_benched = false;
    for (size_t i = 0; peer->planned && i < m->peer_count; i++) {
        const struct peer *other = m->peers[i];
        any_benched |= other->benched;
        if (other->planned && !other->benched && !peer->benched && peer_cannot_hear(peer, other)) {
            swap_request(m, URGENCY__AT_ONCE, "%s cannot hear %s", card->name, other->card->name);
            return;
        }
    }
    if (any_benched)
        swap_request(m, URGENCY__AT_BOUNDARY, "the links of %s have changed", card->name);
}

void roster_heartbeat(struct membership *m, uint64_t route, const Message *message) {
    const Heartbeat *card = message->heartbeat;
    m->highest_number = MAX(m->highest_number, generation_number(card->highest_generation));
    struct peer *peer = find_by_id(m, card->id);
    if (peer && route < peer->route) {
        m->dropped++; /* from a connection that has been replaced */
        return;
    }
    if (peer && route != peer->route) {
        /* Whatever was in flight on the old connection is lost. */
        roster_lose(m, peer, "has reconnected");
        peer = NULL;
    }
    bool is_new = !peer;
    if (is_new && (m->peer_count == MAX_PEERS || roster_find(m, route))) {
        m->dropped++;
        return;
    }
    if (is_new)
        peer = admit(m, route, card);
    peer->heard_ms = m->now_ms;
    peer->reconnecting_count = card->reconnecting_count;
    roster_confirm_lease(m, peer);

    if (card->failure)
        membership_wind_up(m, OUTCOME__FAILED, card->failure);
    if (card->highest_generation > m->generation)
        swap_request(m, URGENCY__AT_ONCE, "%s has seen a later generation", card->name);
    else if (is_new && !card->is_buffers)
        swap_request(m, URGENCY__AT_BOUNDARY, "%s has joined", card->name);
    else if (card->urgency != URGENCY__CONTENT && message->generation == m->generation)
        swap_request(m, card->urgency, "%s", card->reason);
    if (!same_unheard(peer->card, card))
        note_unheard(m, peer, card);
}
