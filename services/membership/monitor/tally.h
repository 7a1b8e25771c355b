/* What has happened since this membership started, and what the hosts last measured. No I/O. */
#ifndef REKNIT_MONITOR_TALLY_H
#define REKNIT_MONITOR_TALLY_H

#include <jansson.h>

#include "common/wire/wire.h"

struct commit_mark {
    uint64_t commits, ms;
};

struct host_load {
    uint64_t host, generation, heard_ms;
    Load *load;
};

/* Zeroed, it is ready. */
struct tally {
    struct commit_mark last, newer, older; /* the rate is measured from the oldest */
    uint64_t steps;                        /* that the job is to have, or 0 */
    uint64_t swaps, steps_lost, checkpoint_failures;
    uint64_t recoveries, recovery_ms, last_recovery_ms;
    json_t *checkpoint_error; /* why the latest checkpoint failed, or NULL if it did not */
    json_t *metrics;          /* the latest value of each */
    struct host_load *loads;
    size_t load_count, load_capacity;
};

void tally_release(struct tally *tally);

/* Allocates only for a metric that is new, or finite again. */
void tally_commit(struct tally *tally, const Prepared *prepared, uint64_t now_ms);
void tally_event(struct tally *tally, const char *event, const json_t *fields);
void tally_heartbeat(struct tally *tally, const Message *message, uint64_t now_ms);

/* Over the last few seconds or steps, whichever take longer. It falls once a commit is overdue. */
double tally_steps_per_second(const struct tally *tally, uint64_t now_ms);
/* NULL if the host has sent none. */
const struct host_load *tally_load(const struct tally *tally, uint64_t host);

#endif
