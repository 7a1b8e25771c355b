/* The main kernel, which runs a batch of folds and copies. A batch travels as the kernel's
 * parameters, so it needs no device memory and is free again as soon as it is launched. It is a run
 * of jobs, each followed by its inputs and its outputs, and then a directory of them. */
#ifndef REKNIT_DEVICE_CUDA_KERNEL_H
#define REKNIT_DEVICE_CUDA_KERNEL_H

#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdint.h>

#include "common/base/view.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    BATCH_BYTES = 32000, /* CUDA allows 32764 bytes of parameters */
    VECTOR_BYTES = 16,
    TILE_THREADS = 256,
    /* A tile is what one block of threads does: so many vectors of the job's narrowest type. */
    TILE_BYTES = 2 * TILE_THREADS * VECTOR_BYTES,
};

enum job_kind {
    JOB_COPY,       /* one input and one output, of bytes */
    JOB_FOLD_F32,   /* f32 throughout */
    JOB_FOLD_F64,   /* f64 throughout */
    JOB_FOLD_MIXED, /* f32 arithmetic, with a 16-bit type somewhere */
};

struct job {
    uint64_t elements;
    double divisor;
    uint16_t input_count, output_count;
    uint8_t kind, output_dtype;
    bool compress;
    bool aligned; /* every address, to VECTOR_BYTES */
};

struct job_input {
    const char *data;
    double weight;
    uint8_t dtype;
    uint8_t merges; /* how many of the sums before it are added to it, nearest first */
};

struct directory_entry {
    uint32_t first_tile, job_offset;
};

struct batch_shape {
    uint32_t job_count, tile_count, directory_offset;
};

/* CUDA would load the kernel at its first launch, and that can wait for ever behind an NCCL kernel
 * whose peer is dead. */
cudaError_t kernel_load(void);
cudaError_t kernel_copy_view(const struct view_copy *copy, cudaStream_t stream);
/* `batch` has room for BATCH_BYTES. */
cudaError_t kernel_launch(struct batch_shape shape, void *batch, cudaStream_t stream);

#ifdef __cplusplus
}
#endif

#endif
