/* A multi-layer perceptron. Each hidden layer is a linear map, batch norm, ReLU and dropout. The
 * last is a linear map with a bias, and the loss is softmax cross-entropy. */
#ifndef REKNIT_TRAINER_NETWORK_H
#define REKNIT_TRAINER_NETWORK_H

#include "reknit.h"
#include "services/trainer/backend.h"
#include "services/trainer/dataset.h"

enum { MAX_LAYERS = 17, MAX_WIDTH = 1 << 24, MAX_ROWS = 1 << 24 };

struct architecture {
    size_t layer_count;
    size_t widths[MAX_LAYERS + 1]; /* the features, each hidden layer, the classes */
    size_t max_rows;               /* samples in one pass */
};

struct tensor {
    char name[64];
    reknit_tensor view;
    size_t count;
};

struct parameter {
    struct tensor value, first_moment, second_moment;
    float *gradient; /* the caller's memory: backward writes it, and the optimiser reads it */
    int id;          /* for the caller */
};

enum { WEIGHT, NORM_WEIGHT, NORM_BIAS, HIDDEN_PARAMETERS };
enum { OUTPUT_BIAS = WEIGHT + 1, OUTPUT_PARAMETERS };
enum { RUNNING_MEAN, RUNNING_VARIANCE, BATCHES_TRACKED, HIDDEN_BUFFERS };

struct layer {
    size_t inputs, outputs;
    size_t parameter_count, buffer_count;
    struct parameter parameters[HIDDEN_PARAMETERS];
    struct tensor buffers[HIDDEN_BUFFERS];

    /* Of the pass in progress. */
    const float *input;
    float *linear, *gradient;     /* rows x outputs: the linear map's result, and its gradient */
    struct activation activation; /* in a hidden layer */
};

struct network {
    struct backend *backend;
    size_t layer_count, max_rows;
    struct layer layers[MAX_LAYERS];

    /* Of the pass in progress. */
    size_t rows;
    uint8_t *input_bytes, *labels;
    float *input;
    struct outcome *outcomes;

    void *memory[2]; /* one block of each `enum memory` holds all of the above */
};

/* Means over the samples. */
struct score {
    double loss, accuracy;
};

/* Reserves all the memory that the network will use, zeroed. Call network_free even on failure. */
bool network_create(struct network *network, struct backend *backend,
                    const struct architecture *architecture, struct problem *problem);
/* Accepts a network of zeros. */
void network_free(struct network *network);

/* Gives every tensor its initial value, which is the same on every backend. */
bool network_initialize(struct network *network, uint64_t seed, struct problem *problem);

/* A training pass is network_forward, network_backward for each layer from the last to the first,
 * and network_score, which waits for it. */
void network_forward(struct network *network, const struct examples *examples,
                     const uint64_t *samples, size_t sample_count, float dropout, uint64_t seed);
/* Writes the gradients of that layer's parameters. */
void network_backward(struct network *network, size_t layer_index);
bool network_score(struct network *network, struct score *score, struct problem *problem);

/* With the running statistics and no dropout. Changes no tensor. */
bool network_evaluate(struct network *network, const struct examples *examples, struct score *score,
                      struct problem *problem);

/* Runs every operation of a pass over `rows` rows, so that libraries load their kernels and reserve
 * their memory now. It spoils the tensors: call network_initialize afterwards. */
void network_rehearse(struct network *network, size_t rows);

#endif
