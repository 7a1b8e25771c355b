/* Sealed frames, and what somebody between the two ends of a link can see and do. */
#include <arpa/inet.h>
#include <sodium.h>
#include <sys/socket.h>

#include "common/io/link_seal.h"
#include "common/io/link_token.h"
#include "tests/support/link_rig.h"

static const char TOKEN[] = "s0123456789012345678901234567890123456789";
static const char SALT[] = "abcdefabcdefabcdefabcdefabcdefab";
static const char WORDS[] = "the gradient of a private model";
enum { SEALED_BYTES = sizeof WORDS + SEAL_BYTES };

static struct seal *dialer, *listener;

static void make_seals(void) {
    cr_assert_geq(sodium_init(), 0);
    dialer = seal_new(TOKEN, SALT, true);
    listener = seal_new(TOKEN, SALT, false);
}

static void free_seals(void) {
    seal_free(dialer);
    seal_free(listener);
}

TestSuite(seal, .timeout = 60, .init = make_seals, .fini = free_seals);

Test(seal, no_two_frames_look_alike_even_across_keys) {
    char first[SEALED_BYTES], frame[SEALED_BYTES];
    size_t alike = 0, wrong = 0;
    for (size_t i = 0; i < 2 * FRAMES_PER_KEY + 2; i++) {
        seal_frame(dialer, frame, WORDS, sizeof WORDS, false);
        if (i == 0)
            memcpy(first, frame, sizeof frame);
        alike += memcmp(first, frame, SEAL_BYTES) == 0;
        wrong +=
            !seal_open_frame(listener, frame, sizeof frame, false) || strcmp(frame, WORDS) != 0;
    }
    cr_assert(alike == 1 && wrong == 0, "%zu alike, %zu wrong", alike, wrong);
}

Test(seal, any_changed_bit_breaks_it_for_good) {
    char sealed[2][SEALED_BYTES], frames[2][SEALED_BYTES];
    for (size_t i = 0; i < 2; i++)
        seal_frame(dialer, sealed[i], WORDS, sizeof WORDS, false);
    for (size_t bit = 0; bit < (size_t)8 * SEALED_BYTES; bit++) {
        struct seal *fresh = seal_new(TOKEN, SALT, false);
        memcpy(frames, sealed, sizeof frames);
        ((uint8_t *)frames)[bit / 8] ^= 1U << bit % 8;
        cr_assert_not(seal_open_frame(fresh, frames[0], SEALED_BYTES, false));
        cr_assert_not(seal_open_frame(fresh, frames[1], SEALED_BYTES, false));
        cr_assert(seal_is_broken(fresh));
        seal_free(fresh);
    }
}

static bool opens(const char *salt, bool is_dialer, const char *sealed, size_t bytes, bool more) {
    char frame[SEALED_BYTES];
    struct seal *fresh = seal_new(TOKEN, salt, is_dialer);
    bool opened = seal_open_frame(fresh, memcpy(frame, sealed, bytes), bytes, more);
    seal_free(fresh);
    return opened;
}

Test(seal, a_frame_opens_only_in_its_own_place) {
    char first[SEALED_BYTES], second[SEALED_BYTES];
    seal_frame(dialer, first, WORDS, sizeof WORDS, true);
    seal_frame(dialer, second, WORDS, sizeof WORDS, true);
    cr_assert(opens(SALT, false, first, SEALED_BYTES, true));
    cr_assert_not(opens(SALT, false, second, SEALED_BYTES, true), "after one that was left out");
    cr_assert_not(opens(SALT, true, first, SEALED_BYTES, true), "sent back");
    cr_assert_not(opens(SALT + 1, false, first, SEALED_BYTES, true), "on another connection");
    cr_assert_not(opens(SALT, false, first, SEALED_BYTES, false), "as the end of its message");
    for (size_t bytes = 0; bytes < SEALED_BYTES; bytes++)
        cr_assert_not(opens(SALT, false, first, bytes, true), "cut short");
}

/* ---- A tap on the wire, which passes one connection on */

static struct tap {
    int door;
    struct tap_side {
        int from, to;
        struct watch *watch;
        char seen[4096];
        size_t seen_bytes;
        bool spoils;
    } up, down;
} tap;

static void pass_on(void *context) {
    struct tap_side *side = context;
    char *bytes = side->seen + side->seen_bytes;
    ssize_t count = read(side->from, bytes, sizeof side->seen - side->seen_bytes);
    if (count <= 0) {
        watch_end(side->watch);
        side->watch = NULL;
        return;
    }
    if (side->spoils)
        bytes[count - 1] ^= 1;
    side->spoils = false;
    side->seen_bytes += (size_t)count;
    send(side->to, bytes, (size_t)count, MSG_NOSIGNAL);
}

static int connect_to_server(void) {
    const struct sockaddr_in address = {.sin_family = AF_INET,
                                        .sin_port = htons(listener_port(server.listener)),
                                        .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int descriptor = socket(AF_INET, SOCK_STREAM, 0);
    cr_assert_eq(connect(descriptor, (const struct sockaddr *)&address, sizeof address), 0);
    return descriptor;
}

static void note_readable(void *flag) {
    *(bool *)flag = true;
}

static struct client client;

static void exchange_through_tap(enum protection protection) {
    server_open("127.0.0.1", 0, protection);
    server.echo = true;
    struct address address = {.host = "127.0.0.1"};
    tap.door = address_listen(&address, &error);
    client_dial(&client, network, address_text(address.host, address.port),
                listener_token(server.listener));
    bool knocked = false;
    struct watch *watch = loop_watch(loop, tap.door, note_readable, &knocked);
    RUN_UNTIL(knocked);
    watch_end(watch);
    tap.up.from = tap.down.to = accept(tap.door, NULL, NULL);
    tap.up.to = tap.down.from = connect_to_server();
    tap.up.watch = loop_watch(loop, tap.up.from, pass_on, &tap.up);
    tap.down.watch = loop_watch(loop, tap.down.from, pass_on, &tap.down);

    struct block *block = block_new(sizeof WORDS);
    memcpy(block->data, WORDS, sizeof WORDS);
    link_send(client.link, PING(1), &(struct slice){block, block->data, block->bytes});
    block_drop(block);
    RUN_UNTIL(client.received);
    cr_assert_str_eq(server.last->payload, WORDS);
}

static void remove_tap(void) {
    watch_end(tap.up.watch);
    watch_end(tap.down.watch);
    close(tap.door);
    close(tap.up.from);
    close(tap.up.to);
    link_close(client.link);
    rig_stop();
}

TestSuite(tap, .timeout = 60, .init = rig_start, .fini = remove_tap);

static bool has_seen(const char *text) {
    return memmem(tap.up.seen, tap.up.seen_bytes, text, strlen(text));
}

Test(tap, sees_the_payload_of_a_clear_link_but_not_its_token) {
    exchange_through_tap(BY_TOKEN_CLEAR);
    cr_assert(has_seen(WORDS) && !has_seen(listener_token(server.listener) + 1));
}

Test(tap, sees_neither_on_a_sealed_link) {
    exchange_through_tap(BY_TOKEN_SEALED);
    cr_assert(!has_seen(WORDS) && !has_seen(listener_token(server.listener) + 1));
}

Test(tap, a_change_on_the_way_up_ends_the_connection_at_both_ends) {
    exchange_through_tap(BY_TOKEN_SEALED);
    tap.up.spoils = true;
    link_send(client.link, PING(2), NULL);
    RUN_UNTIL(!tap.up.spoils);
    link_send(client.link, PING(3), NULL);
    RUN_UNTIL(server.lost && client.lost);
    cr_assert(server.received == 1 && client.received == 1);
    cr_assert_eq(times_logged("changed on its way"), 1);
}

Test(tap, a_change_on_the_way_down_ends_the_connection) {
    exchange_through_tap(BY_TOKEN_SEALED);
    tap.down.spoils = true;
    link_send(client.link, PING(2), NULL);
    RUN_UNTIL(client.lost);
    cr_assert_eq(client.received, 1);
}

Test(tap, a_recording_is_not_admitted_again) {
    exchange_through_tap(BY_TOKEN_SEALED);
    int again = connect_to_server();
    const char *ready = memmem(tap.up.seen, tap.up.seen_bytes, "INITIATE", strlen("INITIATE"));
    cr_assert_not_null(ready);
    /* Up to the three bytes that begin that command, which has to wait for the answer. */
    cr_assert_gt(send(again, tap.up.seen, (size_t)(ready - tap.up.seen) - 3, MSG_NOSIGNAL), 0);
    RUN_UNTIL(times_logged("wrong token"));
    cr_assert_eq(server.received, 1);
    close(again);
}
