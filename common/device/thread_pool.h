/* Threads that help a caller through a range of work, and sleep otherwise. */
#ifndef REKNIT_DEVICE_THREAD_POOL_H
#define REKNIT_DEVICE_THREAD_POOL_H

#include <stddef.h>

struct thread_pool;

struct parallel_work {
    void (*run)(const void *context, size_t first, size_t end);
    const void *context;
    size_t items;
    size_t piece_items; /* what a thread takes at a time */
};

/* `threads` counts the caller's. The others start when there is first work for them, and block all
 * signals. */
struct thread_pool *thread_pool_new(size_t threads);
void thread_pool_free(struct thread_pool *pool);

/* Returns once every item has run. From any thread: one that finds the pool in use, or that the
 * system refuses more threads, does the work alone. */
void thread_pool_run(struct thread_pool *pool, const struct parallel_work *work);

#endif
