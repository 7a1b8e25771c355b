#include "services/trainer/adam.h"

#include "services/trainer/formulas.h"

void adam_apply(struct backend *backend, const struct parameter *parameter, double learning_rate,
                uint64_t step) {
    struct adam_update update = {
        .count = parameter->value.count,
        .values = parameter->value.view.data,
        .first_moments = parameter->first_moment.view.data,
        .second_moments = parameter->second_moment.view.data,
        .gradients = parameter->gradient,
        .step_size = (float)(learning_rate / (1 - pow(ADAM_BETA1, (double)step))),
        .deviation_scale = (float)(1 / sqrt(1 - pow(ADAM_BETA2, (double)step))),
    };
    backend->adam(backend, &update);
}

double cosine_decay(uint64_t step, uint64_t steps) {
    /* Unlike (1 + cos(2 * angle)) / 2, this keeps its precision near zero. */
    double cosine = cos(M_PI_2 * (double)(step - 1) / (double)steps);
    return cosine * cosine;
}
