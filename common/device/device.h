/* Where tensors live and are folded: one table, filled in for host memory and for CUDA. */
#ifndef REKNIT_DEVICE_DEVICE_H
#define REKNIT_DEVICE_DEVICE_H

#include "common/base/block.h"
#include "common/base/error.h"
#include "common/base/view.h"
#include "common/fold/fold.h"

enum { GPU_UUID_BYTES = 48 };

struct device;

/* Work that runs in order. One thread uses a queue at a time, and it may be any thread. Folds and
 * copies may be held back, so that many share one launch, until any other call on the queue; their
 * arguments are free again on return. The first failure sticks, and `wait` reports it. */
struct queue {
    const struct queue_ops *ops;
};

struct queue_ops {
    /* Tasks and copies that are queued with no flush between them must not depend on each other. */
    void (*fold)(struct queue *, const struct fold_task *);
    /* Between any two of: this device's memory, and pinned host memory. */
    void (*copy)(struct queue *, void *to, const void *from, size_t bytes);
    void (*copy_view)(struct queue *, const struct view_copy *);
    void (*flush)(struct queue *);
    /* Sleeps until all the work has run. */
    bool (*wait)(struct queue *, struct error *);
    /* True if all the work has run, or has failed. */
    bool (*idle)(struct queue *);
    /* Later work on this queue waits for what the leader holds now. */
    void (*follow)(struct queue *, struct queue *leader);
    /* Calls back, from any thread, once the work has run or failed. The callback must not use the
     * device. */
    void (*notify)(struct queue *, void (*callback)(void *, bool succeeded), void *argument);
    /* From now on the work goes to a stream of the caller's; NULL is the default stream. */
    void (*adopt)(struct queue *, void *stream);
    void *(*stream)(struct queue *);
    void (*free)(struct queue *);
};

struct device_ops {
    /* Zeroed memory that is really there, with a descriptor to share it by. It outlives this
     * process for as long as another has it mapped. `pooled` asks for NCCL's allocator. The block
     * may be larger than `bytes`. Blocks must be dropped before their device is closed. */
    struct block *(*allocate)(struct device *, size_t bytes, bool pooled, struct error *);
    /* Maps another process's block of exactly `bytes`. Takes the descriptor, even on failure. */
    struct block *(*import)(struct device *, int descriptor, size_t bytes, struct error *);
    /* Lets queues copy to and from this page-aligned host memory, until it is unpinned. */
    bool (*pin)(struct device *, void *data, size_t bytes, struct error *);
    void (*unpin)(struct device *, void *data);
    /* With a stream of its own, which never waits for the default stream. */
    struct queue *(*queue_new)(struct device *, struct error *);
    /* Loads the library that reduces between devices; NULL, with the reason, if there is none. */
    const struct collective_ops *(*collectives)(struct device *, struct error *);
    void (*close)(struct device *);
};

struct device {
    const struct device_ops *ops;
    int index;                 /* CUDA's; -1 for the host */
    char uuid[GPU_UUID_BYTES]; /* empty for the host */
};

/* Host memory. Its queues run each call before returning, and spread a large fold over `threads`
 * threads, the caller's among them; 0 means as many as this process may use, up to a sensible cap.
 */
struct device *device_open_host(size_t threads);

/* Loads the CUDA module and opens the GPU with this UUID, or, with NULL, visible GPU number
 * `ordinal` modulo their count. The error is one line: no module, no driver, or no GPU. */
struct device *device_open_cuda(const char *uuid, unsigned ordinal, struct error *error);

#endif
