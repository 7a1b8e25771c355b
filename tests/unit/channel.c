#include <criterion/criterion.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "common/io/channel.h"
#include "common/io/clock.h"
#include "tests/support/process_probes.h"
#include "tests/support/random.h"

static struct channel *near, *far;
static struct delivery delivery;
static struct error error;
static uint8_t filler[MIB];
static int descriptors_at_start;

static void connect_ends(void) {
    int ends[2];
    cr_assert_eq(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    near = channel_new(ends[0]);
    far = channel_new(ends[1]);
}

static void free_ends(void) {
    channel_free(near);
    channel_free(far);
    near = far = NULL;
}

static void start(void) {
    signal(SIGPIPE, SIG_DFL);
    capture_log();
    descriptors_at_start = open_descriptors();
    connect_ends();
}

TestSuite(channel, .timeout = 30, .init = start, .fini = free_ends);

/* Each descriptor is a counter that says which message it was sent with, and in which place. */
static void send_numbered(struct channel *channel, uint64_t number, size_t bytes, size_t count) {
    int descriptors[CHANNEL_MAX_DESCRIPTORS] = {0};
    for (size_t i = 0; i < count; i++)
        descriptors[i] = eventfd(number * 4 + i + 1, 0);
    GroupId *body = PART(GroupId, group_id, .id = {bytes, filler});
    channel_send(channel, WIRE(GROUP_ID, group_id, body, count, number), descriptors, count);
    for (size_t i = 0; i < count; i++)
        close(descriptors[i]);
}

static void check_delivery(uint64_t number) {
    const ProtobufCBinaryData *data = &delivery.message->group_id->id;
    bool right = delivery.message->step == number &&
                 delivery.descriptor_count == delivery.message->generation &&
                 (!data->len || memcmp(data->data, filler, data->len) == 0);
    for (size_t i = 0; right && i < delivery.descriptor_count; i++) {
        eventfd_t value;
        right = eventfd_read(delivery.descriptors[i], &value) == 0 && value == number * 4 + i + 1 &&
                fcntl(delivery.descriptors[i], F_GETFD) == FD_CLOEXEC;
    }
    cr_assert(right, "message %" PRIu64, number);
    delivery_close(&delivery);
}

Test(channel, descriptors_arrive_with_their_message_however_it_was_queued) {
    uint64_t seed = 1, sent = 0, received = 0, times_queued = 0;
    for (size_t i = 0; i < sizeof filler; i++)
        filler[i] = (uint8_t)random_next(&seed);
    for (int round = 0; round < 200 || received < sent; round++) {
        for (uint64_t burst = round < 200 ? random_below(&seed, 12) : 0; burst; burst--) {
            size_t bytes = random_below(&seed, random_below(&seed, 20) ? 200 : sizeof filler);
            send_numbered(near, sent++, bytes, random_below(&seed, 2) * random_below(&seed, 4));
        }
        for (uint64_t burst = random_below(&seed, 40); burst; burst--) {
            enum channel_state state = channel_receive(far, &delivery);
            cr_assert_neq(state, CHANNEL_CLOSED);
            if (state == CHANNEL_DELIVERED)
                check_delivery(received++);
            else
                times_queued += channel_flush(near);
        }
    }
    cr_assert_gt(times_queued, 0);
    cr_assert_not(channel_flush(near));
    cr_assert_eq(channel_receive(far, &delivery), CHANNEL_EMPTY);
    free_ends();
    cr_assert_eq(open_descriptors(), descriptors_at_start);
}

Test(channel, a_message_may_come_a_byte_at_a_time) {
    uint8_t bytes[100];
    send_numbered(far, 7, 10, 0);
    ssize_t count = read(channel_descriptor(near), bytes, sizeof bytes);
    for (ssize_t i = 0; i < count; i++) {
        cr_assert_eq(channel_receive(far, &delivery), CHANNEL_EMPTY);
        cr_assert_eq(write(channel_descriptor(near), &bytes[i], 1), 1);
    }
    cr_assert_eq(channel_receive(far, &delivery), CHANNEL_DELIVERED);
    check_delivery(7);
}

Test(channel, all_that_the_peer_sent_comes_before_its_end) {
    send_numbered(far, 0, 1, 1); /* never read, which makes the end a reset */
    send_numbered(near, 1, 1, 0);
    send_numbered(near, 2, 1, 3);
    channel_free(near);
    near = NULL;
    send_numbered(far, 0, 1, 1);
    cr_assert_not(channel_flush(far));
    for (uint64_t number = 1; number <= 2; number++) {
        cr_assert_eq(channel_receive(far, &delivery), CHANNEL_DELIVERED);
        check_delivery(number);
    }
    for (int i = 0; i < 2; i++)
        cr_assert_eq(channel_receive(far, &delivery), CHANNEL_CLOSED);
    cr_assert_str_empty(captured_log());
}

Test(channel, freeing_closes_descriptors_that_are_on_their_way) {
    send_numbered(near, 0, 1, 0);
    send_numbered(near, 1, sizeof filler, 2);
    send_numbered(near, 2, 1, 3);
    cr_assert(channel_flush(near));
    cr_assert_eq(channel_receive(far, &delivery), CHANNEL_DELIVERED);
    free_ends();
    cr_assert_eq(open_descriptors(), descriptors_at_start);
}

Test(channel, a_descriptor_that_was_taken_stays_open) {
    send_numbered(near, 0, 1, 2);
    cr_assert_eq(channel_receive(far, &delivery), CHANNEL_DELIVERED);
    int left = delivery.descriptors[0], taken = delivery.descriptors[1];
    delivery.descriptors[1] = -1;
    delivery_close(&delivery);
    cr_assert(fcntl(left, F_GETFD) < 0 && fcntl(taken, F_GETFD) >= 0);
}

Test(channel, garbage_closes_both_ends) {
    const uint32_t garbage[][2] = {{0}, {4, UINT32_MAX}, {WIRE_MAX_BYTES + 1}};
    for (size_t i = 0; i < COUNT_OF(garbage); i++) {
        send_numbered(near, 1, 1, 0);
        cr_assert_eq(write(channel_descriptor(near), garbage[i], sizeof garbage[i]), 8);
        send_numbered(near, 2, 1, 1);
        cr_assert_eq(channel_receive(far, &delivery), CHANNEL_DELIVERED);
        cr_assert_eq(channel_receive(far, &delivery), CHANNEL_CLOSED);
        cr_assert_eq(channel_receive(near, &delivery), CHANNEL_CLOSED);
        cr_assert_eq(times_logged("not a message"), (int)i + 1);
        free_ends();
        cr_assert_eq(open_descriptors(), descriptors_at_start);
        connect_ends();
    }
}

Test(channel, a_message_never_goes_without_its_descriptors) {
    channel_send(near, WIRE(FETCH, fetch, SIGNAL_PART, 0, 0), (int[]){-1}, 1);
    cr_assert_eq(channel_receive(far, &delivery), CHANNEL_CLOSED);
    cr_assert_eq(channel_receive(near, &delivery), CHANNEL_CLOSED);
    cr_assert_eq(times_logged("Bad file descriptor"), 1);
}

enum { ECHOES = 2000 };

static void await(struct channel *channel, short events) {
    poll(&(struct pollfd){.fd = channel_descriptor(channel), .events = events}, 1, -1);
}

static void flush_all(struct channel *channel) {
    while (channel_flush(channel))
        await(channel, POLLOUT);
}

static void receive_next(struct channel *channel, struct delivery *next) {
    while (channel_receive(channel, next) == CHANNEL_EMPTY)
        await(channel, POLLIN);
}

static void *send_all(void *unused) {
    for (uint64_t number = 0; number < ECHOES; number++) {
        send_numbered(near, number, number * 7, 0);
        flush_all(near);
    }
    return unused;
}

static void *echo_all(void *unused) {
    for (int i = 0; i < ECHOES; i++) {
        struct delivery next;
        receive_next(far, &next);
        channel_send(far, next.message, NULL, 0);
        flush_all(far);
    }
    return unused;
}

Test(channel, one_thread_sends_while_another_receives) {
    pthread_t sender, echo;
    pthread_create(&sender, NULL, send_all, NULL);
    pthread_create(&echo, NULL, echo_all, NULL);
    for (uint64_t number = 0; number < ECHOES; number++) {
        receive_next(near, &delivery);
        check_delivery(number);
    }
    pthread_join(sender, NULL);
    pthread_join(echo, NULL);
}

static const char *unique_name(void) {
    static char name[NAME_BYTES];
    snprintf(name, sizeof name, "reknit-test-%" PRIx64, random_id());
    return name;
}

Test(channel, a_name_has_one_holder) {
    const char *name = unique_name();
    cr_assert_eq(channel_connect(name, &error), -1);
    cr_assert(strstr(error.text, name));
    int listener = channel_listen(name, &error);
    cr_assert_eq(channel_listen(name, &error), -1);
    cr_assert(strstr(error.text, "in use"));

    pid_t peer = 0;
    cr_assert_eq(channel_accept(listener, &peer), -1);
    int dialled = channel_connect(name, &error);
    const int all[] = {listener, dialled, channel_accept(listener, &peer)};
    cr_assert_eq(peer, getpid());
    for (size_t i = 0; i < COUNT_OF(all); i++) {
        cr_assert(fcntl(all[i], F_GETFD) == FD_CLOEXEC && fcntl(all[i], F_GETFL) & O_NONBLOCK);
        close(all[i]);
    }
    cr_assert_geq(channel_listen(name, &error), 0);
    cr_assert_eq(channel_listen(memset(filler, 'x', 200), &error), -1);
    cr_assert(strstr(error.text, "too long"));
}

Test(channel, both_ends_hang_up_on_another_user) {
    const char *name = unique_name();
    int listener = channel_listen(name, &error);
    if (geteuid() != 0 || seteuid(65534) != 0)
        cr_skip_test("only root can act as another user");
    int dialled = channel_connect(name, &error);
    cr_assert_eq(seteuid(0), 0);
    cr_assert_eq(dialled, -1);
    cr_assert(strstr(error.text, "another user"));
    cr_assert_eq(channel_accept(listener, &(pid_t){0}), -1);
}
