#include "common/io/clock.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

#include "common/io/log.h"

uint64_t clock_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

uint64_t clock_ms(void) {
    return clock_ns() / 1000000;
}

double clock_unix_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

uint64_t random_id(void) {
    uint64_t id = 0;
    while (!id)
        if (TEMP_FAILURE_RETRY(getrandom(&id, sizeof id, 0)) != sizeof id) {
            log_line("getrandom: %s", strerror(errno));
            abort();
        }
    return id;
}
