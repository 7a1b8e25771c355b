/* Making a CUDA context can take longer than a lease, so it is done beside the loop. */
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/base/thread.h"
#include "services/reducer/shell.h"

struct gpu_opening {
    struct gpu_opening *next;
    char uuid[GPU_UUID_BYTES];
    pthread_t thread;
    int finished;        /* an eventfd */
    struct watch *watch; /* until the thread has been joined */
    struct device *device;
    struct queue *queue;
    struct error error;
};

static void *open_gpu(void *argument) {
    struct gpu_opening *gpu = argument;
    gpu->device = device_open_cuda(gpu->uuid, 0, &gpu->error);
    if (gpu->device)
        gpu->queue = gpu->device->ops->queue_new(gpu->device, &gpu->error);
    eventfd_write(gpu->finished, 1);
    return NULL;
}

static void join_opening(void *context) {
    struct gpu_opening *gpu = context;
    pthread_join(gpu->thread, NULL);
    watch_end(gpu->watch);
    gpu->watch = NULL;
    close(gpu->finished);
}

static bool begin_opening(struct shell *shell, const char *uuid, struct error *error) {
    struct gpu_opening *gpu = allocate(1, sizeof *gpu);
    *gpu = (struct gpu_opening){.next = shell->gpu, .finished = eventfd(0, EFD_CLOEXEC)};
    SET_TEXT(gpu->uuid, uuid);
    if (gpu->finished < 0)
        error_set_errno(error, "cannot make an eventfd");
    if (gpu->finished < 0 || !thread_start(&gpu->thread, open_gpu, gpu, error)) {
        close(gpu->finished);
        free(gpu);
        return false;
    }
    gpu->watch = loop_watch(shell->service.loop, gpu->finished, join_opening, gpu);
    shell->gpu = gpu;
    return true;
}

/* The one in use is kept first. There is another only if the workers have moved to another GPU. */
static bool bring_to_front(struct shell *shell, const char *uuid) {
    for (struct gpu_opening **link = &shell->gpu; *link; link = &(*link)->next)
        if (strcmp((*link)->uuid, uuid) == 0) {
            struct gpu_opening *gpu = *link;
            *link = gpu->next;
            gpu->next = shell->gpu;
            shell->gpu = gpu;
            return true;
        }
    return false;
}

static struct queue *gpu_queue(void *context, const char *uuid, struct error *error) {
    struct shell *shell = context;
    if ((!bring_to_front(shell, uuid) && !begin_opening(shell, uuid, error)) || shell->gpu->watch)
        return NULL;
    if (!shell->gpu->queue)
        *error = shell->gpu->error;
    return shell->gpu->queue;
}

static struct block *map_gpu(void *context, void *handle, size_t bytes, struct error *error) {
    struct device *device = ((struct shell *)context)->gpu->device;
    return device->ops->import(device, desk_take_gpu_descriptor(handle), bytes, error);
}

void gpu_fill_ports(struct reducer_ports *ports) {
    ports->gpu_queue = gpu_queue;
    ports->map_gpu = map_gpu;
}

void gpu_close(struct shell *shell) {
    for (struct gpu_opening *gpu = shell->gpu, *next; gpu; gpu = next) {
        next = gpu->next;
        if (gpu->watch)
            join_opening(gpu);
        if (gpu->queue)
            gpu->queue->ops->free(gpu->queue);
        if (gpu->device)
            gpu->device->ops->close(gpu->device);
        free(gpu);
    }
}
