#include <criterion/criterion.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>

#include "common/base/basics.h"
#include "common/device/thread_pool.h"
#include "tests/support/random.h"

TestSuite(thread_pool, .timeout = 60);

enum { MAX_ITEMS = 300, THREADS = 3 };

static void count_visits(const void *visits, size_t first, size_t end) {
    for (size_t i = first; i < end; i++)
        ((atomic_int *)visits)[i]++;
}

/* Returns NULL if any item ran other than once. */
static void *run_many_ranges(void *pool) {
    uint64_t random = 1;
    for (int round = 0; round < 2000; round++) {
        atomic_int visits[MAX_ITEMS] = {0};
        size_t items = random_below(&random, MAX_ITEMS);
        size_t piece_items = 1 + random_below(&random, 40);
        thread_pool_run(pool, &(struct parallel_work){count_visits, visits, items, piece_items});
        for (size_t i = 0; i < MAX_ITEMS; i++)
            if (visits[i] != (i < items))
                return NULL;
    }
    return pool;
}

Test(thread_pool, runs_each_item_once_with_any_number_of_threads_and_two_callers) {
    for (size_t threads = 1; threads <= 8; threads *= 2) {
        struct thread_pool *pool = thread_pool_new(threads);
        pthread_t other;
        void *others_result;
        cr_assert_eq(pthread_create(&other, NULL, run_many_ranges, pool), 0);
        cr_assert_not_null(run_many_ranges(pool));
        pthread_join(other, &others_result);
        cr_assert_not_null(others_result);
        thread_pool_free(pool);
    }
}

static pthread_barrier_t meeting;
static atomic_int threads_blocking_signals;

static void meet_the_others(const void *unused, size_t first, size_t end) {
    (void)unused, (void)first, (void)end;
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    threads_blocking_signals += sigismember(&blocked, SIGTERM) && sigismember(&blocked, SIGINT);
    pthread_barrier_wait(&meeting);
}

Test(thread_pool, every_thread_takes_part_and_only_helpers_block_signals) {
    struct thread_pool *pool = thread_pool_new(THREADS);
    pthread_barrier_init(&meeting, NULL, THREADS);
    for (int round = 1; round <= 50; round++) {
        thread_pool_run(pool, &(struct parallel_work){meet_the_others, NULL, THREADS, 1});
        cr_assert_eq(threads_blocking_signals, round * (THREADS - 1));
    }
    thread_pool_free(pool);
}

static sem_t finished_items;

static void stall_on_the_first_item(const void *visits, size_t first, size_t end) {
    for (int others = 1; first == 0 && others < MAX_ITEMS; others++)
        sem_wait(&finished_items);
    count_visits(visits, first, end);
    sem_post(&finished_items);
}

Test(thread_pool, a_stalled_thread_holds_up_only_its_own_piece) {
    struct thread_pool *pool = thread_pool_new(2);
    atomic_int visits[MAX_ITEMS] = {0};
    sem_init(&finished_items, 0, 0);
    thread_pool_run(pool, &(struct parallel_work){stall_on_the_first_item, visits, MAX_ITEMS, 1});
    cr_assert_eq(visits[0], 1);
    thread_pool_free(pool);
}
