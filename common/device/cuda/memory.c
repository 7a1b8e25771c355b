/* GPU memory that can be shared by descriptor. The driver counts its mappings and descriptors, so
 * it outlives the process that made it, which memory shared by cudaIpc handle does not. */
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/device/cuda/gpu.h"

struct gpu_block {
    struct block block;
    const struct gpu *gpu;
    enum { BLOCK_EMPTY, BLOCK_RESERVED, BLOCK_MAPPED, BLOCK_POOLED } state;
};

static CUdeviceptr address_of(const struct gpu_block *block) {
    return (CUdeviceptr)block->block.data;
}

static CUmemLocation location_of(const struct gpu *gpu) {
    return (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = gpu->device.index};
}

static void destroy_block(struct block *base) {
    struct gpu_block *block = (struct gpu_block *)base;
    const struct gpu *gpu = block->gpu;
    gpu_enter(gpu);
    if (block->state == BLOCK_POOLED)
        pool_free(base->data);
    if (block->state == BLOCK_MAPPED)
        gpu->driver.cuMemUnmap(address_of(block), base->bytes);
    if (block->state == BLOCK_MAPPED || block->state == BLOCK_RESERVED)
        gpu->driver.cuMemAddressFree(address_of(block), base->bytes);
    gpu_leave(gpu);
    if (base->descriptor >= 0)
        close(base->descriptor);
    free(block);
}

static struct gpu_block *empty_block(const struct gpu *gpu, size_t bytes, int descriptor) {
    struct gpu_block *block = allocate(1, sizeof *block);
    block->block = (struct block){
        .bytes = bytes, .descriptor = descriptor, .holders = 1, .destroy = destroy_block};
    block->gpu = gpu;
    return block;
}

static bool map(struct gpu_block *block, CUmemGenericAllocationHandle handle, struct error *error) {
    const struct gpu *gpu = block->gpu;
    size_t bytes = block->block.bytes;
    CUdeviceptr address;
    if (!driver_ok(gpu, gpu->driver.cuMemAddressReserve(&address, bytes, 0, 0, 0), error))
        return false;
    block->block.data = (char *)address; /* NOLINT(performance-no-int-to-ptr) */
    block->state = BLOCK_RESERVED;
    if (!driver_ok(gpu, gpu->driver.cuMemMap(address, bytes, 0, handle, 0), error))
        return false;
    block->state = BLOCK_MAPPED;
    const CUmemAccessDesc access = {location_of(gpu), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return driver_ok(gpu, gpu->driver.cuMemSetAccess(address, bytes, &access, 1), error);
}

static bool share(struct gpu_block *block, CUmemGenericAllocationHandle handle,
                  struct error *error) {
    int descriptor;
    CUresult result = block->gpu->driver.cuMemExportToShareableHandle(
        &descriptor, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    if (!driver_ok(block->gpu, result, error))
        return false;
    /* A program that the trainer starts must not keep the memory alive. */
    fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    block->block.descriptor = descriptor;
    return true;
}

static bool create_plain(struct gpu_block *block, struct error *error) {
    const struct gpu *gpu = block->gpu;
    const CUmemAllocationProp kind = {
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        .location = location_of(gpu),
    };
    size_t grain_bytes;
    CUresult result = gpu->driver.cuMemGetAllocationGranularity(
        &grain_bytes, &kind, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
    if (!driver_ok(gpu, result, error))
        return false;
    block->block.bytes = round_up(block->block.bytes, grain_bytes);
    CUmemGenericAllocationHandle handle;
    if (!driver_ok(gpu, gpu->driver.cuMemCreate(&handle, block->block.bytes, &kind, 0), error))
        return false;
    bool created = map(block, handle, error) && share(block, handle, error);
    gpu->driver.cuMemRelease(handle);
    return created;
}

static bool create_pooled(struct gpu_block *block, struct error *error) {
    const struct gpu *gpu = block->gpu;
    block->block.data = pool_allocate(block->block.bytes, error);
    if (!block->block.data)
        return false;
    block->state = BLOCK_POOLED;
    CUmemGenericAllocationHandle handle;
    if (gpu->driver.cuMemRetainAllocationHandle(&handle, block->block.data) != CUDA_SUCCESS)
        return fail(error, "NCCL's pool cannot be shared (is NCCL_CUMEM_ENABLE 0?)");
    CUdeviceptr start;
    CUresult result =
        gpu->driver.cuMemGetAddressRange(&start, &block->block.bytes, address_of(block));
    bool created = driver_ok(gpu, result, error) && share(block, handle, error);
    gpu->driver.cuMemRelease(handle);
    return created;
}

/* On a stream of its own, so as to wait for nobody else's work. */
static bool zero(const struct block *block, struct error *error) {
    cudaStream_t stream;
    if (!runtime_ok(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), error))
        return false;
    bool zeroed = runtime_ok(cudaMemsetAsync(block->data, 0, block->bytes, stream), error) &&
                  runtime_ok(cudaStreamSynchronize(stream), error);
    cudaStreamDestroy(stream);
    return zeroed;
}

static void explain_refusal(const struct gpu *gpu, size_t bytes, struct error *error) {
    size_t free_bytes, total_bytes;
    if (cudaMemGetInfo(&free_bytes, &total_bytes) == cudaSuccess && free_bytes < bytes)
        error_set(error, "too little memory on GPU %d: %zu MiB are needed, and %zu of %zu are free",
                  gpu->device.index, divide_up(bytes, MIB), free_bytes / MIB, total_bytes / MIB);
    else
        error_prefix(error, "cannot allocate %zu MiB on GPU %d", divide_up(bytes, MIB),
                     gpu->device.index);
}

struct block *gpu_allocate(struct device *device, size_t bytes, bool pooled, struct error *error) {
    const struct gpu *gpu = gpu_of(device);
    struct gpu_block *block = empty_block(gpu, MAX(bytes, 1), -1);
    gpu_enter(gpu);
    bool created = (pooled ? create_pooled(block, error) : create_plain(block, error)) &&
                   zero(&block->block, error);
    if (!created)
        explain_refusal(gpu, bytes, error);
    gpu_leave(gpu);
    if (created)
        return &block->block;
    destroy_block(&block->block);
    return NULL;
}

static bool map_descriptor(struct gpu_block *block, struct error *error) {
    const struct gpu *gpu = block->gpu;
    void *shared =
        (void *)(intptr_t)block->block.descriptor; /* NOLINT(performance-no-int-to-ptr) */
    CUmemGenericAllocationHandle handle;
    CUresult result = gpu->driver.cuMemImportFromShareableHandle(
        &handle, shared, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    if (!driver_ok(gpu, result, error))
        return false;
    bool mapped = map(block, handle, error);
    gpu->driver.cuMemRelease(handle);
    return mapped;
}

struct block *gpu_import(struct device *device, int descriptor, size_t bytes, struct error *error) {
    const struct gpu *gpu = gpu_of(device);
    struct gpu_block *block = empty_block(gpu, bytes, descriptor);
    gpu_enter(gpu);
    bool mapped = map_descriptor(block, error);
    gpu_leave(gpu);
    if (mapped)
        return &block->block;
    error_prefix(error, "cannot map %zu bytes of another process's GPU memory", bytes);
    destroy_block(&block->block);
    return NULL;
}

bool gpu_pin(struct device *device, void *data, size_t bytes, struct error *error) {
    /* Small copies are made by a kernel, which is given the host's addresses. */
    int same_addresses = 0;
    cudaDeviceGetAttribute(&same_addresses, cudaDevAttrCanUseHostPointerForRegisteredMem,
                           device->index);
    if (!same_addresses)
        return fail(error, "GPU %d cannot address pinned host memory", device->index);
    gpu_enter(gpu_of(device));
    cudaError_t result =
        cudaHostRegister(data, bytes, cudaHostRegisterPortable | cudaHostRegisterMapped);
    gpu_leave(gpu_of(device));
    return runtime_ok(result, error) ||
           fail_within(error, "cannot pin %zu MiB of host memory", divide_up(bytes, MIB));
}

void gpu_unpin(struct device *device, void *data) {
    gpu_enter(gpu_of(device));
    cudaHostUnregister(data);
    gpu_leave(gpu_of(device));
}
