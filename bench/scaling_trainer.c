/* The trainer of the footprint and scaling suites. It computes next to nothing, so that what grows
 * with its model is reknit's own work.
 *
 *   custom.layers, custom.elements  each layer has an f32 parameter of this size, and one buffer
 *   custom.idles                    1 sleeps for ever in step 2
 *
 * A worker whose state is not what the steps so far must have made of it exits with status 1. */
#include <reknit.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static reknit *job;
static size_t layers, elements;
static float *weights, *counts;

static void require(bool holds, const char *complaint) {
    if (holds)
        return;
    fprintf(stderr, "%s\n", complaint ? complaint : reknit_error(job));
    _Exit(EXIT_FAILURE);
}

static void must(reknit_status status) {
    require(status == REKNIT_OK, NULL);
}

static void declare(size_t layer, const char *role, reknit_kind kind, float *data, size_t count) {
    char name[64];
    snprintf(name, sizeof name, "layers.%zu.%s", layer, role);
    const reknit_tensor tensor = {data, REKNIT_F32, 1, {(int64_t)count}, {0}};
    must(reknit_declare(job, name, kind, &tensor, NULL));
}

/* Parameters come first, so that a layer's number is its parameter's id. */
static void declare_model(void) {
    layers = (size_t)reknit_number(job, "custom.layers");
    elements = (size_t)reknit_number(job, "custom.elements");
    weights = malloc(layers * elements * sizeof *weights);
    counts = calloc(layers, sizeof *counts);
    require(weights && counts, "there is no room for the model");
    for (size_t i = 0; i < layers * elements; i++)
        weights[i] = 1;
    for (size_t i = 0; i < layers; i++)
        declare(i, "weight", REKNIT_PARAM, weights + i * elements, elements);
    for (size_t i = 0; i < layers; i++)
        declare(i, "count", REKNIT_BUFFER, counts + i, 1);
}

static void compute(const reknit_work *work) {
    while (work->step > 1 && reknit_number(job, "custom.idles") == 1)
        pause();
    for (size_t i = 0; i < layers; i++)
        counts[i]++;
    for (size_t i = layers; i-- > 0;) {
        float *slot = reknit_slot(job, (int)i);
        *slot = 1;
        must(reknit_gradient(job, (int)i, slot));
    }
}

static void update(const reknit_work *work) {
    for (size_t i = 0; i < layers; i++) {
        require(weights[i * elements] == (float)work->step && counts[i] == (float)work->step,
                "a wrong state");
        weights[i * elements] += *(float *)reknit_result(job, (int)i);
    }
}

int main(void) {
    must(reknit_open(&job));
    declare_model();
    must(reknit_start(job, 0));
    for (reknit_work work = {.what = REKNIT_WAIT}; work.what != REKNIT_DONE;) {
        must(reknit_next(job, NULL, -1, &work));
        if (work.what == REKNIT_COMPUTE)
            compute(&work);
        if (work.what == REKNIT_UPDATE)
            update(&work);
    }
    reknit_close(job);
    free(weights);
    free(counts);
    return EXIT_SUCCESS;
}
