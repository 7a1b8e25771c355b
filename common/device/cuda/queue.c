/* A queue is a stream, and the batch that has not been launched on it yet.
 *
 * Processes that share a GPU take turns, and even an event costs a turn. So whatever can be settled
 * by asking whether a stream is empty, which the GPU has no part in, is settled that way. */
#include <stdlib.h>

#include "common/device/cuda/batch.h"
#include "common/device/cuda/gpu.h"
#include "common/io/clock.h"

/* From this size a copy engine is worth a call of its own, and leaves the cores to the trainer. */
#define LARGE_COPY_BYTES MIB
/* Waking from a sleep in the driver takes as long as a fold, so a wait polls for this long first.
 */
#define POLLING_NS 1500000

struct gpu_queue {
    struct queue queue;
    const struct gpu *gpu;
    cudaStream_t own_stream, stream;
    cudaEvent_t marker, alarm; /* for streams to wait on, and for threads to sleep on */
    cudaError_t failure;
    struct batch batch;
};

static struct gpu_queue *queue_of(struct queue *queue) {
    return (struct gpu_queue *)queue;
}

static void note(struct gpu_queue *queue, cudaError_t result) {
    if (queue->failure == cudaSuccess)
        queue->failure = result;
}

static void flush(struct queue *base) {
    struct gpu_queue *queue = queue_of(base);
    if (!queue->batch.shape.job_count)
        return;
    gpu_enter(queue->gpu);
    note(queue, batch_launch(&queue->batch, queue->stream));
    gpu_leave(queue->gpu);
}

static void fold(struct queue *base, const struct fold_task *task) {
    while (task->elements && !batch_add_fold(&queue_of(base)->batch, task))
        flush(base);
}

static void copy(struct queue *base, void *to, const void *from, size_t bytes) {
    struct gpu_queue *queue = queue_of(base);
    if (bytes < LARGE_COPY_BYTES) {
        while (bytes && !batch_add_copy(&queue->batch, to, from, bytes))
            flush(base);
        return;
    }
    gpu_enter(queue->gpu);
    note(queue, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, queue->stream));
    gpu_leave(queue->gpu);
}

static void copy_view(struct queue *base, const struct view_copy *view) {
    struct gpu_queue *queue = queue_of(base);
    gpu_enter(queue->gpu);
    note(queue, kernel_copy_view(view, queue->stream));
    gpu_leave(queue->gpu);
}

static bool idle(struct queue *base) {
    struct gpu_queue *queue = queue_of(base);
    flush(base);
    gpu_enter(queue->gpu);
    cudaError_t result = cudaStreamQuery(queue->stream);
    gpu_leave(queue->gpu);
    if (result == cudaErrorNotReady)
        return false;
    note(queue, result);
    return true;
}

static void sleep_until_idle(struct gpu_queue *queue) {
    gpu_enter(queue->gpu);
    note(queue, cudaEventRecord(queue->alarm, queue->stream));
    note(queue, cudaEventSynchronize(queue->alarm));
    gpu_leave(queue->gpu);
}

static bool wait_for_work(struct queue *base, struct error *error) {
    struct gpu_queue *queue = queue_of(base);
    uint64_t polling_ends_ns = clock_ns() + POLLING_NS;
    while (!idle(base))
        if (clock_ns() > polling_ends_ns) {
            sleep_until_idle(queue);
            break;
        }
    return runtime_ok(queue->failure, error) ||
           fail_within(error, "work on GPU %d failed", queue->gpu->device.index);
}

static void order_after(struct gpu_queue *queue, cudaStream_t later, cudaStream_t earlier) {
    gpu_enter(queue->gpu);
    note(queue, cudaEventRecord(queue->marker, earlier));
    note(queue, cudaStreamWaitEvent(later, queue->marker, 0));
    gpu_leave(queue->gpu);
}

static void follow(struct queue *base, struct queue *leader) {
    struct gpu_queue *queue = queue_of(base);
    flush(base);
    if (!idle(leader))
        order_after(queue, queue->stream, queue_of(leader)->stream);
    note(queue, queue_of(leader)->failure);
}

struct notice {
    void (*callback)(void *, bool);
    void *argument;
    bool has_failed;
};

static void deliver(cudaStream_t stream, cudaError_t result, void *context) {
    (void)stream;
    struct notice notice = *(struct notice *)context;
    free(context);
    notice.callback(notice.argument, result == cudaSuccess && !notice.has_failed);
}

/* Not by cudaLaunchHostFunc, which never calls back once a kernel has faulted. */
static void notify(struct queue *base, void (*callback)(void *, bool), void *argument) {
    struct gpu_queue *queue = queue_of(base);
    if (idle(base)) {
        callback(argument, queue->failure == cudaSuccess);
        return;
    }
    struct notice *notice = allocate(1, sizeof *notice);
    *notice = (struct notice){callback, argument, queue->failure != cudaSuccess};
    gpu_enter(queue->gpu);
    cudaError_t result = cudaStreamAddCallback(queue->stream, deliver, notice, 0);
    gpu_leave(queue->gpu);
    note(queue, result);
    if (result != cudaSuccess)
        deliver(queue->stream, result, notice);
}

static void adopt(struct queue *base, void *stream) {
    struct gpu_queue *queue = queue_of(base);
    if (stream == queue->stream)
        return;
    flush(base);
    if (!idle(base))
        order_after(queue, stream, queue->stream);
    queue->stream = stream;
}

static void *stream_of(struct queue *base) {
    flush(base);
    return queue_of(base)->stream;
}

/* CUDA puts off destroying a stream or an event until its work has run. */
static void free_queue(struct queue *base) {
    struct gpu_queue *queue = queue_of(base);
    flush(base);
    gpu_enter(queue->gpu);
    if (queue->marker)
        cudaEventDestroy(queue->marker);
    if (queue->alarm)
        cudaEventDestroy(queue->alarm);
    if (queue->own_stream)
        cudaStreamDestroy(queue->own_stream);
    gpu_leave(queue->gpu);
    free(queue);
}

/* At the highest priority, so that a reduction need not wait for the whole of backward. */
static void create_stream(struct gpu_queue *queue) {
    int least, greatest = 0;
    gpu_enter(queue->gpu);
    note(queue, cudaDeviceGetStreamPriorityRange(&least, &greatest));
    note(queue, cudaStreamCreateWithPriority(&queue->own_stream, cudaStreamNonBlocking, greatest));
    note(queue, cudaEventCreateWithFlags(&queue->marker, cudaEventDisableTiming));
    note(queue,
         cudaEventCreateWithFlags(&queue->alarm, cudaEventDisableTiming | cudaEventBlockingSync));
    gpu_leave(queue->gpu);
    queue->stream = queue->own_stream;
}

struct queue *gpu_queue_new(struct device *device, struct error *error) {
    static const struct queue_ops ops = {
        .fold = fold,
        .copy = copy,
        .copy_view = copy_view,
        .flush = flush,
        .wait = wait_for_work,
        .idle = idle,
        .follow = follow,
        .notify = notify,
        .adopt = adopt,
        .stream = stream_of,
        .free = free_queue,
    };
    struct gpu_queue *queue = allocate(1, sizeof *queue);
    queue->queue.ops = &ops;
    queue->gpu = gpu_of(device);
    create_stream(queue);
    if (runtime_ok(queue->failure, error))
        return &queue->queue;
    error_prefix(error, "cannot make a stream on GPU %d", device->index);
    free_queue(&queue->queue);
    return NULL;
}
