#include <string.h>

#include "common/device/device.h"
#include "common/io/shared_memory.h"
#include "tests/support/require.h"
#include "tests/trainers/random/random.h"

#define STAGE_BYTES (1 * MIB)
#define HEAP_BYTES ((size_t)(MAX_PARAMETERS + 4) * MAX_EXTENT_BYTES)

static struct device *device;
static struct queue *queue;
static struct block *heap, *stage;
static size_t heap_used, stage_used;
static struct error error;

void memory_open(int gpu) {
    device = gpu < 0 ? device_open_host(1) : device_open_cuda(NULL, (unsigned)gpu, &error);
    REQUIRE_OK(device, &error);
    queue = device->ops->queue_new(device, &error);
    REQUIRE_OK(queue, &error);
    heap = device->ops->allocate(device, HEAP_BYTES, false, &error);
    REQUIRE_OK(heap, &error);
    stage = shared_memory_new("reknit-random", STAGE_BYTES, &error);
    REQUIRE_OK(stage && device->ops->pin(device, stage->data, stage->bytes, &error), &error);
}

static void drain(void) {
    REQUIRE_OK(queue->ops->wait(queue, &error), &error);
    stage_used = 0;
}

void memory_close(void) {
    drain();
    queue->ops->free(queue);
    device->ops->unpin(device, stage->data);
    block_drop(stage);
    block_drop(heap);
    device->ops->close(device);
}

void *memory_stream(void) {
    return queue->ops->stream(queue);
}

void *memory_take(size_t bytes) {
    char *taken = heap->data + heap_used;
    heap_used += round_up(bytes, sizeof(double));
    REQUIRE(heap_used <= HEAP_BYTES);
    return taken;
}

static char *take_stage(size_t bytes) {
    if (stage_used + bytes > STAGE_BYTES)
        drain();
    char *taken = stage->data + stage_used;
    stage_used += round_up(bytes, TENSOR_ALIGNMENT);
    return taken;
}

void memory_write(void *to, const void *from, size_t bytes) {
    if (!bytes)
        return;
    queue->ops->copy(queue, to, memcpy(take_stage(bytes), from, bytes), bytes);
    queue->ops->flush(queue);
}

void memory_read(void *to, const void *from, size_t bytes) {
    if (!bytes)
        return;
    char *staged = take_stage(bytes);
    queue->ops->copy(queue, staged, from, bytes);
    drain();
    memcpy(to, staged, bytes);
}
