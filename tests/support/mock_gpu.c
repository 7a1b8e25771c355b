/* A stand-in for the CUDA module, so that real processes can take every GPU path with no GPU.
 *
 * Its memory is host memory, and its collectives are files in the folder MOCK_GPU_FOLDER, where a
 * test can also plant faults: `hang-abort-WORKER`, `refuse-WORKER`, `no-pin-WORKER` and
 * `fault-WORKER`. MOCK_GPU_COUNT is how many GPUs there are. */
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/basics.h"
#include "common/device/collective.h"
#include "common/device/cuda/module.h"
#include "common/io/clock.h"
#include "common/io/lifeline.h"

enum { MOST_RANKS = 16, MOST_RECEIVES = 256 };

struct communicator {
    uint64_t id;
    uint32_t rank, ranks;
    uint64_t sent[MOST_RANKS], received[MOST_RANKS];
    struct transfer awaited[MOST_RECEIVES];
    size_t awaited_count, arrived_count;
};

static bool is_planted(const char *fault) {
    char path[PATH_MAX];
    const char *worker = getenv(ENV_WORKER);
    snprintf(path, sizeof path, "%s/%s-%s", getenv("MOCK_GPU_FOLDER"), fault,
             worker ? worker : "reducer");
    return access(path, F_OK) == 0;
}

static void name_message(char path[PATH_MAX], const struct communicator *group, uint32_t from,
                         uint32_t to, uint64_t number) {
    snprintf(path, PATH_MAX, "%s/%" PRIx64 "-%" PRIu32 "-%" PRIu32 "-%" PRIu64,
             getenv("MOCK_GPU_FOLDER"), group->id, from, to, number);
}

static uint64_t machine(void) {
    return 1;
}

static bool make_id(struct device *device, uint8_t id[COLLECTIVE_ID_BYTES], struct error *error) {
    (void)device, (void)error;
    memcpy(id, &(uint64_t){random_id()}, sizeof(uint64_t));
    return true;
}

static struct communicator *join(struct device *device, struct queue *queue,
                                 const uint8_t id[COLLECTIVE_ID_BYTES], uint32_t rank,
                                 uint32_t ranks, struct error *error) {
    (void)device, (void)queue;
    if (is_planted("refuse")) {
        error_set(error, "the mock refuses");
        return NULL;
    }
    struct communicator *group = allocate(1, sizeof *group);
    memcpy(&group->id, id, sizeof group->id);
    group->rank = rank;
    group->ranks = ranks;
    return group;
}

static void register_block(struct communicator *group, const struct block *block) {
    (void)group, (void)block;
}

static void exchange(struct communicator *group, const struct transfer *transfers, size_t count) {
    for (const struct transfer *transfer = transfers; transfer < transfers + count; transfer++) {
        if (transfer->direction == TRANSFER_RECEIVE) {
            group->awaited[group->awaited_count++] = *transfer;
            continue;
        }
        char path[PATH_MAX];
        name_message(path, group, group->rank, transfer->peer, group->sent[transfer->peer]++);
        int file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
        if (write(file, transfer->data, transfer->bytes) != (ssize_t)transfer->bytes)
            abort();
        close(file);
    }
}

static void gather(struct communicator *group, void *slices, size_t bytes) {
    for (uint32_t peer = 0; peer < group->ranks; peer++) {
        const struct transfer both[] = {
            {TRANSFER_SEND, peer, (char *)slices + group->rank * bytes, bytes},
            {TRANSFER_RECEIVE, peer, (char *)slices + peer * bytes, bytes}};
        if (peer != group->rank)
            exchange(group, both, COUNT_OF(both));
    }
}

static enum collective_status status(struct communicator *group, struct error *error) {
    (void)error;
    for (; group->arrived_count < group->awaited_count; group->arrived_count++) {
        const struct transfer *transfer = &group->awaited[group->arrived_count];
        char path[PATH_MAX];
        name_message(path, group, transfer->peer, group->rank, group->received[transfer->peer]);
        int file = open(path, O_RDONLY | O_CLOEXEC);
        if (file < 0)
            return COLLECTIVE_BUSY;
        bool is_whole = read(file, transfer->data, transfer->bytes) == (ssize_t)transfer->bytes;
        close(file);
        if (!is_whole)
            return COLLECTIVE_BUSY;
        unlink(path);
        group->received[transfer->peer]++;
    }
    group->arrived_count = group->awaited_count = 0;
    return COLLECTIVE_READY;
}

static void abort_group(struct communicator *group) {
    while (is_planted("hang-abort"))
        usleep(10000);
    free(group);
}

static const struct collective_ops *collectives(struct device *device, struct error *error) {
    static const struct collective_ops ops = {.machine = machine,
                                              .make_id = make_id,
                                              .join = join,
                                              .register_block = register_block,
                                              .exchange = exchange,
                                              .gather = gather,
                                              .status = status,
                                              .abort = abort_group};
    (void)device, (void)error;
    return &ops;
}

static bool wait_for_work(struct queue *queue, struct error *error) {
    (void)queue;
    return !is_planted("fault") || fail(error, "the mock GPU has faulted");
}

static void notify(struct queue *queue, void (*callback)(void *, bool), void *argument) {
    (void)queue;
    callback(argument, !is_planted("fault"));
}

static bool pin(struct device *device, void *data, size_t bytes, struct error *error) {
    (void)device, (void)data, (void)bytes;
    return !is_planted("no-pin") || fail(error, "the mock has no memory to pin");
}

static const struct device_ops *host_ops;

static struct queue *queue_new(struct device *device, struct error *error) {
    static struct queue_ops ops;
    struct queue *queue = host_ops->queue_new(device, error);
    if (!ops.wait) {
        ops = *queue->ops;
        ops.wait = wait_for_work;
        ops.notify = notify;
    }
    queue->ops = &ops;
    return queue;
}

struct device *reknit_cuda_open(const char *uuid, unsigned ordinal, struct error *error) {
    static struct device_ops ops;
    (void)uuid, (void)error;
    struct device *device = device_open_host(1);
    host_ops = device->ops;
    ops = *host_ops;
    ops.collectives = collectives;
    ops.queue_new = queue_new;
    ops.pin = pin;
    device->ops = &ops;
    const char *count = getenv("MOCK_GPU_COUNT");
    device->index = count ? (int)(ordinal % strtoul(count, NULL, 10)) : 0;
    snprintf(device->uuid, sizeof device->uuid, "mock-%d", device->index);
    return device;
}
