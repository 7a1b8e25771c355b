/* What the NCCL lane needs of NCCL. One thread makes all the calls on a communicator. */
#ifndef REKNIT_DEVICE_COLLECTIVE_H
#define REKNIT_DEVICE_COLLECTIVE_H

#include "common/device/device.h"

enum { COLLECTIVE_ID_BYTES = 128 };

struct communicator;

/* Between two ranks, sends and receives pair off in the order in which each lists them. */
struct transfer {
    enum { TRANSFER_SEND, TRANSFER_RECEIVE } direction;
    uint32_t peer; /* never the rank itself */
    void *data;
    size_t bytes; /* never 0 */
};

enum collective_status { COLLECTIVE_READY, COLLECTIVE_BUSY, COLLECTIVE_FAILED };

/* Only `abort` may block. After `join`, `exchange`, `gather` or `sum`, neither the communicator nor
 * its queue may be given anything until `status` is READY, which means that the work is on the
 * queue, not that it has run. A dead peer need not show as a failure: the queue may never drain. */
struct collective_ops {
    /* Never 0, and equal in any two processes that NCCL may let map each other's memory. */
    uint64_t (*machine)(void);
    /* The process that makes an id must live until the group has formed. */
    bool (*make_id)(struct device *, uint8_t id[COLLECTIVE_ID_BYTES], struct error *);
    /* The communicator's work will go to `queue`. */
    struct communicator *(*join)(struct device *, struct queue *queue,
                                 const uint8_t id[COLLECTIVE_ID_BYTES], uint32_t rank,
                                 uint32_t ranks, struct error *);
    /* Lets peers and network cards reach a pooled block directly, until the abort. Either every
     * rank registers all the memory that it names below, or none registers any. */
    void (*register_block)(struct communicator *, const struct block *);
    void (*exchange)(struct communicator *, const struct transfer *, size_t count);
    /* `slices` has room for one from each rank, and this rank's is in its place. */
    void (*gather)(struct communicator *, void *slices, size_t slice_bytes);
    /* In place, and in any order. */
    void (*sum)(struct communicator *, void *data, size_t elements, enum dtype);
    /* The first failure sticks. */
    enum collective_status (*status)(struct communicator *, struct error *);
    /* Ends the communicator in any state, leaving garbage where it was writing. It can hang. */
    void (*abort)(struct communicator *);
};

#endif
