#include <stdlib.h>
#include <string.h>

#include "common/io/clock.h"
#include "common/io/fault_point.h"
#include "common/io/log.h"
#include "services/reducer/shell.h"

struct peer_link {
    struct shell *shell;
    uint64_t id;
    struct link *link;
};

static void on_membership_message(void *context, struct parcel *parcel) {
    struct shell *shell = context;
    reducer_from_membership(shell->core, parcel->message, clock_ms());
    parcel->release(parcel);
}

static void on_membership_connected(void *context) {
    struct shell *shell = context;
    reducer_membership_connected(shell->core);
}

static void on_membership_refused(void *context, const char *cause) {
    struct shell *shell = context;
    struct error error;
    error_set(&error, "membership refused this host: %s", cause);
    reducer_end(shell->core, OUTCOME__REFUSED, error.text);
}

static void to_membership(void *context, const Message *message) {
    struct shell *shell = context;
    if (message->body_case == MESSAGE__BODY_PREPARED)
        fault_point(POINT_PREPARED, message->step, 0);
    link_send(shell->membership, message, NULL);
}

static void redial_membership(void *context) {
    struct shell *shell = context;
    const struct link_events events = {.received = on_membership_message,
                                       .connected = on_membership_connected,
                                       .refused = on_membership_refused,
                                       .context = shell};
    service_redial_membership(&shell->service, &shell->membership, &events);
}

static void on_listener_message(void *context, uint64_t route, struct parcel *parcel) {
    struct shell *shell = context;
    reducer_from_peer(shell->core, route, parcel, clock_ms());
}

static void on_peer_message(void *context, struct parcel *parcel) {
    struct peer_link *peer = context;
    reducer_from_peer(peer->shell->core, 0, parcel, clock_ms());
}

static void on_peer_lost(void *context) {
    struct peer_link *peer = context;
    reducer_link_lost(peer->shell->core, peer->id);
}

/* Where the peer is, or belongs. */
static size_t place_of(const struct shell *shell, uint64_t id) {
    size_t low = 0;
    for (size_t high = shell->peer_count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (shell->peers[middle]->id < id)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void dial(void *context, const Host *host) {
    struct shell *shell = context;
    struct peer_link *peer = allocate(1, sizeof *peer);
    *peer = (struct peer_link){.shell = shell, .id = host->id};
    const struct link_events events = {
        .received = on_peer_message, .lost = on_peer_lost, .context = peer};
    struct error error;
    /* A peer that cannot be dialled is one that cannot be heard, and membership deals with that. */
    peer->link = service_dial(&shell->service, host->address, host->token, &events, &error);
    if (!peer->link)
        log_line("%s: %s", host->name, error.text);

    size_t place = place_of(shell, host->id);
    shell->peers =
        reserve(shell->peers, &shell->peer_capacity, shell->peer_count + 1, sizeof *shell->peers);
    memmove(shell->peers + place + 1, shell->peers + place,
            (shell->peer_count++ - place) * sizeof *shell->peers);
    shell->peers[place] = peer;
}

static void hang_up(void *context, uint64_t id) {
    struct shell *shell = context;
    size_t place = place_of(shell, id);
    link_close(shell->peers[place]->link);
    free(shell->peers[place]);
    memmove(shell->peers + place, shell->peers + place + 1,
            (--shell->peer_count - place) * sizeof *shell->peers);
}

static void to_peer(void *context, uint64_t id, const Message *message,
                    const struct slice *payload) {
    struct shell *shell = context;
    struct link *link = shell->peers[place_of(shell, id)]->link;
    if (link)
        link_send(link, message, payload);
}

static void answer(void *context, uint64_t route, const Message *message) {
    struct shell *shell = context;
    listener_send(shell->listener, route, message);
}

void peers_fill_ports(struct reducer_ports *ports) {
    ports->to_membership = to_membership;
    ports->redial_membership = redial_membership;
    ports->dial = dial;
    ports->hang_up = hang_up;
    ports->to_peer = to_peer;
    ports->answer = answer;
}

bool peers_open(struct shell *shell, char address[ADDRESS_BYTES], struct error *error) {
    struct service *service = &shell->service;
    const struct listener_events events = {.received = on_listener_message, .context = shell};
    enum protection protection =
        service->settings.network.encrypt_tensors ? BY_TOKEN_SEALED : BY_TOKEN_CLEAR;
    shell->listener = service_listen(service, protection, &events, address, error);
    if (shell->listener)
        redial_membership(shell);
    return shell->listener;
}

void peers_close(struct shell *shell) {
    while (shell->peer_count)
        hang_up(shell, shell->peers[0]->id);
    free(shell->peers);
    link_close(shell->membership);
    listener_close(shell->listener);
}
