/* Links between peers that do not belong together, and input that is not ours. */
#include <arpa/inet.h>
#include <sodium.h>
#include <sys/socket.h>
#include <zmq.h>

#include "common/io/link_token.h"
#include "tests/support/link_rig.h"

TestSuite(refusal, .timeout = 60, .init = rig_start, .fini = rig_stop);

static void assert_cause(const struct client *client, const char *words) {
    cr_assert(strstr(client->cause.text, words), "%s", client->cause.text);
    cr_assert_eq(server.count, 0);
    cr_assert_eq(client->received + client->lost, 0);
}

static void assert_still_serving(void) {
    size_t before = server.received;
    struct client client;
    client_dial_server(&client);
    link_send(client.link, PING(99), NULL);
    RUN_UNTIL(server.received > before);
    cr_assert_eq(server.last->message->ping->id, 99);
    link_close(client.link);
}

Test(refusal, a_wrong_secret_is_named_at_both_ends_and_dialled_again) {
    server_open("127.0.0.1", 0, BY_SECRET);
    struct network *other = join(&OTHER_SECRET, "job");
    struct client client;
    client_dial(&client, other, server_address(), "");
    link_send(client.link, PING(1), NULL);
    RUN_UNTIL(client.refused == 2);
    assert_cause(&client, "wrong secret");
    cr_assert_eq(client.connected, 0);
    cr_assert_eq(times_logged("refused a peer on port"), 1, "%s", captured_log());
    cr_assert_eq(times_logged("wrong secret"), 2, "%s", captured_log());

    unsigned port = listener_port(server.listener);
    server_close();
    const struct listener_events events = {.received = server_received};
    struct listener *right = listener_open(other, "127.0.0.1", port, BY_SECRET, &events, &error);
    RUN_UNTIL(server.received);
    server_forget_parcel();
    listener_close(right);
    link_close(client.link);
    network_free(other);
}

Test(refusal, a_wrong_token_is_named_and_no_token_is_logged) {
    server_open("127.0.0.1", 0, BY_TOKEN_SEALED);
    char near_miss[NAME_BYTES], prefix[9];
    SET_TEXT(near_miss, listener_token(server.listener));
    SET_TEXT(prefix, near_miss);
    near_miss[strlen(near_miss) - 1] = 'x';
    const char *tokens[] = {near_miss, prefix};
    for (size_t i = 0; i < COUNT_OF(tokens); i++) {
        struct client client;
        client_dial(&client, network, server_address(), tokens[i]);
        link_send(client.link, PING(1), NULL);
        RUN_UNTIL(client.refused == 2);
        assert_cause(&client, "wrong token");
        link_close(client.link);
    }
    cr_assert_geq(times_logged("refused 127.0.0.1 on port"), 1);
    cr_assert_eq(times_logged(prefix), 0);
    assert_still_serving();
}

Test(refusal, ends_that_disagree_on_how_to_be_admitted_do_not_connect) {
    for (enum protection protection = BY_SECRET; protection <= BY_TOKEN_CLEAR; protection++) {
        server_open("127.0.0.1", 0, protection);
        struct client client;
        client_dial(&client, network, server_address(), protection == BY_SECRET ? "token" : "");
        link_send(client.link, PING(1), NULL);
        RUN_UNTIL(client.refused);
        assert_cause(&client, "wrong");
        cr_assert_eq(client.connected, 0);
        link_close(client.link);
        server_close();
    }
}

Test(refusal, a_wrong_job_is_named_at_both_ends) {
    server_open("127.0.0.1", 0, BY_SECRET);
    struct network *other = join(&SECRET, "another job");
    struct client client;
    client_dial(&client, other, server_address(), "");
    for (int i = 0; i < 3; i++)
        link_send(client.link, PING(1), NULL);
    RUN_UNTIL(client.refused == 3);
    assert_cause(&client, "wrong job");
    cr_assert_eq(network_dropped(network), 3);
    cr_assert_eq(times_logged("wrong job: 127.0.0.1 runs"), 1, "%s", captured_log());
    link_close(client.link);
    network_free(other);
}

Test(refusal, a_wrong_version_is_named_at_either_end) {
    server_open("127.0.0.1", 0, BY_SECRET);
    Message *future = PING(1);
    future->version = WIRE_VERSION + 1;
    struct client client;
    client_dial_server(&client);
    link_send(client.link, future, NULL);
    RUN_UNTIL(client.received); /* the answer that shows our version */
    cr_assert_eq(server.count, 0);
    cr_assert_eq(times_logged("wrong version: 127.0.0.1 speaks protocol 5"), 1);

    link_send(client.link, PING(1), NULL);
    RUN_UNTIL(server.received);
    listener_send(server.listener, server.heard[0].route, future);
    RUN_UNTIL(client.refused);
    cr_assert(strstr(client.cause.text, "speaks protocol 5, and this is protocol 4"));
    link_close(client.link);
}

static void note_readable(void *flag) {
    *(bool *)flag = true;
}

static void await_readable(int descriptor) {
    bool readable = false;
    struct watch *watch = loop_watch(loop, descriptor, note_readable, &readable);
    RUN_UNTIL(readable);
    watch_end(watch);
}

Test(refusal, a_listener_that_dies_twice_in_a_handshake_has_refused_nobody) {
    struct address address = {.host = "127.0.0.1"};
    int doomed = address_listen(&address, &error);
    struct client client;
    client_dial(&client, network, address_text(address.host, address.port), "");
    for (int death = 0; death < 2; death++) {
        await_readable(doomed);
        close(accept(doomed, NULL, NULL));
    }
    close(doomed);
    server_open(address.host, address.port, BY_SECRET);
    RUN_UNTIL(client.connected);
    cr_assert_eq(client.refused + client.lost, 0);
    link_close(client.link);
}

Test(refusal, an_address_that_cannot_be_dialled_is_an_error) {
    const char *addresses[] = {"", "host", ":7000", "127.0.0.1:0", "::1:7000", "a;b:7000"};
    for (size_t i = 0; i < COUNT_OF(addresses); i++) {
        cr_assert_null(link_dial(network, addresses[i], "", &(struct link_events){0}, &error));
        cr_assert(strstr(error.text, addresses[i]), "%s", error.text);
    }
}

Test(refusal, an_oversized_payload_is_not_sent) {
    server_open("127.0.0.1", 0, BY_SECRET);
    struct client client;
    client_dial_server(&client);
    link_send(client.link, PING(1), &(struct slice){.bytes = WIRE_MAX_BYTES + 1});
    link_send(client.link, PING(2), NULL);
    RUN_UNTIL(server.received);
    cr_assert_eq(server.heard[0].id, 2);
    cr_assert_eq(network_dropped(network), 1);
    link_close(client.link);
}

/* ---- Peers that are not made by link_dial */

static void *stranger_context, *stranger;

static void stranger_open(void) {
    stranger_context = zmq_ctx_new();
    stranger = zmq_socket(stranger_context, ZMQ_DEALER);
    zmq_setsockopt(stranger, ZMQ_LINGER, &(int){0}, sizeof(int));
}

static void stranger_connect(void) {
    char endpoint[ADDRESS_BYTES];
    snprintf(endpoint, sizeof endpoint, "tcp://%s", server_address());
    cr_assert_eq(zmq_connect(stranger, endpoint), 0);
}

static void stranger_close(void) {
    zmq_close(stranger);
    zmq_ctx_term(stranger_context);
}

Test(refusal, malformed_messages_are_dropped_and_counted) {
    server_open("127.0.0.1", 0, BY_TOKEN_CLEAR);
    char salt[SALT_LENGTH + 1], proof[PROOF_LENGTH + 1];
    token_draw_salt(salt);
    token_prove(proof, listener_token(server.listener), salt);
    stranger_open();
    zmq_setsockopt(stranger, ZMQ_PLAIN_USERNAME, salt, SALT_LENGTH);
    zmq_setsockopt(stranger, ZMQ_PLAIN_PASSWORD, proof, PROOF_LENGTH);
    stranger_connect();
    zmq_send(stranger, "", 0, 0);
    zmq_send(stranger, "\xff\xff\xff", 3, 0);
    for (int frame = 0; frame < 5; frame++)
        zmq_send(stranger, "", frame % 2, frame < 4 ? ZMQ_SNDMORE : 0);
    RUN_UNTIL(network_dropped(network) == 3);
    cr_assert_eq(server.count, 0);
    cr_assert_eq(times_logged("malformed"), 1);
    assert_still_serving();
    stranger_close();
}

Test(refusal, knowing_the_listeners_public_key_is_not_enough) {
    uint8_t seed[32], listeners[32], public_key[32], secret_key[32];
    crypto_kdf_derive_from_key(seed, sizeof seed, 1, "rk-links", SECRET.bytes);
    crypto_box_seed_keypair(listeners, secret_key, seed);
    crypto_box_keypair(public_key, secret_key);

    server_open("127.0.0.1", 0, BY_SECRET);
    stranger_open();
    zmq_setsockopt(stranger, ZMQ_CURVE_SERVERKEY, listeners, 32);
    zmq_setsockopt(stranger, ZMQ_CURVE_PUBLICKEY, public_key, 32);
    zmq_setsockopt(stranger, ZMQ_CURVE_SECRETKEY, secret_key, 32);
    stranger_connect();
    zmq_send(stranger, "hello", 5, 0);
    RUN_UNTIL(times_logged("refused 127.0.0.1 on port"));
    assert_still_serving();
    cr_assert_eq(network_dropped(network), 0);
    stranger_close();
}

static void say_and_await_hang_up(const void *bytes, size_t byte_count) {
    const struct sockaddr_in address = {.sin_family = AF_INET,
                                        .sin_port = htons(listener_port(server.listener)),
                                        .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int descriptor = socket(AF_INET, SOCK_STREAM, 0);
    cr_assert_eq(connect(descriptor, (const struct sockaddr *)&address, sizeof address), 0);
    cr_assert_gt(send(descriptor, bytes, byte_count, MSG_NOSIGNAL), 0);
    char answer[256];
    do
        await_readable(descriptor);
    while (read(descriptor, answer, sizeof answer) > 0);
    close(descriptor);
}

Test(refusal, strangers_are_hung_up_on) {
    const char web[] = "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n";
    /* ZMTP 2 has no authentication. Its greeting, an empty identity, and a message. */
    const char old[] = "\xff\0\0\0\0\0\0\0\x01\x7f\x01\x05\0\0\0\x02hi";
    server_open("127.0.0.1", 0, BY_SECRET);
    say_and_await_hang_up(web, sizeof web - 1);
    say_and_await_hang_up(old, sizeof old - 1);
    assert_still_serving();
    cr_assert_eq(network_dropped(network), 0);
}

Test(refusal, a_large_frame_is_not_taken_in_before_the_handshake) {
    enum { GREETING_BYTES = 64, HEADER_BYTES = 9, CLAIMED_BYTES = 2 << 20 };
    static uint8_t bytes[GREETING_BYTES + HEADER_BYTES + CLAIMED_BYTES] =
        "\xff\0\0\0\0\0\0\0\x01\x7f\x03\0CURVE";
    memcpy(bytes + GREETING_BYTES, (uint8_t[HEADER_BYTES]){6, [6] = CLAIMED_BYTES >> 16},
           HEADER_BYTES);
    server_open("127.0.0.1", 0, BY_SECRET);
    say_and_await_hang_up(bytes, sizeof bytes);
    assert_still_serving();
    /* A frame that had been read to its end would have been found not to be a HELLO. */
    cr_assert_eq(times_logged("does not speak our protocol"), 0);

    bytes[GREETING_BYTES + 6] = 1;
    say_and_await_hang_up(bytes, sizeof bytes);
    RUN_UNTIL(times_logged("does not speak our protocol"));
}
