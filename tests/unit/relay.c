/* The test is both ends of one relayed connection, and tells the relay what time it is. */
#include <criterion/criterion.h>
#include <errno.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/io/address.h"
#include "common/io/clock.h"
#include "services/drill/relay.h"

enum { HOUR_MS = 60 * 60 * 1000 };

static struct loop *loop;
static struct relay *relay;
static int listening, dialer, listener;

static void set_up(void) {
    struct error error;
    struct address address = {.host = "127.0.0.1"};
    listening = address_listen(&address, &error);
    loop = loop_new(&error);
    cr_assert(listening >= 0 && loop, "%s", error.text);
    relay = relay_new(loop);
    relay_note_listener(relay, "host-1", address.port);
    const struct sockaddr_in route = {.sin_family = AF_INET,
                                      .sin_port = htons(relay_route(relay, "host-0", address.port)),
                                      .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    dialer = socket(AF_INET, SOCK_STREAM, 0);
    cr_assert_eq(connect(dialer, (const struct sockaddr *)&route, sizeof route), 0);
    loop_turn(loop, -1);
    relay_pump(relay, clock_ms());
    cr_assert_eq(poll(&(struct pollfd){listening, POLLIN, 0}, 1, -1), 1);
    listener = accept(listening, NULL, NULL);
}

static void tear_down(void) {
    relay_free(relay);
    loop_free(loop);
    close(listener);
    close(dialer);
    close(listening);
}

TestSuite(relay, .init = set_up, .fini = tear_down, .timeout = 30);

/* Until when the relay holds a byte that `from` sends, or UINT64_MAX if it passes at once. Either
 * way the byte arrives. */
static uint64_t held_until_ms(int from, int to) {
    char byte = 'x';
    cr_assert_eq(write(from, &byte, 1), 1);
    loop_turn(loop, -1);
    uint64_t due_ms = relay_pump(relay, clock_ms());
    if (due_ms != UINT64_MAX) {
        cr_assert_eq(recv(to, &byte, 1, MSG_DONTWAIT), -1);
        relay_pump(relay, due_ms);
    }
    cr_assert_eq(read(to, &byte, 1), 1);
    return due_ms;
}

Test(relay, a_one_way_partition_holds_only_that_way) {
    uint64_t end_ms = clock_ms() + HOUR_MS;
    relay_hinder(relay, &(struct hindrance){"host-1", "host-0", DIRECTION_OUT, 0, end_ms});
    cr_assert_eq(held_until_ms(dialer, listener), UINT64_MAX);
    cr_assert_eq(held_until_ms(listener, dialer), end_ms);
}

Test(relay, a_delay_counts_from_the_sending) {
    uint64_t start_ms = clock_ms();
    relay_hinder(relay, &(struct hindrance){"host-1", "", DIRECTION_IN, HOUR_MS, UINT64_MAX});
    uint64_t due_ms = held_until_ms(dialer, listener);
    cr_assert(due_ms >= start_ms + HOUR_MS && due_ms <= clock_ms() + HOUR_MS);
    cr_assert_eq(held_until_ms(listener, dialer), UINT64_MAX);
}

Test(relay, other_links_are_left_alone) {
    const struct hindrance other = {"host-1", "buffers", DIRECTION_BOTH, 0, clock_ms() + HOUR_MS};
    cr_assert_not(relay_has_link(relay, &other));
    relay_hinder(relay, &other);
    relay_reset(relay, &other);
    cr_assert_eq(held_until_ms(dialer, listener), UINT64_MAX);
    cr_assert_eq(held_until_ms(listener, dialer), UINT64_MAX);
}

Test(relay, a_reset_reaches_both_ends) {
    const struct hindrance all = {.process = "host-0"};
    cr_assert(relay_has_link(relay, &all));
    relay_reset(relay, &all);
    char byte;
    cr_assert(read(dialer, &byte, 1) == -1 && errno == ECONNRESET);
    cr_assert(read(listener, &byte, 1) == -1 && errno == ECONNRESET);
}
