/* Takes the place of nccl.c where the toolkit has no nccl.h. GPUs then use the other two paths. */
#include "common/device/cuda/gpu.h"

static void *refuse(struct error *error) {
    error_set(error, "this build has no NCCL: install nccl.h and build again");
    return NULL;
}

const struct collective_ops *gpu_collectives(struct device *device, struct error *error) {
    (void)device;
    return refuse(error);
}

void *pool_allocate(size_t bytes, struct error *error) {
    (void)bytes;
    return refuse(error);
}

void pool_free(void *data) {
    (void)data;
}
