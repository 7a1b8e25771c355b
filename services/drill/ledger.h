/* Reads what the library handed to each trainer, and the state that each worker then had. */
#ifndef REKNIT_DRILL_LEDGER_H
#define REKNIT_DRILL_LEDGER_H

#include <jansson.h>

#include "common/model/samples.h"

/* The earliest step at which something was wrong, or 0 and no text. */
struct finding {
    uint64_t step;
    struct error what;
};

struct ledger {
    json_t *tensors; /* their names, in the order of the hashes */
    struct schedule schedule;
    uint64_t last_step; /* nothing later was committed, so nothing later is read */

    /* By step, from 0. */
    struct state_entry {
        uint64_t generation;
        uint64_t *hashes; /* NULL if no worker had it */
        char worker[NAME_BYTES];
    } * states;
    /* By step and share. */
    struct share_entry {
        uint64_t generation, samples_hash; /* 0 if nobody computed it */
    } * shares;
    uint8_t *trained; /* a bit for each epoch and sample */

    uint64_t state_count, share_count, sample_count;
    struct finding replicas, samples, departure; /* the last is from the reference */
};

/* The reference may be NULL. A directory with no ledger reads as one in which nothing was done. */
void ledger_load(struct ledger *ledger, const char *run_directory, const struct settings *job,
                 uint64_t last_step, const struct ledger *reference);
void ledger_release(struct ledger *ledger);

#endif
