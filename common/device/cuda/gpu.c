/* Finds the driver and the GPU. */
#include "common/device/cuda/gpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/device/cuda/kernel.h"
#include "common/device/cuda/module.h"

bool runtime_ok(cudaError_t result, struct error *error) {
    return result == cudaSuccess || fail(error, "%s", cudaGetErrorString(result));
}

bool driver_ok(const struct gpu *gpu, CUresult result, struct error *error) {
    if (result == CUDA_SUCCESS)
        return true;
    const char *text = NULL;
    gpu->driver.cuGetErrorString(result, &text);
    return fail(error, "%s", text ? text : "an unknown CUDA error");
}

static bool count_gpus(int *count, struct error *error) {
    int version = 0;
    cudaDriverGetVersion(&version);
    if (!version)
        return fail(error, "no NVIDIA driver is installed (libcuda.so.1 was not found)");
    cudaError_t result = cudaGetDeviceCount(count);
    if (result == cudaErrorInsufficientDriver)
        return fail(error, "the NVIDIA driver supports CUDA %d.%d, and this build needs CUDA %d",
                    version / 1000, version % 1000 / 10, CUDART_VERSION / 1000);
    if (result == cudaErrorNoDevice || (result == cudaSuccess && !*count))
        return fail(error, "no GPU is visible (see nvidia-smi and CUDA_VISIBLE_DEVICES)");
    return runtime_ok(result, error) || fail_within(error, "cannot start CUDA");
}

static bool find_call(const char *name, void **call, struct error *error) {
    /* Any driver of our major version will do, so ask for no more than its first had. */
    cudaGetDriverEntryPointByVersion(name, call, CUDA_VERSION / 1000 * 1000, cudaEnableDefault,
                                     NULL);
    return *call || fail(error, "the NVIDIA driver has no %s", name);
}

static bool find_driver_calls(struct gpu *gpu, struct error *error) {
#define FIND_CALL(name) &&find_call(#name, (void **)&gpu->driver.name, error)
    return true DRIVER_CALLS(FIND_CALL);
}

/* As nvidia-smi spells it. */
static void format_uuid(const CUuuid *uuid, char text[GPU_UUID_BYTES]) {
    text += sprintf(text, "GPU");
    for (size_t i = 0; i < sizeof uuid->bytes; i++) {
        bool begins_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        text += sprintf(text, "%s%02x", begins_group ? "-" : "", (uint8_t)uuid->bytes[i]);
    }
}

static bool select_index(struct gpu *gpu, int index, CUdevice *handle, struct error *error) {
    CUuuid uuid;
    if (!driver_ok(gpu, gpu->driver.cuDeviceGet(handle, index), error) ||
        !driver_ok(gpu, gpu->driver.cuDeviceGetUuid(&uuid, *handle), error))
        return fail_within(error, "cannot identify GPU %d", index);
    gpu->device.index = index;
    format_uuid(&uuid, gpu->device.uuid);
    return true;
}

static bool select_uuid(struct gpu *gpu, const char *uuid, int count, CUdevice *handle,
                        struct error *error) {
    for (int index = 0; index < count; index++) {
        if (!select_index(gpu, index, handle, error))
            return false;
        if (strcmp(gpu->device.uuid, uuid) == 0)
            return true;
    }
    return fail(error, "%s is not visible to this process (see CUDA_VISIBLE_DEVICES)", uuid);
}

/* The context is kept to the end of the process, as CUDA's runtime keeps it. */
static bool start(struct gpu *gpu, CUdevice handle, struct error *error) {
    if (!driver_ok(gpu, gpu->driver.cuDevicePrimaryCtxRetain(&gpu->context, handle), error))
        return false;
    gpu_enter(gpu);
    bool loaded = runtime_ok(kernel_load(), error);
    gpu_leave(gpu);
    return loaded;
}

static bool open_gpu(struct gpu *gpu, const char *uuid, unsigned ordinal, struct error *error) {
    int count;
    CUdevice handle;
    if (!count_gpus(&count, error) || !find_driver_calls(gpu, error))
        return false;
    if (uuid ? !select_uuid(gpu, uuid, count, &handle, error)
             : !select_index(gpu, (int)(ordinal % (unsigned)count), &handle, error))
        return false;
    return start(gpu, handle, error) || fail_within(error, "cannot use GPU %d", gpu->device.index);
}

static void close_gpu(struct device *device) {
    free(gpu_of(device));
}

struct device *reknit_cuda_open(const char *uuid, unsigned ordinal, struct error *error) {
    static const struct device_ops ops = {
        .allocate = gpu_allocate,
        .import = gpu_import,
        .pin = gpu_pin,
        .unpin = gpu_unpin,
        .queue_new = gpu_queue_new,
        .collectives = gpu_collectives,
        .close = close_gpu,
    };
    struct gpu *gpu = allocate(1, sizeof *gpu);
    gpu->device.ops = &ops;
    if (open_gpu(gpu, uuid, ordinal, error))
        return &gpu->device;
    free(gpu);
    return NULL;
}
