/* Tracks the hosts that were in a plan and are now disconnected, and decides whether a swap waits
 * for them. Workers outlive their reducer and membership, so such a host may still have the state.
 *
 * Hosts are identified by name, which a replaced reducer keeps. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "services/membership/internal.h"

#define ROSTER_FILE "roster.json"

enum {
    ROSTER_FORMAT = 1,
    /* Enough for a supervisor to replace a reducer that has exited. */
    REDUCER_RESTART_TIMEOUT_MS = 2000,
};

struct absent_host {
    char name[NAME_BYTES];
    bool is_local; /* started by the same supervisor as membership */
    uint64_t since_ms;
    uint64_t member_deadline_ms; /* until which a plan waits to keep its workers in the job */
    uint64_t state_deadline_ms;  /* until which a plan waits rather than lose committed steps */
};

static void append_host(json_t *hosts, const char *name, bool is_local) {
    json_array_append_new(hosts, json_pack("{ss sb}", "name", name, "local", is_local));
}

/* Writes the hosts that a restarted membership must wait for, if they have changed. */
static void store_roster(struct membership *m) {
    json_t *hosts = json_array();
    for (size_t i = 0; m->phase != ENDED && i < m->peer_count; i++)
        if (m->peers[i]->had_members)
            append_host(hosts, m->peers[i]->card->name, m->peers[i]->card->keeps_checkpoints);
    for (size_t i = 0; i < m->absent.count; i++)
        append_host(hosts, m->absent.hosts[i].name, m->absent.hosts[i].is_local);
    json_t *roster = json_pack("{si so}", "format", ROSTER_FORMAT, "hosts", hosts);
    if (!json_equal(roster, m->absent.stored_roster))
        m->ports.store_document(m->ports.context, ROSTER_FILE, roster);
    json_decref(m->absent.stored_roster);
    m->absent.stored_roster = roster;
}

static struct absent_host *add_host(struct membership *m, const char *name, bool is_local) {
    m->absent.hosts =
        reserve(m->absent.hosts, &m->absent.capacity, m->absent.count + 1, sizeof *m->absent.hosts);
    struct absent_host *host = &m->absent.hosts[m->absent.count++];
    *host = (struct absent_host){
        .is_local = is_local,
        .since_ms = m->now_ms,
        .member_deadline_ms = m->now_ms + m->settings.membership.lease_ms,
        .state_deadline_ms =
            m->now_ms + MAX(m->settings.workers.start_timeout_ms, m->settings.membership.lease_ms)};
    SET_TEXT(host->name, name);
    m->absent.position = m->position;
    return host;
}

static void remove_host(struct membership *m, size_t index) {
    m->absent.hosts[index] = m->absent.hosts[--m->absent.count];
}

void absent_hosts_load(struct membership *m) {
    json_t *roster = m->absent.stored_roster =
        m->ports.load_document(m->ports.context, ROSTER_FILE);
    const json_t *hosts = json_object_get(roster, "hosts");
    for (size_t i = 0; i < MIN(json_array_size(hosts), MAX_HOSTS); i++) {
        const char *name = NULL;
        int is_local = 0;
        if (json_unpack(json_array_get(hosts, i), "{ss sb}", "name", &name, "local", &is_local) !=
            0)
            continue;
        struct absent_host *host = add_host(m, name, is_local);
        /* It died with its supervisor, or it reconnects at once. */
        if (is_local)
            host->state_deadline_ms = 0;
    }
    m->absent.planned_host_count = m->absent.count;
}

void absent_hosts_free(struct membership *m) {
    free(m->absent.hosts);
    json_decref(m->absent.stored_roster);
}

void absent_hosts_handle_loss(struct membership *m, const struct peer *peer) {
    if (!peer->had_members || m->phase == ENDED)
        return;
    for (size_t i = 0; i < m->peer_count; i++)
        if (m->peers[i] != peer && strcmp(m->peers[i]->card->name, peer->card->name) == 0) {
            m->peers[i]->had_members = true; /* its replacement has connected already */
            return;
        }
    struct absent_host *host = add_host(m, peer->card->name, peer->card->keeps_checkpoints);
    uint64_t lease_ms = m->settings.membership.lease_ms;
    bool has_exited = m->now_ms < peer->heard_ms + lease_ms;
    if (has_exited && !host->is_local)
        host->member_deadline_ms = host->state_deadline_ms =
            m->now_ms + MIN(lease_ms, REDUCER_RESTART_TIMEOUT_MS);
}

void absent_hosts_handle_join(struct membership *m, struct peer *peer) {
    for (size_t i = m->absent.count; i-- > 0;)
        if (strcmp(m->absent.hosts[i].name, peer->card->name) == 0) {
            remove_host(m, i);
            peer->had_members = true;
        }
}

void absent_hosts_handle_plan(struct membership *m) {
    m->absent.planned_host_count = 0;
    for (size_t i = 0; i < m->peer_count; i++) {
        struct peer *peer = m->peers[i];
        peer->had_members = peer->report && (peer->report->n_workers || peer->reconnecting_count);
        m->absent.planned_host_count += peer->had_members;
    }
    store_roster(m);
}

void absent_hosts_handle_end(struct membership *m) {
    store_roster(m);
}

void absent_hosts_forget_all(struct membership *m) {
    m->absent.count = 0;
    for (size_t i = 0; i < m->peer_count; i++)
        m->peers[i]->had_members = false;
    store_roster(m);
}

void absent_hosts_extend_deadlines(struct membership *m) {
    uint64_t deadline_ms =
        m->now_ms + MIN(m->settings.membership.lease_ms, REDUCER_RESTART_TIMEOUT_MS);
    for (size_t i = 0; i < m->absent.count; i++) {
        struct absent_host *host = &m->absent.hosts[i];
        host->member_deadline_ms = MAX(host->member_deadline_ms, deadline_ms);
        if (host->state_deadline_ms)
            host->state_deadline_ms = MAX(host->state_deadline_ms, deadline_ms);
    }
}

void absent_hosts_expire(struct membership *m) {
    m->absent.is_state_awaited = false; /* each tick decides it again */
    size_t previous_count = m->absent.count;
    bool has_moved_on = !stamp_equal(m->position, m->absent.position);
    for (size_t i = m->absent.count; i-- > 0;) {
        const struct absent_host *host = &m->absent.hosts[i];
        if (has_moved_on || m->now_ms >= MAX(host->member_deadline_ms, host->state_deadline_ms))
            remove_host(m, i);
    }
    if (m->absent.count != previous_count)
        store_roster(m);
}

static bool has_reconnecting_workers(const struct membership *m) {
    for (size_t i = 0; i < m->peer_count; i++)
        if (m->peers[i]->reconnecting_count)
            return true;
    return false;
}

/* A job that is started again on all its machines has new hosts, and the old ones never return. */
static bool are_all_hosts_replaced(const struct membership *m) {
    size_t host_count = 0;
    for (size_t i = 0; i < m->peer_count; i++) {
        const HostReport *report = m->peers[i]->report;
        host_count += report && (report->n_workers || report->n_guests);
    }
    return m->settings.membership.expected_hosts && host_count >= m->absent.planned_host_count &&
           gathering_is_complete(m);
}

static bool may_lose_steps(const struct membership *m, const struct winner *winner) {
    if (stamp_before(winner->stamp, m->position))
        return true;
    /* A power failure can remove the last lines of the history, so `position` may be too low. */
    bool is_held = winner->holder && winner->stamp.step;
    return !m->has_planned && !is_held && !(m->position.step && checkpoint_holds(m, m->position));
}

static void report_wait(struct membership *m, const struct absent_host *host, size_t host_count,
                        const struct winner *winner) {
    /* Most hosts reconnect within milliseconds, which is not worth a line. */
    if (m->now_ms < host->since_ms + MIN(m->settings.membership.lease_ms, 1000))
        return;
    struct error others = {0};
    if (host_count > 1)
        error_set(&others, " and %zu more", host_count - 1);
    pause_job(m,
              "waiting up to %g s (workers.start_timeout) for %s%s to reconnect, which may hold a "
              "later state than step %" PRIu64,
              (double)(host->state_deadline_ms - host->since_ms) / 1e3, host->name, others.text,
              winner->stamp.step);
}

bool absent_hosts_await_state(struct membership *m, const struct winner *winner) {
    if (!may_lose_steps(m, winner))
        return false;
    const struct absent_host *first_host = NULL;
    size_t host_count = 0;
    for (size_t i = 0; i < m->absent.count; i++)
        if (m->now_ms < m->absent.hosts[i].state_deadline_ms && !host_count++)
            first_host = &m->absent.hosts[i];
    if (!first_host || m->stopping || are_all_hosts_replaced(m))
        return has_reconnecting_workers(m);
    m->absent.is_state_awaited = true;
    report_wait(m, first_host, host_count, winner);
    return true;
}

bool absent_hosts_may_reconnect(const struct membership *m) {
    for (size_t i = 0; i < m->absent.count; i++)
        if (m->now_ms < m->absent.hosts[i].member_deadline_ms)
            return true;
    return has_reconnecting_workers(m);
}

bool absent_hosts_await_members(const struct membership *m, const struct winner *winner) {
    /* With fixed shares a late worker loads a peer's state, and no result changes. */
    return m->schedule.is_per_worker && winner->holder && !m->stopping &&
           absent_hosts_may_reconnect(m);
}
