/* NCCL's stand-in: ranks are threads of one process, and their memory is the host's. It ends the
 * process if two ranks disagree on an operation or a count, or if one breaks the table's rules. */
#ifndef REKNIT_TESTS_FAKE_COLLECTIVE_H
#define REKNIT_TESTS_FAKE_COLLECTIVE_H

#include <stdatomic.h>

#include "common/device/collective.h"

struct fake_collective {
    /* Faults, for a test to switch on. */
    atomic_bool failing;       /* every communicator reports a failure */
    atomic_bool jamming;       /* what is issued stays on its queue until an abort */
    atomic_bool abort_hanging; /* until this is switched off */
    atomic_bool one_machine;   /* rather than one for each rank */
    /* What has happened. */
    atomic_int joins, operations, jams, aborts_begun, aborts_ended, registrations;
    atomic_int unreceived; /* messages */
    atomic_size_t sent_bytes;
};

extern struct fake_collective fake;

/* The host device, with these collectives. */
struct device *fake_device_open(void);

#endif
