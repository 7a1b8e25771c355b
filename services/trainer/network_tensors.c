/* A network's tensors: their names, where they lie, and their initial values. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "services/trainer/formulas.h"
#include "services/trainer/network.h"
#include "services/trainer/pages.h"

/* The most that cuBLAS looks at when it chooses a kernel. */
enum { BLOCK_ALIGNMENT = 256 };

/* Hands out a block piece by piece. With no memory it only adds up the sizes. */
struct carver {
    char *memory;
    size_t used_bytes;
};

static void *carve(struct carver *carver, size_t count, size_t item_bytes) {
    size_t offset = carver->used_bytes;
    carver->used_bytes += roundup(count * item_bytes, BLOCK_ALIGNMENT);
    return carver->memory ? carver->memory + offset : NULL;
}

static size_t element_bytes(const reknit_tensor *view) {
    return view->dtype == REKNIT_I64 ? sizeof(int64_t) : sizeof(float);
}

static void *carve_tensor(struct carver *carver, struct tensor *tensor, reknit_tensor view,
                          size_t layer_index, const char *name, const char *suffix) {
    snprintf(tensor->name, sizeof tensor->name, "layers.%zu.%s%s", layer_index, name, suffix);
    tensor->count = 1;
    for (int i = 0; i < view.ndim; i++)
        tensor->count *= view.shape[i];
    view.data = carve(carver, tensor->count, element_bytes(&view));
    tensor->view = view;
    return view.data;
}

static float *add_parameter(struct carver *carver, struct layer *layer, size_t index,
                            const char *name, reknit_tensor view) {
    struct parameter *parameter = &layer->parameters[layer->parameter_count++];
    carve_tensor(carver, &parameter->first_moment, view, index, name, ".exp_avg");
    carve_tensor(carver, &parameter->second_moment, view, index, name, ".exp_avg_sq");
    return carve_tensor(carver, &parameter->value, view, index, name, "");
}

static void *add_buffer(struct carver *carver, struct layer *layer, size_t index, const char *name,
                        reknit_tensor view) {
    return carve_tensor(carver, &layer->buffers[layer->buffer_count++], view, index, name, "");
}

static reknit_tensor vector_of(size_t width) {
    return (reknit_tensor){.dtype = REKNIT_F32, .ndim = 1, .shape = {width}};
}

static void add_activation(struct carver *carver, struct layer *layer, size_t index,
                           size_t max_rows) {
    struct activation *op = &layer->activation;
    const reknit_tensor vector = vector_of(layer->outputs), counter = {.dtype = REKNIT_I64};
    op->width = layer->outputs;
    op->weight = add_parameter(carver, layer, index, "norm.weight", vector);
    op->bias = add_parameter(carver, layer, index, "norm.bias", vector);
    op->running_mean = add_buffer(carver, layer, index, "norm.running_mean", vector);
    op->running_variance = add_buffer(carver, layer, index, "norm.running_var", vector);
    op->batches_tracked = add_buffer(carver, layer, index, "norm.num_batches_tracked", counter);
    op->values = layer->linear;
    op->mean = carve(carver, op->width, sizeof(float));
    op->inverse_deviation = carve(carver, op->width, sizeof(float));
    op->output = carve(carver, max_rows * op->width, sizeof(float));
}

static void lay_out(struct network *network, const size_t *widths, struct carver carvers[2]) {
    struct carver *device = &carvers[MEMORY_DEVICE], *shared = &carvers[MEMORY_SHARED];
    size_t rows = network->max_rows;
    network->input_bytes = carve(shared, rows, widths[0]);
    network->labels = carve(shared, rows, sizeof *network->labels);
    network->outcomes = carve(shared, rows, sizeof *network->outcomes);
    network->input = carve(device, rows * widths[0], sizeof(float));

    for (size_t i = 0; i < network->layer_count; i++) {
        struct layer *layer = &network->layers[i];
        *layer = (struct layer){.inputs = widths[i], .outputs = widths[i + 1]};
        layer->input = i ? layer[-1].activation.output : network->input;
        layer->linear = carve(device, rows * layer->outputs, sizeof(float));
        layer->gradient = carve(device, rows * layer->outputs, sizeof(float));
        reknit_tensor matrix = {
            .dtype = REKNIT_F32, .ndim = 2, .shape = {layer->outputs, layer->inputs}};
        add_parameter(device, layer, i, "weight", matrix);
        if (i + 1 < network->layer_count)
            add_activation(device, layer, i, rows);
        else
            add_parameter(device, layer, i, "bias", vector_of(layer->outputs));
    }
}

bool network_create(struct network *network, struct backend *backend,
                    const struct architecture *architecture, struct problem *problem) {
    *network = (struct network){.backend = backend,
                                .layer_count = architecture->layer_count,
                                .max_rows = architecture->max_rows};
    struct carver sizes[2] = {0}, places[2] = {0};
    lay_out(network, architecture->widths, sizes);
    for (enum memory kind = MEMORY_DEVICE; kind <= MEMORY_SHARED; kind++) {
        network->memory[kind] = backend->allocate(backend, kind, sizes[kind].used_bytes);
        if (!network->memory[kind])
            return give_up(problem,
                           "too little memory to run a network of %zu MiB "
                           "(see trainer.hidden and batch.size)",
                           howmany(sizes[kind].used_bytes, 1 << 20));
        places[kind].memory = network->memory[kind];
    }
    lay_out(network, architecture->widths, places);
    return true;
}

void network_free(struct network *network) {
    for (enum memory kind = MEMORY_DEVICE; kind <= MEMORY_SHARED; kind++)
        if (network->memory[kind])
            network->backend->release(network->backend, kind, network->memory[kind]);
}

/* Values are made on the host and copied, so every backend starts from the same bits. */
struct initializer {
    struct backend *backend;
    float *staging; /* room for the largest tensor */
};

static void upload(const struct initializer *initializer, const struct tensor *tensor) {
    initializer->backend->copy(initializer->backend, tensor->view.data, initializer->staging,
                               tensor->count * element_bytes(&tensor->view));
}

static void fill_zeros(const struct initializer *initializer, const struct tensor *tensor) {
    memset(initializer->staging, 0, tensor->count * element_bytes(&tensor->view));
    upload(initializer, tensor);
}

static void fill_ones(const struct initializer *initializer, const struct tensor *tensor) {
    for (size_t i = 0; i < tensor->count; i++)
        initializer->staging[i] = 1;
    upload(initializer, tensor);
}

static void fill_uniform(const struct initializer *initializer, const struct tensor *tensor,
                         float bound, uint64_t key) {
    for (size_t i = 0; i < tensor->count; i++)
        initializer->staging[i] = (2 * random_fraction(key, i) - 1) * bound;
    upload(initializer, tensor);
}

static void initialize_layer(const struct initializer *initializer, const struct layer *layer,
                             uint64_t key) {
    for (size_t i = 0; i < layer->parameter_count; i++) {
        fill_zeros(initializer, &layer->parameters[i].first_moment);
        fill_zeros(initializer, &layer->parameters[i].second_moment);
    }
    fill_uniform(initializer, &layer->parameters[WEIGHT].value, 1 / sqrtf((float)layer->inputs),
                 key);
    if (layer->parameter_count == OUTPUT_PARAMETERS) {
        fill_zeros(initializer, &layer->parameters[OUTPUT_BIAS].value);
        return;
    }
    fill_ones(initializer, &layer->parameters[NORM_WEIGHT].value);
    fill_zeros(initializer, &layer->parameters[NORM_BIAS].value);
    fill_zeros(initializer, &layer->buffers[RUNNING_MEAN]);
    fill_ones(initializer, &layer->buffers[RUNNING_VARIANCE]);
    fill_zeros(initializer, &layer->buffers[BATCHES_TRACKED]);
}

bool network_initialize(struct network *network, uint64_t seed, struct problem *problem) {
    size_t largest_bytes = sizeof(int64_t);
    for (size_t i = 0; i < network->layer_count; i++)
        largest_bytes =
            MAX(largest_bytes, network->layers[i].parameters[WEIGHT].value.count * sizeof(float));
    struct initializer initializer = {network->backend, malloc(largest_bytes)};
    if (!initializer.staging)
        return give_up(problem, "too little memory for the initial weights: lower trainer.hidden");
    prefer_huge_pages(initializer.staging, largest_bytes);
    for (size_t i = 0; i < network->layer_count; i++)
        initialize_layer(&initializer, &network->layers[i], random_key(seed, RANDOM_WEIGHTS, i));
    free(initializer.staging);
    return network->backend->finish(network->backend, problem);
}
