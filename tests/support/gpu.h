/* For programs that need a GPU, and say so rather than pass when there is none. */
#ifndef REKNIT_TESTS_GPU_H
#define REKNIT_TESTS_GPU_H

#include <string.h>

#include "common/device/device.h"
#include "tests/support/require.h"

static inline _Noreturn void skip(const struct error *reason) {
    printf("skipped: %s\n", reason->text);
    exit(EXIT_SKIPPED);
}

/* A GPU that is there and cannot be used is a failure. */
static inline struct device *gpu_or_skip(void) {
    struct error error;
    struct device *device = device_open_cuda(NULL, 0, &error);
    REQUIRE_OK(device || strncmp(error.text, "cannot", strlen("cannot")) != 0, &error);
    if (!device)
        skip(&error);
    return device;
}

static inline struct block *gpu_block(struct device *device, size_t bytes, bool pooled) {
    struct error error;
    struct block *block = device->ops->allocate(device, bytes, pooled, &error);
    REQUIRE_OK(block, &error);
    return block;
}

static inline struct queue *gpu_queue(struct device *device) {
    struct error error;
    struct queue *queue = device->ops->queue_new(device, &error);
    REQUIRE_OK(queue, &error);
    return queue;
}

static inline void gpu_wait(struct queue *queue) {
    struct error error;
    REQUIRE_OK(queue->ops->wait(queue, &error), &error);
}

#endif
