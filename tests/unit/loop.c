#include <criterion/criterion.h>
#include <pthread.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#include "common/base/basics.h"
#include "common/io/clock.h"
#include "common/io/loop.h"

static struct loop *loop;
static int ends[2];

static void start(void) {
    loop = loop_new(&(struct error){0});
    cr_assert_eq(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
}

static void stop(void) {
    loop_free(loop);
}

TestSuite(loop, .timeout = 30, .init = start, .fini = stop);

struct counter {
    struct watch *watch;
    int calls;
    struct counter *other;
};

static void count(void *context) {
    ((struct counter *)context)->calls++;
}

static void watch_counted(struct counter *counter, int descriptor, void (*ready)(void *)) {
    counter->watch = loop_watch(loop, descriptor, ready, counter);
}

static int calls_in_turn(struct counter *counter, int timeout_ms) {
    counter->calls = 0;
    loop_turn(loop, timeout_ms);
    return counter->calls;
}

Test(loop, calls_back_while_readable_or_ended) {
    struct counter counter;
    char byte = 0;
    watch_counted(&counter, ends[0], count);
    cr_assert_eq(calls_in_turn(&counter, 1), 0);
    cr_assert_eq(write(ends[1], &byte, 1), 1);
    cr_assert_eq(calls_in_turn(&counter, -1), 1);
    cr_assert_eq(calls_in_turn(&counter, -1), 1);
    cr_assert_eq(read(ends[0], &byte, 1), 1);
    cr_assert_eq(calls_in_turn(&counter, 0), 0);
    close(ends[1]);
    cr_assert_eq(calls_in_turn(&counter, -1), 1);
    watch_end(counter.watch);
    cr_assert_eq(calls_in_turn(&counter, 0), 0);
}

static void *want_writable(void *watch) {
    watch_writable(watch, true);
    return NULL;
}

Test(loop, another_thread_can_ask_for_writability) {
    struct counter counter;
    pthread_t thread;
    watch_counted(&counter, ends[0], count);
    pthread_create(&thread, NULL, want_writable, counter.watch);
    cr_assert_eq(calls_in_turn(&counter, -1), 1);
    pthread_join(thread, NULL);
    watch_writable(counter.watch, false);
    cr_assert_eq(calls_in_turn(&counter, 0), 0);
    watch_end(counter.watch);
}

static void count_and_ask_again(void *context) {
    count(context);
    watch_again(((struct counter *)context)->watch);
}

Test(loop, again_is_once_on_the_next_turn) {
    struct counter counter;
    watch_counted(&counter, ends[0], count);
    watch_again(counter.watch);
    watch_again(counter.watch);
    cr_assert_eq(calls_in_turn(&counter, -1), 1);
    cr_assert_eq(calls_in_turn(&counter, 0), 0);
    watch_end(counter.watch);

    watch_counted(&counter, ends[0], count_and_ask_again);
    cr_assert_eq(write(ends[1], "x", 1), 1);
    cr_assert_eq(calls_in_turn(&counter, -1), 1);
    cr_assert_eq(calls_in_turn(&counter, -1), 1, "readable and asked for is still one call");
    watch_end(counter.watch);
    cr_assert_eq(calls_in_turn(&counter, 0), 0);
}

static void end_both(void *context) {
    struct counter *counter = context;
    counter->calls++;
    watch_end(counter->other->watch);
    watch_end(counter->watch);
}

Test(loop, a_watch_that_is_due_can_be_ended_by_another) {
    struct counter first = {0}, second = {.other = &first};
    first.other = &second;
    watch_counted(&first, ends[0], end_both);
    watch_counted(&second, ends[1], end_both);
    watch_writable(first.watch, true);
    watch_writable(second.watch, true);
    loop_turn(loop, -1);
    cr_assert_eq(first.calls + second.calls, 1);
}

Test(loop, one_turn_serves_everything_that_is_ready) {
    struct counter counters[300] = {0};
    for (size_t i = 0; i < COUNT_OF(counters); i++)
        watch_counted(&counters[i], eventfd(1, 0), count);
    loop_turn(loop, -1);
    for (size_t i = 0; i < COUNT_OF(counters); i++) {
        cr_assert_eq(counters[i].calls, 1);
        watch_end(counters[i].watch);
    }
}

static void note_signal(void *context, int signal) {
    *(int *)context = signal;
}

Test(loop, each_signal_reaches_its_own_handler) {
    int first = 0, second = 0;
    loop_signal(loop, SIGUSR1, note_signal, &first);
    loop_signal(loop, SIGUSR2, note_signal, &second);
    raise(SIGUSR2);
    loop_turn(loop, -1);
    cr_assert(first == 0 && second == SIGUSR2);
    raise(SIGUSR1);
    loop_turn(loop, -1);
    cr_assert_eq(first, SIGUSR1);
}

Test(loop, clocks_agree_and_ids_differ) {
    uint64_t before_ms = clock_ms(), now_ns = clock_ns(), after_ms = clock_ms();
    cr_assert(before_ms <= now_ns / 1000000 && now_ns / 1000000 <= after_ms);
    double earlier = (double)time(NULL);
    cr_assert_geq(clock_unix_seconds(), earlier);
    uint64_t id = random_id();
    cr_assert(id != 0 && id != random_id());
}
