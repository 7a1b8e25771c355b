/* The operations that a network is made of, on one kind of device.
 *
 * Matrices are dense and row-major, with a row for each sample. Operations run in the order they
 * are called, but may still be running on return. Their bits depend on their arguments alone. */
#ifndef REKNIT_TRAINER_BACKEND_H
#define REKNIT_TRAINER_BACKEND_H

#include <stddef.h>
#include <stdint.h>

#include "services/trainer/problem.h"

enum memory {
    MEMORY_DEVICE,
    MEMORY_SHARED /* the host may use it too, while no operation is running */
};

/* result = left x right, where an operand may be stored as its transpose. */
struct product {
    float *result; /* rows x columns; what it held is never read */
    const float *left, *right;
    bool left_transposed, right_transposed;
    int rows, columns, depth;
};

/* Batch norm, ReLU and dropout in one. */
struct activation {
    size_t rows, width;
    bool training; /* with the rows' own statistics, rather than the running ones */
    float dropout;
    uint64_t dropout_key;
    const float *weight, *bias;
    float *running_mean, *running_variance;
    int64_t *batches_tracked;
    float *values;                   /* rows x width: the input, which is normalized in place */
    float *mean, *inverse_deviation; /* width: what it was normalized with */
    float *output;                   /* rows x width */
};

struct activation_gradients {
    float *values; /* rows x width: the gradient of the output, replaced by that of the input */
    float *weight, *bias;
};

struct outcome {
    float loss;
    bool correct;
};

/* A bias, then softmax and cross-entropy. */
struct classification {
    size_t rows, classes;
    const float *logits, *bias;
    const uint8_t *labels;
    struct outcome *outcomes;
    float *gradient; /* rows x classes: of the mean loss */
};

struct adam_update {
    size_t count;
    float *values, *first_moments, *second_moments;
    const float *gradients;
    float step_size, deviation_scale; /* these hold the two bias corrections */
};

struct backend {
    char description[256]; /* whatever decides its bits */
    void *stream;          /* a cudaStream_t, or NULL */

    /* Aligned to 64 bytes or more, and zeroed. NULL if there is too little memory. */
    void *(*allocate)(struct backend *, enum memory, size_t bytes);
    void (*release)(struct backend *, enum memory, void *memory);
    /* Between any kinds of memory, the host's own too. It has finished on return. */
    void (*copy)(struct backend *, void *to, const void *from, size_t bytes);

    /* Scales bytes to the range 0 to 1. */
    void (*widen)(struct backend *, float *values, const uint8_t *bytes, size_t count);
    void (*multiply)(struct backend *, const struct product *);
    void (*activate)(struct backend *, const struct activation *);
    void (*activate_backward)(struct backend *, const struct activation *,
                              const struct activation_gradients *);
    void (*classify)(struct backend *, const struct classification *);
    void (*sum_rows)(struct backend *, float *sums, const float *matrix, size_t rows, size_t width);
    /* The same bits on every backend, or the replicas of a mixed group would drift apart. */
    void (*adam)(struct backend *, const struct adam_update *);

    /* Waits for all operations, and reports the first that failed. */
    bool (*finish)(struct backend *, struct problem *);
    void (*close)(struct backend *);
};

/* These return NULL on failure. */

struct backend *backend_open_cpu(int threads, struct problem *problem);
/* Loads the CUDA module from `folder`, a path from the folder of the running program. */
struct backend *backend_open_cuda(const char *folder, int device, struct problem *problem);

/* What the CUDA module exports, as reknit_trainer_open_cuda. */
typedef bool cuda_module_open(struct backend **backend, int device, struct problem *problem);

#endif
