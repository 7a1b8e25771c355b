/* Collects folds and copies for one launch of the kernel. */
#ifndef REKNIT_DEVICE_CUDA_BATCH_H
#define REKNIT_DEVICE_CUDA_BATCH_H

#include "common/device/cuda/kernel.h"
#include "common/fold/fold.h"

/* Zeroed, it is empty. */
struct batch {
    struct batch_shape shape;
    _Alignas(struct job) char bytes[BATCH_BYTES];
    struct directory_entry directory[BATCH_BYTES / sizeof(struct job)];
};

/* False if there is no room, which there always is in an empty batch. */
bool batch_add_fold(struct batch *batch, const struct fold_task *task);
bool batch_add_copy(struct batch *batch, void *to, const void *from, size_t bytes);

/* Empties the batch, which must not be empty. */
cudaError_t batch_launch(struct batch *batch, cudaStream_t stream);

#endif
