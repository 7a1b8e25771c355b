/* What the rules under `buffers` mean for a model. */
#ifndef REKNIT_MODEL_POLICIES_H
#define REKNIT_MODEL_POLICIES_H

#include "common/model/model.h"

/* A share's values travel, and are merged, in two independent parts. */
enum value_part {
    VALUES_EARLY, /* may leave once forward is over */
    VALUES_LATE,  /* leaves when the share ends */
    VALUE_PARTS
};

/* How one buffer or metric is merged. */
struct merging {
    /* Never `local`, and `batch_norm` only for a running_var. */
    enum policy policy;
    enum value_part part;
    uint64_t every;
    double momentum;
    uint32_t running_mean; /* the tensor that goes with a running_var */
    uint32_t plugin;       /* the index in the settings */
};

/* For a model and settings that have passed model_check_policies. */
struct merging model_merging(const Model *model, const struct settings *settings, uint32_t tensor);
/* A bit for each part that has something in it. */
unsigned model_value_parts(const Model *model, const struct settings *settings);

/* Whether a running job may change its settings so. `model` is NULL until a worker has come. */
bool model_check_reload(const Model *model, const struct settings *before,
                        const struct settings *after, struct error *error);

bool policy_suits(enum policy policy, enum dtype dtype);

/* In these, a share of weight 0 counts for nothing. */
static inline bool policy_is_weighted(enum policy policy) {
    return policy == POLICY_MEAN || policy == POLICY_BATCH_NORM;
}

#endif
