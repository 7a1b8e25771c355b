#include "common/device/thread_pool.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>

#include "common/base/basics.h"
#include "common/base/thread.h"

/* Pieces are handed out as threads ask for them, and the caller waits only for those that were
 * taken. So a helper that is slow to wake, or has no processor, holds up nobody. */
struct thread_pool {
    pthread_mutex_t lock;
    pthread_cond_t posted, finished;
    const struct parallel_work *work; /* NULL when there is none */
    size_t next_item, running_pieces;
    bool started, stopping;
    size_t helper_count;
    pthread_t *helpers;
};

/* Called with the lock, which it holds again on return. */
static void run_pieces(struct thread_pool *pool) {
    while (pool->work && pool->next_item < pool->work->items) {
        const struct parallel_work *work = pool->work;
        size_t first = pool->next_item;
        size_t end = pool->next_item = MIN(first + work->piece_items, work->items);
        pool->running_pieces++;
        pthread_mutex_unlock(&pool->lock);
        work->run(work->context, first, end);
        pthread_mutex_lock(&pool->lock);
        if (--pool->running_pieces == 0)
            pthread_cond_signal(&pool->finished);
    }
}

static void *help(void *argument) {
    struct thread_pool *pool = argument;
    pthread_setname_np(pthread_self(), "reknit-fold");
    pthread_mutex_lock(&pool->lock);
    while (!pool->stopping) {
        run_pieces(pool);
        pthread_cond_wait(&pool->posted, &pool->lock);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

static void start_helpers(struct thread_pool *pool) {
    struct error ignored;
    size_t count = 0;
    while (count < pool->helper_count && thread_start(&pool->helpers[count], help, pool, &ignored))
        count++;
    pool->helper_count = count;
    pool->started = true;
}

/* Returns false, having done nothing, if there are no helpers or another caller has them. */
static bool share(struct thread_pool *pool, const struct parallel_work *work) {
    pthread_mutex_lock(&pool->lock);
    bool vacant = !pool->work && pool->helper_count;
    if (vacant) {
        if (!pool->started)
            start_helpers(pool);
        pool->work = work;
        pool->next_item = 0;
        size_t wanted = MIN(divide_up(work->items, work->piece_items) - 1, pool->helper_count);
        for (size_t i = 0; i < wanted; i++)
            pthread_cond_signal(&pool->posted);
        run_pieces(pool);
        while (pool->running_pieces)
            pthread_cond_wait(&pool->finished, &pool->lock);
        pool->work = NULL;
    }
    pthread_mutex_unlock(&pool->lock);
    return vacant;
}

void thread_pool_run(struct thread_pool *pool, const struct parallel_work *work) {
    if (work->items <= work->piece_items || !share(pool, work))
        work->run(work->context, 0, work->items);
}

struct thread_pool *thread_pool_new(size_t threads) {
    struct thread_pool *pool = allocate(1, sizeof *pool);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->posted, NULL);
    pthread_cond_init(&pool->finished, NULL);
    pool->helper_count = threads - 1;
    pool->helpers = allocate(pool->helper_count, sizeof *pool->helpers);
    return pool;
}

void thread_pool_free(struct thread_pool *pool) {
    pthread_mutex_lock(&pool->lock);
    pool->stopping = true;
    pthread_cond_broadcast(&pool->posted);
    pthread_mutex_unlock(&pool->lock);
    for (size_t i = 0; pool->started && i < pool->helper_count; i++)
        pthread_join(pool->helpers[i], NULL);
    pthread_cond_destroy(&pool->finished);
    pthread_cond_destroy(&pool->posted);
    pthread_mutex_destroy(&pool->lock);
    free(pool->helpers);
    free(pool);
}
