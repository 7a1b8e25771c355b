/* The named tensors that every worker of a job must agree on. */
#ifndef REKNIT_MODEL_MODEL_H
#define REKNIT_MODEL_MODEL_H

#include "common/base/dtype.h"
#include "common/base/error.h"
#include "common/settings/settings.h"
#include "common/wire/wire.h"

/* The values are those of reknit_feature. */
enum feature { FEATURE_EXTRAS = 1, FEATURE_NAMED_METRICS = 2, FEATURE_EPILOGUE = 4, FEATURES = 7 };

static inline bool model_uses(const Model *model, enum feature feature) {
    return model->features & feature;
}

/* Everything else here takes only tensors and models that have passed these. */
bool tensor_check(const Tensor *tensor, struct error *error);
bool model_check(const Model *model, struct error *error);
/* Whether each buffer's policy can be applied to it. */
bool model_check_policies(const Model *model, const struct settings *settings, struct error *error);

/* Whether a trainer may propose this setting: those that decide a job's course, and two that tune
 * the reducer and that a reload may change. */
bool is_proposable(const char *key);
bool is_proposable_tuning(const char *key);
/* Lays the model's proposals over a job's settings. */
void model_apply_proposals(const Model *model, struct settings *settings);

/* A parameter, or a state tensor that may be unfrozen. */
static inline bool tensor_can_have_gradient(const Tensor *tensor) {
    return tensor->kind == KIND__PARAM ||
           (tensor->kind == KIND__STATE && dtype_is_float(tensor->dtype));
}

size_t tensor_elements(const Tensor *tensor);
size_t tensor_bytes(const Tensor *tensor);

/* Part of the state: checkpoints, joiners and audits see it. */
static inline bool tensor_is_state(const Tensor *tensor) {
    return tensor->kind != KIND__METRIC && tensor->kind != KIND__IGNORED;
}

/* Merged by the buffers service. */
static inline bool tensor_is_value(const Tensor *tensor) {
    return tensor->kind == KIND__BUFFER || tensor->kind == KIND__METRIC;
}

static inline const struct buffer_rule *tensor_rule(const struct settings *settings,
                                                    const Tensor *buffer) {
    return settings_rule(settings, buffer->name, buffer->aliases, buffer->n_aliases);
}

bool model_has_values(const Model *model);
size_t model_gradient_bytes(const Model *model);
size_t model_state_bytes(const Model *model);

/* Never 0. It covers the data set's size, the proposals and the features too. */
uint64_t model_digest(const Model *model);
/* Of only what a checkpoint depends on: no metrics, ignored tensors, strides or aliases.
 * Checkpoints store it, so it must never change. */
uint64_t model_state_digest(const Model *model);
/* Names the first difference and both sides of it. */
void model_explain_difference(const Model *job, const Model *worker, struct error *error);

/* As the size of a range: every declared tensor, and the extras. */
#define AUDIT_EVERYTHING UINT64_MAX

/* Walks the pieces of tensors in a range of the state's bytes, taken in declared order with no
 * padding. Zero it, set the first three fields, and call state_range_next until it is false. */
struct state_range {
    const Model *model;
    uint64_t offset, bytes;
    size_t tensor, piece_offset, piece_bytes; /* the current piece */
    size_t next_tensor;
    uint64_t next_offset;
};
bool state_range_next(struct state_range *range);

#endif
