/* Seeded models and deals. */
#ifndef REKNIT_TESTS_MODEL_CASES_H
#define REKNIT_TESTS_MODEL_CASES_H

#include <stdio.h>
#include <stdlib.h>

#include "common/model/deal.h"
#include "common/model/model.h"
#include "tests/support/random.h"

enum { SAMPLE_MODEL_TENSORS = 24 };

/* It points into itself, so it stays where it was made. */
struct sample_model {
    Model model;
    Tensor *pointers[SAMPLE_MODEL_TENSORS];
    Tensor tensors[SAMPLE_MODEL_TENSORS];
    uint64_t shapes[SAMPLE_MODEL_TENSORS][MAX_DIMENSIONS + 1];
    char names[SAMPLE_MODEL_TENSORS][16];
};

/* A valid model with every kind and type of tensor, scalars and empty ones among them. */
static inline Model *random_model(struct sample_model *sample, uint64_t *random) {
    static const Kind kinds[] = {KIND__PARAM,  KIND__PARAM, KIND__PARAM,
                                 KIND__BUFFER, KIND__STATE, KIND__METRIC};
    sample->model = *PART(Model, model, .tensors = sample->pointers, .samples = 100,
                          .n_tensors = 1 + random_below(random, SAMPLE_MODEL_TENSORS));
    for (size_t i = 0; i < sample->model.n_tensors; i++) {
        Tensor *tensor = sample->pointers[i] = &sample->tensors[i];
        snprintf(sample->names[i], sizeof sample->names[i], "t%u", (unsigned)i);
        *tensor = *PART(Tensor, tensor, .name = sample->names[i], .shape = sample->shapes[i],
                        .kind = i ? kinds[random_below(random, COUNT_OF(kinds))] : KIND__PARAM,
                        .dtype = DTYPE_F64);
        if (tensor->kind == KIND__METRIC)
            continue;
        tensor->dtype =
            random_below(random, tensor->kind == KIND__PARAM ? DTYPE_BF16 + 1 : DTYPE_COUNT);
        tensor->n_shape = random_below(random, 3);
        for (size_t j = 0; j < tensor->n_shape; j++)
            tensor->shape[j] = !i + random_below(random, 14);
    }
    return &sample->model;
}

/* A deal needs only the head counts of a plan. */
static inline struct deal *deal_among(const size_t *workers, size_t host_count, uint32_t shares) {
    Host *hosts = allocate(host_count, sizeof *hosts);
    Host **pointers = allocate(host_count, sizeof *pointers);
    for (size_t i = 0; i < host_count; i++) {
        hosts[i].n_members = workers[i];
        pointers[i] = &hosts[i];
    }
    struct deal *deal =
        deal_new(PART(Plan, plan, .hosts = pointers, .n_hosts = host_count), shares);
    free(pointers);
    free(hosts);
    return deal;
}

#endif
