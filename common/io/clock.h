/* What differs each time that it is asked, and so what a core must be handed. */
#ifndef REKNIT_IO_CLOCK_H
#define REKNIT_IO_CLOCK_H

#include <stdint.h>
#include <time.h>

uint64_t clock_ms(void); /* monotonic */
uint64_t clock_ns(void); /* monotonic */
double clock_unix_seconds(void);
uint64_t random_id(void); /* never 0 */

/* A time of clock_ms as a deadline on CLOCK_MONOTONIC. */
static inline struct timespec clock_to_timespec(uint64_t time_ms) {
    return (struct timespec){(time_t)(time_ms / 1000), (long)(time_ms % 1000) * 1000000};
}

#endif
