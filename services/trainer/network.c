/* The passes through a network, written once for every backend. */
#include "services/trainer/network.h"

#include <assert.h>
#include <string.h>
#include <sys/param.h>

#include "services/trainer/adam.h"
#include "services/trainer/formulas.h"

static void load_row(struct network *network, size_t row, const struct examples *examples,
                     uint64_t sample) {
    assert(row < network->max_rows && sample < examples->count);
    memcpy(network->input_bytes + row * examples->features,
           examples->inputs + sample * examples->features, examples->features);
    network->labels[row] = examples->labels[sample];
}

static void linear_forward(struct backend *backend, const struct layer *layer, size_t rows) {
    backend->multiply(backend, &(struct product){
                                   .result = layer->linear,
                                   .left = layer->input,
                                   .right = layer->parameters[WEIGHT].value.view.data,
                                   .right_transposed = true,
                                   .rows = rows,
                                   .columns = layer->outputs,
                                   .depth = layer->inputs,
                               });
}

static void run_forward(struct network *network, size_t rows, bool training, float dropout,
                        uint64_t seed) {
    struct backend *backend = network->backend;
    struct layer *layer = network->layers;
    network->rows = rows;
    backend->widen(backend, network->input, network->input_bytes, rows * layer->inputs);
    for (size_t i = 0; i + 1 < network->layer_count; i++, layer++) {
        linear_forward(backend, layer, rows);
        layer->activation.rows = rows;
        layer->activation.training = training;
        layer->activation.dropout = dropout;
        layer->activation.dropout_key = random_key(seed, RANDOM_DROPOUT, i);
        backend->activate(backend, &layer->activation);
    }
    linear_forward(backend, layer, rows);
    backend->classify(backend, &(struct classification){
                                   .rows = rows,
                                   .classes = layer->outputs,
                                   .logits = layer->linear,
                                   .bias = layer->parameters[OUTPUT_BIAS].value.view.data,
                                   .labels = network->labels,
                                   .outcomes = network->outcomes,
                                   .gradient = layer->gradient,
                               });
}

void network_forward(struct network *network, const struct examples *examples,
                     const uint64_t *samples, size_t sample_count, float dropout, uint64_t seed) {
    for (size_t row = 0; row < sample_count; row++)
        load_row(network, row, examples, samples[row]);
    run_forward(network, sample_count, true, dropout, seed);
}

static void hidden_backward(struct backend *backend, const struct layer *layer,
                            const struct layer *next, size_t rows) {
    backend->multiply(backend, &(struct product){
                                   .result = layer->gradient,
                                   .left = next->gradient,
                                   .right = next->parameters[WEIGHT].value.view.data,
                                   .rows = rows,
                                   .columns = next->inputs,
                                   .depth = next->outputs,
                               });
    backend->activate_backward(backend, &layer->activation,
                               &(struct activation_gradients){
                                   .values = layer->gradient,
                                   .weight = layer->parameters[NORM_WEIGHT].gradient,
                                   .bias = layer->parameters[NORM_BIAS].gradient,
                               });
}

void network_backward(struct network *network, size_t layer_index) {
    struct backend *backend = network->backend;
    const struct layer *layer = &network->layers[layer_index];
    if (layer_index + 1 < network->layer_count)
        hidden_backward(backend, layer, layer + 1, network->rows);
    else
        backend->sum_rows(backend, layer->parameters[OUTPUT_BIAS].gradient, layer->gradient,
                          network->rows, layer->outputs);
    backend->multiply(backend, &(struct product){
                                   .result = layer->parameters[WEIGHT].gradient,
                                   .left = layer->gradient,
                                   .left_transposed = true,
                                   .right = layer->input,
                                   .rows = layer->outputs,
                                   .columns = layer->inputs,
                                   .depth = network->rows,
                               });
}

static bool add_outcomes(struct network *network, struct score *sums, struct problem *problem) {
    if (!network->backend->finish(network->backend, problem))
        return false;
    for (size_t row = 0; row < network->rows; row++) {
        sums->loss += network->outcomes[row].loss;
        sums->accuracy += network->outcomes[row].correct;
    }
    return true;
}

static struct score mean_of(struct score sums, size_t count) {
    return (struct score){sums.loss / (double)count, sums.accuracy / (double)count};
}

bool network_score(struct network *network, struct score *score, struct problem *problem) {
    struct score sums = {0};
    if (!add_outcomes(network, &sums, problem))
        return false;
    *score = mean_of(sums, network->rows);
    return true;
}

bool network_evaluate(struct network *network, const struct examples *examples, struct score *score,
                      struct problem *problem) {
    struct score sums = {0};
    for (size_t first = 0; first < examples->count; first += network->max_rows) {
        size_t rows = MIN(network->max_rows, examples->count - first);
        for (size_t row = 0; row < rows; row++)
            load_row(network, row, examples, first + row);
        run_forward(network, rows, false, 0, 0);
        if (!add_outcomes(network, &sums, problem))
            return false;
    }
    *score = mean_of(sums, examples->count);
    return true;
}

void network_rehearse(struct network *network, size_t rows) {
    assert(0 < rows && rows <= network->max_rows);
    run_forward(network, rows, true, 0, 0);
    for (size_t i = network->layer_count; i-- > 0;) {
        struct layer *layer = &network->layers[i];
        /* There are no slots yet, but a moment has the right shape. */
        for (size_t j = 0; j < layer->parameter_count; j++)
            layer->parameters[j].gradient = layer->parameters[j].first_moment.view.data;
        network_backward(network, i);
    }
    adam_apply(network->backend, &network->layers[0].parameters[WEIGHT], 0, 1);
}
