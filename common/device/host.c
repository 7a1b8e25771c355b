/* Host memory as a device. Its queues hold nothing back, so most of their calls have nothing to do.
 */
#include <stdlib.h>
#include <string.h>

#include "common/base/basics.h"
#include "common/device/device.h"
#include "common/device/thread_pool.h"
#include "common/fold/variants.h"
#include "common/io/resources.h"
#include "common/io/shared_memory.h"

/* A few threads use all the memory bandwidth that there is. */
enum { DEFAULT_THREAD_CAP = 8 };
/* Bytes read and written in one piece of shared work: about as long as waking a thread takes. */
#define PIECE_BYTES (1 * MIB)
/* A piece begins on a tile of the fold, and on a cache line if its task does. */
enum { PIECE_GRAIN = 1024 };

struct host {
    struct device device;
    struct thread_pool *pool;
};

struct host_queue {
    struct queue queue;
    struct thread_pool *pool;
};

static struct thread_pool *pool_of(struct queue *queue) {
    return ((struct host_queue *)queue)->pool;
}

static void fold_piece(const void *task, size_t first, size_t end) {
    fold_run_part(fold_variant_best(), task, first, end);
}

static void host_fold(struct queue *queue, const struct fold_task *task) {
    size_t element_bytes =
        (task->input_count + task->output_count) * dtype_bytes(task->output_dtype);
    const struct parallel_work work = {
        .run = fold_piece,
        .context = task,
        .items = task->elements,
        .piece_items = round_up(PIECE_BYTES / element_bytes, PIECE_GRAIN),
    };
    thread_pool_run(pool_of(queue), &work);
}

struct copy {
    char *to;
    const char *from;
};

static void copy_piece(const void *context, size_t first, size_t end) {
    const struct copy *copy = context;
    memcpy(copy->to + first, copy->from + first, end - first);
}

static void host_copy(struct queue *queue, void *to, const void *from, size_t bytes) {
    const struct copy copy = {to, from};
    const struct parallel_work work = {
        .run = copy_piece, .context = &copy, .items = bytes, .piece_items = PIECE_BYTES / 2};
    if (bytes)
        thread_pool_run(pool_of(queue), &work);
}

static inline void copy_row(char *to, const char *from, const struct view_axis *axis,
                            uint64_t count, size_t unit_bytes) {
    for (int64_t i = 0; i < (int64_t)count; i++)
        memcpy(to + i * axis->to_stride, from + i * axis->from_stride, unit_bytes);
}

static void copy_view_piece(const void *context, size_t first, size_t end) {
    const struct view_copy *copy = context;
    const struct view_axis *inner = &copy->axes[copy->axis_count - 1];
    for (uint64_t index = copy->first + first, count; index < copy->first + end; index += count) {
        count = MIN(inner->length - index % inner->length, copy->first + end - index);
        struct view_offsets at = view_locate(copy, index);
        char *to = copy->to + at.to;
        const char *from = copy->from + at.from;
        /* With a constant size, each memcpy is one move. */
        if (copy->unit_bytes == 4)
            copy_row(to, from, inner, count, 4);
        else if (copy->unit_bytes == 2)
            copy_row(to, from, inner, count, 2);
        else
            copy_row(to, from, inner, count, copy->unit_bytes);
    }
}

static void host_copy_view(struct queue *queue, const struct view_copy *copy) {
    const struct parallel_work work = {.run = copy_view_piece,
                                       .context = copy,
                                       .items = copy->count,
                                       .piece_items = PIECE_BYTES / 16};
    thread_pool_run(pool_of(queue), &work);
}

static void host_flush(struct queue *queue) {
    (void)queue;
}

static bool host_wait(struct queue *queue, struct error *error) {
    (void)queue, (void)error;
    return true;
}

static bool host_idle(struct queue *queue) {
    (void)queue;
    return true;
}

static void host_follow(struct queue *queue, struct queue *leader) {
    (void)queue, (void)leader;
}

static void host_notify(struct queue *queue, void (*callback)(void *, bool), void *argument) {
    (void)queue;
    callback(argument, true);
}

static void host_adopt(struct queue *queue, void *stream) {
    (void)queue, (void)stream;
}

static void *host_stream(struct queue *queue) {
    (void)queue;
    return NULL;
}

static void host_queue_free(struct queue *queue) {
    free(queue);
}

static const struct queue_ops host_queue_ops = {
    .fold = host_fold,
    .copy = host_copy,
    .copy_view = host_copy_view,
    .flush = host_flush,
    .wait = host_wait,
    .idle = host_idle,
    .follow = host_follow,
    .notify = host_notify,
    .adopt = host_adopt,
    .stream = host_stream,
    .free = host_queue_free,
};

static struct block *host_allocate(struct device *device, size_t bytes, bool pooled,
                                   struct error *error) {
    (void)device, (void)pooled;
    return shared_memory_reserve("reknit", bytes, error);
}

static struct block *host_import(struct device *device, int descriptor, size_t bytes,
                                 struct error *error) {
    (void)device;
    struct block *block = shared_memory_map(descriptor, error);
    if (block && block->bytes != bytes) {
        error_set(error, "the shared memory has %zu bytes, not %zu", block->bytes, bytes);
        block_drop(block);
        return NULL;
    }
    return block;
}

static bool host_pin(struct device *device, void *data, size_t bytes, struct error *error) {
    (void)device, (void)data, (void)bytes, (void)error;
    return true;
}

static void host_unpin(struct device *device, void *data) {
    (void)device, (void)data;
}

static struct queue *host_queue_new(struct device *device, struct error *error) {
    (void)error;
    struct host_queue *queue = allocate(1, sizeof *queue);
    *queue =
        (struct host_queue){.queue.ops = &host_queue_ops, .pool = ((struct host *)device)->pool};
    return &queue->queue;
}

static const struct collective_ops *host_collectives(struct device *device, struct error *error) {
    (void)device;
    error_set(error, "NCCL needs the gradients on a GPU, and these are in host memory");
    return NULL;
}

static void host_close(struct device *device) {
    thread_pool_free(((struct host *)device)->pool);
    free(device);
}

static const struct device_ops host_ops = {
    .allocate = host_allocate,
    .import = host_import,
    .pin = host_pin,
    .unpin = host_unpin,
    .queue_new = host_queue_new,
    .collectives = host_collectives,
    .close = host_close,
};

struct device *device_open_host(size_t threads) {
    if (!threads) {
        size_t processors = resources_processors("");
        threads = MIN(processors, DEFAULT_THREAD_CAP);
    }
    struct host *host = allocate(1, sizeof *host);
    *host =
        (struct host){.device = {.ops = &host_ops, .index = -1}, .pool = thread_pool_new(threads)};
    return &host->device;
}
