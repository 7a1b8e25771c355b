/* Links between peers that belong together. */
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "tests/support/link_rig.h"
#include "tests/support/process_probes.h"
#include "tests/support/random.h"

TestSuite(link, .timeout = 60, .init = rig_start, .fini = rig_stop);
TestSuite(link_processes, .timeout = 60);

static void exchange_in_order(enum protection protection) {
    enum { COUNT = 1500 }; /* more than ZeroMQ queues by default */
    server_open("127.0.0.1", 0, protection);
    server.echo = true;
    cr_assert_eq(listener_token(server.listener)[0] == '\0', protection == BY_SECRET);
    struct client client;
    client_dial_server(&client);
    for (uint64_t id = 1; id <= COUNT; id++)
        link_send(client.link, PING(id), NULL);
    RUN_UNTIL(client.received == COUNT);

    cr_assert_eq(client.last_id, COUNT);
    cr_assert_eq(client.connected, 1);
    cr_assert_neq(server.heard[0].route, 0);
    for (size_t i = 0; i < COUNT; i++)
        cr_assert(server.heard[i].id == i + 1 && server.heard[i].route == server.heard[0].route);
    cr_assert_null(server.last->payload);
    cr_assert_eq(network_dropped(network), 0);
    link_close(client.link);
}

Test(link, encrypted_messages_arrive_in_order) {
    exchange_in_order(BY_SECRET);
}

Test(link, sealed_messages_arrive_in_order) {
    exchange_in_order(BY_TOKEN_SEALED);
}

Test(link, clear_messages_arrive_in_order) {
    exchange_in_order(BY_TOKEN_CLEAR);
}

static struct block *random_block(size_t bytes) {
    struct block *block = block_new(bytes);
    uint64_t seed = 1;
    for (size_t i = 0; i < bytes; i++)
        block->data[i] = (char)random_next(&seed);
    return block;
}

Test(link, payloads_of_every_size_arrive_whole_and_their_blocks_come_back) {
    const size_t sizes[] = {0, 1, 33, 256 * KIB, MIB - 1, MIB, MIB + 1, 3 * MIB};
    struct block *block = random_block(3 * MIB + 1);
    struct network *sender = join(&SECRET, "job");
    for (enum protection protection = BY_SECRET; protection <= BY_TOKEN_CLEAR; protection++) {
        server_open("127.0.0.1", 0, protection);
        struct client client;
        client_dial(&client, sender, server_address(), listener_token(server.listener));
        for (size_t i = 0; i < COUNT_OF(sizes); i++) {
            size_t before = server.received;
            link_send(client.link, PING(1), &(struct slice){block, block->data + 1, sizes[i]});
            RUN_UNTIL(server.received > before);
            cr_assert_eq(server.last->payload_bytes, sizes[i]);
            cr_assert(!sizes[i] || memcmp(server.last->payload, block->data + 1, sizes[i]) == 0);
        }
        link_close(client.link);
        server_close();
    }
    network_free(sender);
    cr_assert_eq(block->holders, 1);
    block_drop(block);
}

Test(link, messages_around_the_size_of_a_frame_keep_apart_from_their_payloads) {
    struct block *block = random_block(2 * MIB);
    server_open("127.0.0.1", 0, BY_TOKEN_SEALED);
    server.echo = true;
    struct client client;
    client_dial_server(&client);
    GroupId *body = PART(GroupId, group_id, .id = {MIB, (uint8_t *)block->data});
    const Message *message = WIRE(GROUP_ID, group_id, body, 0, 0);
    size_t overhead = message__get_packed_size(message) - MIB;

    const size_t sizes[] = {MIB - 1, MIB, MIB + 1, 2 * MIB};
    for (size_t i = 0; i < 2 * COUNT_OF(sizes); i++) {
        body->id.len = sizes[i / 2] - overhead;
        cr_assert_eq(message__get_packed_size(message), sizes[i / 2]);
        link_send(client.link, message, &(struct slice){block, block->data, i % 2 * 7});
        RUN_UNTIL(client.received > i);
        cr_assert_eq(server.last->message->group_id->id.len, body->id.len);
        cr_assert_eq(memcmp(server.last->message->group_id->id.data, block->data, body->id.len), 0);
        cr_assert_eq(server.last->payload_bytes, i % 2 * 7);
    }
    link_close(client.link);
    block_drop(block);
}

Test(link, a_parcel_outlives_its_listener) {
    struct block *block = random_block(100);
    server_open("127.0.0.1", 0, BY_SECRET);
    struct client client;
    client_dial_server(&client);
    link_send(client.link, PING(7), &(struct slice){block, block->data, 100});
    RUN_UNTIL(server.received);
    server_close();
    RUN_UNTIL(client.lost);
    cr_assert_eq(server.last->message->ping->id, 7);
    cr_assert_eq(memcmp(server.last->payload, block->data, 100), 0);
    link_close(client.link);
    block_drop(block);
}

Test(link, closing_drops_what_waits_for_a_connection) {
    struct address address = {.host = "127.0.0.1"};
    int reservation = address_reserve(&address, &error);
    struct block *block = block_new(8);
    struct client client;
    client_dial(&client, network, address_text(address.host, address.port), "");
    link_send(client.link, PING(1), &(struct slice){block, block->data, 8});
    cr_assert_eq(block->holders, 2);
    link_close(client.link);
    cr_assert_eq(block->holders, 1);
    block_drop(block);
    close(reservation);
}

static void restart_on_a_reserved_port(const char *host, const char *dialled_host) {
    struct address address = {0};
    SET_TEXT(address.host, host);
    int reservation = address_reserve(&address, &error);
    cr_assert_geq(reservation, 0, "%s", error.text);
    struct client client;
    client_dial(&client, network, address_text(dialled_host, address.port), "");

    for (uint64_t life = 1; life <= 3; life++) {
        link_send(client.link, PING(life), NULL);
        server_open(host, address.port, BY_SECRET);
        RUN_UNTIL(server.received == life);
        cr_assert_eq(server.heard[life - 1].id, life);
        cr_assert(life == 1 || server.heard[life - 1].route != server.heard[life - 2].route);
        server_close();
        RUN_UNTIL(client.lost == life);
        cr_assert_eq(client.connected, life);
    }
    cr_assert_eq(client.refused, 0);
    link_close(client.link);
    close(reservation);
}

static void need_ipv6(void) {
    int probe = address_reserve(&(struct address){.host = "::1"}, &error);
    if (probe < 0)
        cr_skip_test("%s", error.text);
    close(probe);
}

Test(link, a_listener_comes_and_goes_on_a_reserved_ipv4_port) {
    restart_on_a_reserved_port("127.0.0.1", "127.0.0.1");
}

Test(link, a_listener_comes_and_goes_on_a_reserved_ipv6_port) {
    need_ipv6();
    restart_on_a_reserved_port("::1", "::1");
}

Test(link, a_name_serves_at_both_ends) {
    restart_on_a_reserved_port("localhost", "localhost");
}

Test(link, a_port_is_free_as_soon_as_its_listener_is_closed) {
    server_open("127.0.0.1", 0, BY_SECRET);
    unsigned port = listener_port(server.listener);
    const struct listener_events events = {.received = server_received};
    cr_assert_null(listener_open(network, "127.0.0.1", port, BY_SECRET, &events, &error));
    cr_assert(strstr(error.text, "already in use"), "%s", error.text);
    for (int i = 0; i < 50; i++) {
        server_close();
        server_open("127.0.0.1", port, BY_SECRET);
    }
}

/* Every other dialer never speaks, so its end names a descriptor that has no route. */
Test(link, routes_survive_the_reuse_of_descriptors) {
    enum { ROUNDS = 100 };
    server_open("127.0.0.1", 0, BY_TOKEN_SEALED);
    for (uint64_t round = 1; round <= ROUNDS; round++) {
        struct client silent, speaker;
        client_dial_server(&silent);
        RUN_UNTIL(silent.connected);
        link_close(silent.link);
        client_dial_server(&speaker);
        for (size_t sent = 1; sent <= 2; sent++) {
            link_send(speaker.link, PING(round), NULL);
            RUN_UNTIL(server.received == 2 * (round - 1) + sent);
        }
        link_close(speaker.link);
    }
    RUN_UNTIL(server.lost >= ROUNDS);

    for (size_t i = 0; i < server.count; i++) {
        size_t earlier = 0;
        for (size_t j = 0; j < i; j++)
            earlier += server.heard[j].route == server.heard[i].route;
        cr_assert_eq(earlier == 2, server.heard[i].id == 0, "two messages, then the loss");
    }
    listener_send(server.listener, server.heard[0].route, PING(1));
    listener_send(server.listener, 0, PING(1));
}

Test(link, hundreds_of_peers_each_get_their_own_answer) {
    enum { PEERS = 400 };
    static struct client clients[PEERS];
    server_open("127.0.0.1", 0, BY_SECRET);
    server.echo = true;
    for (size_t i = 0; i < PEERS; i++) {
        client_dial_server(&clients[i]);
        link_send(clients[i].link, PING(i + 1), NULL);
    }
    for (size_t i = 0; i < PEERS; i++) {
        RUN_UNTIL(clients[i].received);
        cr_assert_eq(clients[i].last_id, i + 1);
    }
    for (size_t i = 0; i < PEERS; i++)
        link_close(clients[i].link);
    RUN_UNTIL(server.lost == PEERS);
}

static void close_listener(void *context, uint64_t route, struct parcel *parcel) {
    server_received(context, route, parcel);
    server_close();
}

static void close_link(void *context) {
    struct client *client = context;
    link_close(client->link);
    client->link = NULL;
}

static void close_link_on_parcel(void *context, struct parcel *parcel) {
    client_received(context, parcel);
    close_link(context);
}

Test(link, callbacks_may_close_what_called_them) {
    const struct link_events closers[] = {
        {.received = close_link_on_parcel},
        {.received = client_received, .connected = close_link},
        {.received = client_received, .lost = close_link},
    };
    for (size_t i = 0; i < COUNT_OF(closers); i++) {
        const struct listener_events listener_events = {
            .received = closers[i].lost ? close_listener : server_received};
        server.listener =
            listener_open(network, "127.0.0.1", 0, BY_SECRET, &listener_events, &error);
        server.echo = !closers[i].lost;
        struct client client = {0};
        struct link_events events = closers[i];
        events.context = &client;
        client.link = link_dial(network, server_address(), "", &events, &error);
        for (int sent = 0; sent < 5; sent++)
            link_send(client.link, PING(1), NULL);
        RUN_UNTIL(!client.link);
        cr_assert_eq(client.received, i == 0);
        server_close();
    }
}

/* ---- With a second process. It is forked before there is any ZeroMQ context, and asserts nothing.
 */

enum { LAST_WORDS = 1000 };

static struct address meeting_place = {.host = "127.0.0.1"};

static pid_t start_peer(void (*run)(void)) {
    cr_assert_geq(address_reserve(&meeting_place, &error), 0);
    /* The child would inherit any allocator lock of ASan's that Criterion's thread holds. */
    while (count_running_threads() > 1)
        sched_yield();
    pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        loop = loop_new(&error);
        network = network_new(loop, &SECRET, "job", &error);
        run();
        RUN_UNTIL(false);
    }
    rig_start();
    return child;
}

/* The socket ends when the process does, so this is all that the peer will ever have sent. */
static void kill_peer(pid_t child) {
    kill(child, SIGKILL);
    cr_assert_eq(waitpid(child, NULL, 0), child);
}

static void dial_and_talk(void) {
    static struct client client;
    const struct link_events events = {.received = client_received, .context = &client};
    const char *address = address_text(meeting_place.host, meeting_place.port);
    client.link = link_dial(network, address, "", &events, &error);
    for (uint64_t id = 1; id <= LAST_WORDS; id++)
        link_send(client.link, PING(id), NULL);
}

Test(link_processes, a_killed_dialer_is_lost_after_its_last_message, .fini = rig_stop) {
    pid_t child = start_peer(dial_and_talk);
    server_open(meeting_place.host, meeting_place.port, BY_SECRET);
    RUN_UNTIL(server.received);
    cr_assert_lt(server.received, LAST_WORDS, "one turn handles a bounded number of messages");
    kill_peer(child);
    listener_send(server.listener, server.heard[0].route, PING(1));
    RUN_UNTIL(server.lost);
    loop_turn(loop, 0);

    cr_assert_eq(server.count, server.received + 1);
    for (size_t i = 0; i < server.count; i++) {
        cr_assert_eq(server.heard[i].route, server.heard[0].route);
        cr_assert_eq(server.heard[i].id, i < server.received ? i + 1 : 0);
    }
    cr_assert_eq(network_dropped(network), 0);
}

static void talk_back(void *context, uint64_t route, struct parcel *parcel) {
    (void)context;
    parcel->release(parcel);
    for (uint64_t id = 1; id <= LAST_WORDS; id++)
        listener_send(server.listener, route, PING(id));
}

static void listen_and_talk(void) {
    const struct listener_events events = {.received = talk_back};
    server.listener =
        listener_open(network, meeting_place.host, meeting_place.port, BY_SECRET, &events, &error);
}

Test(link_processes, a_killed_listener_is_lost_and_its_successor_found, .fini = rig_stop) {
    pid_t child = start_peer(listen_and_talk);
    struct client client;
    client_dial(&client, network, address_text(meeting_place.host, meeting_place.port), "");
    link_send(client.link, PING(1), NULL);
    RUN_UNTIL(client.received);
    kill_peer(child);
    link_send(client.link, PING(2), NULL); /* for the old connection, so it must not arrive */
    RUN_UNTIL(client.lost);

    link_send(client.link, PING(3), NULL);
    server_open(meeting_place.host, meeting_place.port, BY_SECRET);
    RUN_UNTIL(server.received);
    cr_assert_eq(server.heard[0].id, 3);
    cr_assert_eq(client.received, client.received_when_lost);
    cr_assert_eq(client.last_id, client.received);
    cr_assert(client.connected == 2 && client.lost == 1 && client.refused == 0);
    link_close(client.link);
}

Test(link_processes, nothing_is_left_open) {
    capture_log();
    int before = open_descriptors();
    rig_start();
    exchange_in_order(BY_TOKEN_SEALED);
    rig_stop();
    cr_assert_eq(open_descriptors(), before);
}
