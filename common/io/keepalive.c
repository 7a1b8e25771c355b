#include "common/io/keepalive.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "common/base/pace.h"
#include "common/base/thread.h"
#include "common/io/clock.h"

struct keepalive {
    keepalive_callback *callback;
    void *context;
    pthread_t thread;
    _Atomic uint64_t lease_ms;

    pthread_mutex_t lock;
    pthread_cond_t closed;
    bool is_closed;
    const char *operation; /* NULL while the loop is not in one */
    uint64_t operation_start_ms;
};

static void *run_keepalive(void *argument) {
    struct keepalive *keepalive = argument;
    struct pace pace = {0};
    pthread_mutex_lock(&keepalive->lock);
    while (!keepalive->is_closed) {
        uint64_t now_ms = clock_ms();
        if (pace_beat(&pace, now_ms, keepalive->lease_ms) && keepalive->operation)
            keepalive->callback(keepalive->context, keepalive->operation,
                                now_ms - keepalive->operation_start_ms);
        const struct timespec deadline =
            clock_to_timespec(pace_next_beat_ms(&pace, keepalive->lease_ms));
        pthread_cond_clockwait(&keepalive->closed, &keepalive->lock, CLOCK_MONOTONIC, &deadline);
    }
    pthread_mutex_unlock(&keepalive->lock);
    return NULL;
}

struct keepalive *keepalive_new(keepalive_callback *callback, void *context, uint64_t lease_ms,
                                struct error *error) {
    struct keepalive *keepalive = allocate(1, sizeof *keepalive);
    *keepalive = (struct keepalive){.callback = callback,
                                    .context = context,
                                    .lease_ms = lease_ms,
                                    .lock = PTHREAD_MUTEX_INITIALIZER,
                                    .closed = PTHREAD_COND_INITIALIZER};
    if (thread_start(&keepalive->thread, run_keepalive, keepalive, error))
        return keepalive;
    free(keepalive);
    return NULL;
}

void keepalive_free(struct keepalive *keepalive) {
    pthread_mutex_lock(&keepalive->lock);
    keepalive->is_closed = true;
    pthread_cond_signal(&keepalive->closed);
    pthread_mutex_unlock(&keepalive->lock);
    pthread_join(keepalive->thread, NULL);
    free(keepalive);
}

void keepalive_set_lease(struct keepalive *keepalive, uint64_t lease_ms) {
    keepalive->lease_ms = lease_ms;
}

void keepalive_begin(struct keepalive *keepalive, const char *operation) {
    pthread_mutex_lock(&keepalive->lock);
    keepalive->operation = operation;
    keepalive->operation_start_ms = clock_ms();
    pthread_mutex_unlock(&keepalive->lock);
}

const char *keepalive_end(struct keepalive *keepalive) {
    pthread_mutex_lock(&keepalive->lock);
    const char *operation = keepalive->operation;
    keepalive->operation = NULL;
    pthread_mutex_unlock(&keepalive->lock);
    return operation;
}
