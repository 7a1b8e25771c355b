#include "tests/support/trainer_rig.h"

#include <stdlib.h>
#include <string.h>

#include "services/trainer/adam.h"
#include "tests/support/random.h"

static struct problem problem;

static void require(bool condition) {
    if (condition)
        return;
    fprintf(stderr, "trainer rig: %s\n", *problem.text ? problem.text : "too little memory");
    abort();
}

static void *host_memory(size_t bytes) {
    void *memory = calloc(1, bytes);
    require(memory);
    return memory;
}

size_t rig_tensor_bytes(const struct tensor *tensor) {
    return tensor->count * (tensor->view.dtype == REKNIT_I64 ? sizeof(int64_t) : sizeof(float));
}

static struct examples random_examples(size_t features, size_t classes) {
    struct examples examples = {RIG_EXAMPLES, features, host_memory(RIG_EXAMPLES * features),
                                host_memory(RIG_EXAMPLES)};
    uint64_t random = 1;
    for (size_t i = 0; i < RIG_EXAMPLES * features; i++)
        examples.inputs[i] = random_below(&random, 256);
    for (size_t i = 0; i < RIG_EXAMPLES; i++)
        examples.labels[i] = random_below(&random, classes);
    return examples;
}

static void add_layer(struct rig *rig, struct layer *layer) {
    struct backend *backend = rig->network.backend;
    for (size_t i = 0; i < layer->parameter_count; i++) {
        struct parameter *parameter = &layer->parameters[i];
        char *slot = backend->allocate(
            backend, MEMORY_DEVICE, rig->slot_offset_bytes + rig_tensor_bytes(&parameter->value));
        require(slot);
        parameter->gradient = (float *)(slot + rig->slot_offset_bytes);
        rig->parameters[rig->parameter_count++] = parameter;
        rig->tensors[rig->tensor_count++] = &parameter->value;
        rig->tensors[rig->tensor_count++] = &parameter->first_moment;
        rig->tensors[rig->tensor_count++] = &parameter->second_moment;
    }
    for (size_t i = 0; i < layer->buffer_count; i++)
        rig->tensors[rig->tensor_count++] = &layer->buffers[i];
}

struct rig *rig_new(struct backend *backend, const struct architecture *architecture, uint64_t seed,
                    size_t slot_offset_bytes) {
    struct rig *rig = host_memory(sizeof *rig);
    rig->slot_offset_bytes = slot_offset_bytes;
    rig->examples =
        random_examples(architecture->widths[0], architecture->widths[architecture->layer_count]);
    require(network_create(&rig->network, backend, architecture, &problem));
    network_rehearse(&rig->network, architecture->max_rows);
    require(network_initialize(&rig->network, seed, &problem));
    for (size_t i = 0; i < architecture->layer_count; i++)
        add_layer(rig, &rig->network.layers[i]);
    return rig;
}

void rig_free(struct rig *rig) {
    struct backend *backend = rig->network.backend;
    for (size_t i = 0; i < rig->parameter_count; i++)
        backend->release(backend, MEMORY_DEVICE,
                         (char *)rig->parameters[i]->gradient - rig->slot_offset_bytes);
    network_free(&rig->network);
    free(rig->examples.inputs);
    free(rig->examples.labels);
    free(rig);
}

static void spoil_slots(struct rig *rig) {
    struct backend *backend = rig->network.backend;
    for (size_t i = 0; i < rig->parameter_count; i++) {
        size_t bytes = rig_tensor_bytes(&rig->parameters[i]->value);
        void *not_numbers = memset(host_memory(bytes), 0xff, bytes);
        backend->copy(backend, rig->parameters[i]->gradient, not_numbers, bytes);
        free(not_numbers);
    }
}

struct score rig_pass(struct rig *rig, size_t first, size_t rows, float dropout, uint64_t seed) {
    uint64_t samples[RIG_EXAMPLES];
    for (size_t i = 0; i < RIG_EXAMPLES; i++)
        samples[i] = first + i;
    spoil_slots(rig);
    network_forward(&rig->network, &rig->examples, samples, rows, dropout, seed);
    for (size_t i = rig->network.layer_count; i-- > 0;)
        network_backward(&rig->network, i);
    struct score score;
    require(network_score(&rig->network, &score, &problem));
    return score;
}

void rig_update(struct rig *rig, double learning_rate, uint64_t step) {
    for (size_t i = 0; i < rig->parameter_count; i++)
        adam_apply(rig->network.backend, rig->parameters[i], learning_rate, step);
}

struct score rig_evaluate(struct rig *rig) {
    struct score score;
    require(network_evaluate(&rig->network, &rig->examples, &score, &problem));
    return score;
}

void *rig_read(const struct rig *rig, const void *data, size_t bytes) {
    struct backend *backend = rig->network.backend;
    void *copy = host_memory(bytes);
    backend->copy(backend, copy, data, bytes);
    require(backend->finish(backend, &problem));
    return copy;
}

static bool bytes_equal(const struct rig *one, const void *one_data, const struct rig *other,
                        const void *other_data, size_t bytes) {
    void *left = rig_read(one, one_data, bytes), *right = rig_read(other, other_data, bytes);
    bool equal = memcmp(left, right, bytes) == 0;
    free(left);
    free(right);
    return equal;
}

bool rig_tensors_equal(const struct rig *one, const struct rig *other) {
    for (size_t i = 0; i < one->tensor_count; i++)
        if (!bytes_equal(one, one->tensors[i]->view.data, other, other->tensors[i]->view.data,
                         rig_tensor_bytes(one->tensors[i])))
            return false;
    return true;
}

bool rig_gradients_equal(const struct rig *one, const struct rig *other) {
    for (size_t i = 0; i < one->parameter_count; i++)
        if (!bytes_equal(one, one->parameters[i]->gradient, other, other->parameters[i]->gradient,
                         rig_tensor_bytes(&one->parameters[i]->value)))
            return false;
    return true;
}
