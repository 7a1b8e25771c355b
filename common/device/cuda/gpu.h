/* What the parts of the CUDA module share. */
#ifndef REKNIT_DEVICE_CUDA_GPU_H
#define REKNIT_DEVICE_CUDA_GPU_H

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "common/base/basics.h"
#include "common/device/device.h"

/* Found at run time, so that the module loads, and can say what is wrong, without a driver. */
#define DRIVER_CALLS(X)                                                                            \
    X(cuCtxPopCurrent)                                                                             \
    X(cuCtxPushCurrent)                                                                            \
    X(cuDeviceGet)                                                                                 \
    X(cuDeviceGetUuid)                                                                             \
    X(cuDevicePrimaryCtxRetain)                                                                    \
    X(cuGetErrorString)                                                                            \
    X(cuMemAddressFree)                                                                            \
    X(cuMemAddressReserve)                                                                         \
    X(cuMemCreate)                                                                                 \
    X(cuMemExportToShareableHandle)                                                                \
    X(cuMemGetAddressRange)                                                                        \
    X(cuMemGetAllocationGranularity)                                                               \
    X(cuMemImportFromShareableHandle)                                                              \
    X(cuMemMap)                                                                                    \
    X(cuMemRelease)                                                                                \
    X(cuMemRetainAllocationHandle)                                                                 \
    X(cuMemSetAccess)                                                                              \
    X(cuMemUnmap)

#define DECLARE_CALL(name) __typeof__(name) *(name);

struct gpu {
    struct device device;
    CUcontext context; /* the primary one, which the trainer uses too */
    struct {
        DRIVER_CALLS(DECLARE_CALL)
    } driver;
};

static inline struct gpu *gpu_of(struct device *device) {
    return (struct gpu *)device;
}

/* Around every use of CUDA. Unlike cudaSetDevice, this leaves the calling thread as it was, and
 * makes no context on a GPU that the thread merely defaulted to. */
static inline void gpu_enter(const struct gpu *gpu) {
    gpu->driver.cuCtxPushCurrent(gpu->context);
}

static inline void gpu_leave(const struct gpu *gpu) {
    CUcontext left;
    gpu->driver.cuCtxPopCurrent(&left);
}

/* On failure these give CUDA's own words, for the caller to put context in front of. */
bool runtime_ok(cudaError_t result, struct error *error);
bool driver_ok(const struct gpu *gpu, CUresult result, struct error *error);

/* The entries of the device's table. */
struct block *gpu_allocate(struct device *device, size_t bytes, bool pooled, struct error *error);
struct block *gpu_import(struct device *device, int descriptor, size_t bytes, struct error *error);
bool gpu_pin(struct device *device, void *data, size_t bytes, struct error *error);
void gpu_unpin(struct device *device, void *data);
struct queue *gpu_queue_new(struct device *device, struct error *error);
const struct collective_ops *gpu_collectives(struct device *device, struct error *error);

/* NCCL's allocator, on the GPU that has been entered. */
void *pool_allocate(size_t bytes, struct error *error);
void pool_free(void *data);

#endif
