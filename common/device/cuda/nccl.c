/* NCCL, loaded when it is first asked for. A trainer that has loaded one already shares it. */
#include <assert.h>
#include <dlfcn.h>
#include <nccl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "common/device/collective.h"
#include "common/device/cuda/gpu.h"
#include "common/device/cuda/nccl_config.h"

static_assert(sizeof(ncclUniqueId) == COLLECTIVE_ID_BYTES, "an id travels as it is");

#define NCCL_CALLS(X)                                                                              \
    X(ncclAllGather)                                                                               \
    X(ncclAllReduce)                                                                               \
    X(ncclCommAbort)                                                                               \
    X(ncclCommGetAsyncError)                                                                       \
    X(ncclCommInitRankConfig)                                                                      \
    X(ncclCommRegister)                                                                            \
    X(ncclGetErrorString)                                                                          \
    X(ncclGetLastError)                                                                            \
    X(ncclGetUniqueId)                                                                             \
    X(ncclGroupEnd)                                                                                \
    X(ncclGroupStart)                                                                              \
    X(ncclMemAlloc)                                                                                \
    X(ncclMemFree)                                                                                 \
    X(ncclRecv)                                                                                    \
    X(ncclSend)

static struct {
    NCCL_CALLS(DECLARE_CALL)
    bool loaded;
    struct error failure;
} nccl;

struct communicator {
    const struct gpu *gpu;
    struct queue *queue;
    ncclComm_t handle;
    uint32_t rank;
    ncclResult_t failure;
};

static void load_once(void) {
    void *library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
#define FIND_CALL(name) &&(*(void **)&nccl.name = dlsym(library, #name))
    nccl.loaded = library NCCL_CALLS(FIND_CALL);
    if (!nccl.loaded)
        error_set(&nccl.failure, "cannot load NCCL 2.19 or later: %s", dlerror());
}

static bool load(struct error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_once);
    if (!nccl.loaded)
        *error = nccl.failure;
    return nccl.loaded;
}

static bool is_failure(ncclResult_t result) {
    return result != ncclSuccess && result != ncclInProgress;
}

static bool nccl_ok(ncclResult_t result, struct error *error) {
    if (!is_failure(result))
        return true;
    const char *detail = nccl.ncclGetLastError(NULL);
    detail += strspn(detail, "\n");
    int line_bytes = (int)strcspn(detail, "\n");
    return fail(error, "NCCL: %s%s%.*s", nccl.ncclGetErrorString(result), line_bytes ? ": " : "",
                line_bytes, detail);
}

static void note(struct communicator *communicator, ncclResult_t result) {
    if (is_failure(result) && !is_failure(communicator->failure))
        communicator->failure = result;
}

void *pool_allocate(size_t bytes, struct error *error) {
    void *data;
    return load(error) && nccl_ok(nccl.ncclMemAlloc(&data, bytes), error) ? data : NULL;
}

void pool_free(void *data) {
    nccl.ncclMemFree(data);
}

/* Containers on one machine share the kernel's boot id. Where it cannot be read, all look alike. */
static uint64_t machine(void) {
    char boot_id[64] = "";
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (file) {
        if (!fgets(boot_id, sizeof boot_id, file))
            boot_id[0] = '\0';
        fclose(file);
    }
    const char *chosen = getenv("NCCL_HOSTID");
    const char *name = chosen ? chosen : boot_id;
    return XXH3_64bits(name, strlen(name)) | 1;
}

static bool make_id(struct device *device, uint8_t id[COLLECTIVE_ID_BYTES], struct error *error) {
    ncclUniqueId made = {0};
    gpu_enter(gpu_of(device));
    ncclResult_t result = nccl.ncclGetUniqueId(&made);
    gpu_leave(gpu_of(device));
    memcpy(id, &made, sizeof made);
    return nccl_ok(result, error);
}

/* This releases what was registered, too. */
static void abort_communicator(struct communicator *communicator) {
    gpu_enter(communicator->gpu);
    if (communicator->handle)
        nccl.ncclCommAbort(communicator->handle);
    gpu_leave(communicator->gpu);
    free(communicator);
}

static struct communicator *join(struct device *device, struct queue *queue,
                                 const uint8_t id[COLLECTIVE_ID_BYTES], uint32_t rank,
                                 uint32_t ranks, struct error *error) {
    const char *blocking = getenv("NCCL_COMM_BLOCKING");
    if (blocking && strcmp(blocking, "1") == 0) {
        error_set(error, "NCCL_COMM_BLOCKING=1 would make a dead peer hang the job: unset it");
        return NULL;
    }
    struct communicator *communicator = allocate(1, sizeof *communicator);
    *communicator = (struct communicator){.gpu = gpu_of(device), .queue = queue, .rank = rank};
    ncclUniqueId given;
    memcpy(&given, id, sizeof given);
    ncclConfig_t config = nccl_tuned_config();
    config.blocking = 0;
    gpu_enter(communicator->gpu);
    note(communicator,
         nccl.ncclCommInitRankConfig(&communicator->handle, (int)ranks, given, (int)rank, &config));
    gpu_leave(communicator->gpu);
    return communicator;
}

static void register_block(struct communicator *communicator, const struct block *block) {
    void *registration;
    gpu_enter(communicator->gpu);
    note(communicator,
         nccl.ncclCommRegister(communicator->handle, block->data, block->bytes, &registration));
    gpu_leave(communicator->gpu);
}

static cudaStream_t stream_of(const struct communicator *communicator) {
    return communicator->queue->ops->stream(communicator->queue);
}

static void exchange(struct communicator *communicator, const struct transfer *transfers,
                     size_t count) {
    cudaStream_t stream = stream_of(communicator);
    ncclComm_t handle = communicator->handle;
    gpu_enter(communicator->gpu);
    note(communicator, nccl.ncclGroupStart());
    for (const struct transfer *next = transfers; next < transfers + count; next++) {
        int peer = (int)next->peer;
        note(communicator,
             next->direction == TRANSFER_SEND
                 ? nccl.ncclSend(next->data, next->bytes, ncclUint8, peer, handle, stream)
                 : nccl.ncclRecv(next->data, next->bytes, ncclUint8, peer, handle, stream));
    }
    note(communicator, nccl.ncclGroupEnd());
    gpu_leave(communicator->gpu);
}

static void gather(struct communicator *communicator, void *slices, size_t slice_bytes) {
    const char *own = (char *)slices + communicator->rank * slice_bytes;
    gpu_enter(communicator->gpu);
    note(communicator, nccl.ncclAllGather(own, slices, slice_bytes, ncclUint8, communicator->handle,
                                          stream_of(communicator)));
    gpu_leave(communicator->gpu);
}

static void sum(struct communicator *communicator, void *data, size_t elements, enum dtype dtype) {
    static const ncclDataType_t types[] = {[DTYPE_F32] = ncclFloat32,
                                           [DTYPE_F64] = ncclFloat64,
                                           [DTYPE_F16] = ncclFloat16,
                                           [DTYPE_BF16] = ncclBfloat16};
    assert(dtype_is_float(dtype));
    gpu_enter(communicator->gpu);
    note(communicator, nccl.ncclAllReduce(data, data, elements, types[dtype], ncclSum,
                                          communicator->handle, stream_of(communicator)));
    gpu_leave(communicator->gpu);
}

static enum collective_status status(struct communicator *communicator, struct error *error) {
    ncclResult_t state = ncclSuccess;
    if (!is_failure(communicator->failure)) {
        gpu_enter(communicator->gpu);
        note(communicator, nccl.ncclCommGetAsyncError(communicator->handle, &state));
        gpu_leave(communicator->gpu);
        note(communicator, state);
    }
    if (!nccl_ok(communicator->failure, error))
        return COLLECTIVE_FAILED;
    return state == ncclInProgress ? COLLECTIVE_BUSY : COLLECTIVE_READY;
}

const struct collective_ops *gpu_collectives(struct device *device, struct error *error) {
    static const struct collective_ops ops = {
        .machine = machine,
        .make_id = make_id,
        .join = join,
        .register_block = register_block,
        .exchange = exchange,
        .gather = gather,
        .sum = sum,
        .status = status,
        .abort = abort_communicator,
    };
    (void)device;
    return load(error) ? &ops : NULL;
}
