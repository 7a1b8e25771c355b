/* The rhythm of a process that sends signs of life and watches for those of others. */
#ifndef REKNIT_BASE_PACE_H
#define REKNIT_BASE_PACE_H

#include <stdbool.h>

#include "common/base/basics.h"

struct pace {
    uint64_t ticked_ms, beat_ms;
};

/* Often enough that a few late beats cost nobody a lease, and that a progress bar moves. */
static inline uint64_t pace_interval_ms(uint64_t lease_ms) {
    return MAX(MIN(lease_ms / 5, 200), 1);
}

/* True if this process has itself been stopped or starved since the last call. Every lease then
 * looks expired, though the signs of life are only waiting to be read. */
static inline bool pace_overslept(struct pace *pace, uint64_t now_ms, uint64_t lease_ms) {
    bool overslept = pace->ticked_ms && now_ms - pace->ticked_ms > lease_ms / 2;
    pace->ticked_ms = now_ms;
    return overslept;
}

/* On the clock's multiples, so that a machine's processes wake together: idle, a wake-up costs far
 * more than what is done in it. */
static inline uint64_t pace_next_beat_ms(const struct pace *pace, uint64_t lease_ms) {
    return round_up(pace->beat_ms + 1, pace_interval_ms(lease_ms));
}

static inline bool pace_beat(struct pace *pace, uint64_t now_ms, uint64_t lease_ms) {
    if (now_ms < pace_next_beat_ms(pace, lease_ms))
        return false;
    pace->beat_ms = now_ms;
    return true;
}

#endif
