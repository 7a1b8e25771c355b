/* How fast this machine copies memory: memory-copy BYTES THREADS SECONDS.
 *
 * Each thread copies its part of BYTES over and over, and waits for no other. Prints the
 * milliseconds in which they copy BYTES between them. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/basics.h"
#include "common/io/clock.h"

/* A batch is long enough for the clock to cost nothing. */
enum { BATCH_BYTES = 1 << 20, PAGE_BYTES = 4096, MOST_THREADS = 1024 };

static size_t part_bytes;
static double duration_s;
static pthread_barrier_t start;
/* Through a pointer, so that the compiler cannot drop a copy that nobody reads. */
static void *(*volatile copy)(void *, const void *, size_t) = memcpy;

static double now_s(void) {
    return (double)clock_ns() / 1e9;
}

static _Noreturn void give_up(const char *reason) {
    fprintf(stderr, "memory-copy: %s\n", reason);
    _Exit(EXIT_FAILURE);
}

static void *touched_part(void) {
    void *part = aligned_alloc(PAGE_BYTES, round_up(part_bytes, PAGE_BYTES));
    if (!part)
        give_up("out of memory");
    return memset(part, 1, part_bytes);
}

static void *measure(void *bytes_per_s) {
    void *from = touched_part(), *to = touched_part();
    size_t batch = divide_up(BATCH_BYTES, part_bytes), copies = 0;
    pthread_barrier_wait(&start);
    double began_s = now_s();
    for (; now_s() - began_s < duration_s; copies += batch)
        for (size_t i = 0; i < batch; i++)
            copy(to, from, part_bytes);
    *(double *)bytes_per_s = (double)(copies * part_bytes) / (now_s() - began_s);
    pthread_barrier_wait(&start);
    free(from);
    free(to);
    return NULL;
}

int main(int argc, char **argv) {
    size_t bytes = argc == 4 ? strtoull(argv[1], NULL, 10) : 0;
    size_t count = argc == 4 ? strtoull(argv[2], NULL, 10) : 0;
    if (bytes == 0 || count == 0 || count > MOST_THREADS)
        give_up("usage: memory-copy BYTES THREADS SECONDS");
    part_bytes = divide_up(bytes, count);
    duration_s = strtod(argv[3], NULL);

    pthread_t threads[MOST_THREADS];
    double rates[MOST_THREADS], bytes_per_s = 0;
    pthread_barrier_init(&start, NULL, count);
    for (size_t i = 0; i < count; i++)
        if (pthread_create(&threads[i], NULL, measure, &rates[i]) != 0)
            give_up("cannot start a thread");
    for (size_t i = 0; i < count; i++) {
        pthread_join(threads[i], NULL);
        bytes_per_s += rates[i];
    }
    printf("%.5g\n", 1e3 * (double)bytes / bytes_per_s);
    return EXIT_SUCCESS;
}
