#include "common/io/log_writer.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "common/base/basics.h"
#include "common/base/thread.h"
#include "common/io/clock.h"

enum { WRITE_WAIT_MS = 50, QUEUE_BYTES = 256 * KIB };

static bool is_started;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
/* Static, so that an allocation failure can be logged. It includes the bytes being written. */
static char queue[QUEUE_BYTES];
static size_t queued_bytes;
static uint64_t nonempty_since_ms;

static void *run_writer(void *argument) {
    pthread_mutex_lock(&lock);
    while (is_started) {
        while (!queued_bytes)
            pthread_cond_wait(&changed, &lock);
        size_t line_bytes = (char *)rawmemchr(queue, '\n') + 1 - queue;
        pthread_mutex_unlock(&lock);
        (void)TEMP_FAILURE_RETRY(write(STDERR_FILENO, queue, line_bytes));
        pthread_mutex_lock(&lock);
        queued_bytes -= line_bytes;
        memmove(queue, queue + line_bytes, queued_bytes);
        pthread_cond_broadcast(&changed);
    }
    pthread_mutex_unlock(&lock);
    return argument;
}

bool log_writer_start(struct error *error) {
    pthread_t thread;
    is_started = true;
    if (thread_start(&thread, run_writer, NULL, error))
        pthread_detach(thread);
    else
        is_started = false;
    return is_started;
}

bool log_writer_submit(const char *line, size_t length) {
    if (!is_started)
        return false;
    pthread_mutex_lock(&lock);
    if (!queued_bytes)
        nonempty_since_ms = clock_ms();
    if (length <= sizeof queue - queued_bytes) {
        memcpy(queue + queued_bytes, line, length);
        queued_bytes += length;
        pthread_cond_broadcast(&changed);
    }
    /* A service is killed soon after its last line, so a responsive file is written synchronously.
     */
    const struct timespec deadline = clock_to_timespec(nonempty_since_ms + WRITE_WAIT_MS);
    while (queued_bytes &&
           pthread_cond_clockwait(&changed, &lock, CLOCK_MONOTONIC, &deadline) != ETIMEDOUT)
        continue;
    pthread_mutex_unlock(&lock);
    return true;
}
