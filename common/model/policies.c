#include "common/model/policies.h"

#include <stdio.h>
#include <string.h>

#define NO_TENSOR UINT32_MAX

static const char *name_at(const Tensor *tensor, size_t index) {
    return index ? tensor->aliases[index - 1] : tensor->name;
}

/* The first of its names whose last dotted word is `word`, or NULL. */
static const char *name_ending_in(const Tensor *tensor, const char *word) {
    for (size_t i = 0; i <= tensor->n_aliases; i++) {
        const char *name = name_at(tensor, i), *dot = strrchr(name, '.');
        if (strcmp(dot ? dot + 1 : name, word) == 0)
            return name;
    }
    return NULL;
}

static bool has_name(const Tensor *tensor, const char *name) {
    for (size_t i = 0; i <= tensor->n_aliases; i++)
        if (strcmp(name_at(tensor, i), name) == 0)
            return true;
    return false;
}

/* Outwards from the variance, because a layer declares its mean just before or after. */
static uint32_t find_running_mean(const Model *model, uint32_t variance) {
    const char *name = name_ending_in(model->tensors[variance], "running_var");
    if (!name)
        return NO_TENSOR;
    char wanted[MAX_TENSOR_NAME_BYTES + 1];
    snprintf(wanted, sizeof wanted, "%.*smean", (int)(strlen(name) - strlen("var")), name);
    for (size_t turn = 1; turn < model->n_tensors; turn++) {
        size_t ahead = turn % 2 ? model->n_tensors - (turn + 1) / 2 : turn / 2;
        uint32_t i = (uint32_t)((variance + ahead) % model->n_tensors);
        if (model->tensors[i]->kind == KIND__BUFFER && has_name(model->tensors[i], wanted))
            return i;
    }
    return NO_TENSOR;
}

static enum value_part part_of(const Tensor *tensor, const struct settings *settings) {
    return tensor->kind == KIND__BUFFER && tensor_rule(settings, tensor)->when == AFTER_FORWARD
               ? VALUES_EARLY
               : VALUES_LATE;
}

static enum policy policy_for(const Tensor *tensor, enum policy named) {
    if (named != POLICY_BATCH_NORM)
        return named == POLICY_LOCAL ? POLICY_FIRST : named;
    if (name_ending_in(tensor, "running_mean"))
        return POLICY_MEAN;
    return name_ending_in(tensor, "num_batches_tracked") ? POLICY_FIRST : POLICY_BATCH_NORM;
}

struct merging model_merging(const Model *model, const struct settings *settings, uint32_t tensor) {
    const Tensor *declared = model->tensors[tensor];
    if (declared->kind == KIND__METRIC)
        return (struct merging){.policy = POLICY_MEAN, .part = VALUES_LATE, .every = 1};
    const struct buffer_rule *rule = tensor_rule(settings, declared);
    enum policy policy = policy_for(declared, rule->policy);
    return (struct merging){
        .policy = policy,
        .part = part_of(declared, settings),
        .every = rule->every,
        .momentum = rule->momentum,
        .running_mean = policy == POLICY_BATCH_NORM ? find_running_mean(model, tensor) : 0,
        .plugin = (uint32_t)rule->plugin,
    };
}

unsigned model_value_parts(const Model *model, const struct settings *settings) {
    unsigned parts = model_uses(model, FEATURE_NAMED_METRICS) ? 1U << VALUES_LATE : 0;
    for (size_t i = 0; i < model->n_tensors; i++)
        if (tensor_is_value(model->tensors[i]) && tensor_bytes(model->tensors[i]))
            parts |= 1U << part_of(model->tensors[i], settings);
    return parts;
}

bool policy_suits(enum policy policy, enum dtype dtype) {
    if (dtype > DTYPE_BOOL)
        return policy == POLICY_FIRST;
    if (policy_is_weighted(policy))
        return dtype_is_float(dtype);
    return dtype != DTYPE_BOOL || (policy != POLICY_SUM && policy != POLICY_DELTA);
}

static bool check_running_var(const Model *model, const struct settings *settings,
                              const Tensor *variance, const struct merging *merging,
                              struct error *error) {
    if (!name_ending_in(variance, "running_var"))
        return fail(error, "is no running_mean, running_var or num_batches_tracked");
    if (merging->running_mean == NO_TENSOR)
        return fail(error, "has no running_mean among the buffers that are merged");
    const Tensor *mean = model->tensors[merging->running_mean];
    const struct buffer_rule *rule = tensor_rule(settings, variance);
    const struct buffer_rule *other = tensor_rule(settings, mean);
    if (other->policy != rule->policy || other->every != rule->every || other->when != rule->when)
        return fail(error, "needs the same policy, every and when for %s", mean->name);
    return tensor_elements(mean) == tensor_elements(variance) ||
           fail(error, "has another size than %s", mean->name);
}

/* The error goes on from "which". */
static bool check_buffer(const Model *model, const struct settings *settings, const Tensor *tensor,
                         const struct merging *merging, struct error *error) {
    if (merging->policy == POLICY_BATCH_NORM &&
        !check_running_var(model, settings, tensor, merging, error))
        return false;
    if (tensor->dtype > DTYPE_BOOL && merging->policy != POLICY_FIRST)
        return fail(error, "is %s and can only be `first` or `local`", dtype_name(tensor->dtype));
    return policy_suits(merging->policy, tensor->dtype) ||
           fail(error, "is %s and has no %s", dtype_name(tensor->dtype),
                policy_is_weighted(merging->policy) ? "exact mean" : "sum; max gives its OR");
}

bool model_check_policies(const Model *model, const struct settings *settings,
                          struct error *error) {
    size_t sent_bytes = 0;
    for (uint32_t i = 0; i < model->n_tensors; i++) {
        const Tensor *tensor = model->tensors[i];
        if (tensor->kind != KIND__BUFFER)
            continue;
        struct merging merging = model_merging(model, settings, i);
        struct error flaw;
        if (!check_buffer(model, settings, tensor, &merging, &flaw))
            return fail(error, "buffers: policy %s matches %s, which %s",
                        policy_name(tensor_rule(settings, tensor)->policy), tensor->name,
                        flaw.text);
        /* Share 0 sends the committed bytes beside its own. */
        sent_bytes += tensor_bytes(tensor) * (merging.policy == POLICY_FIRST ? 1 : 2);
    }
    return sent_bytes <= WIRE_MAX_BYTES / 2 ||
           fail(error, "buffers: the model's buffers are larger than 512 MiB, where those with "
                       "another policy than first count twice");
}

static bool has_local_rule(const struct settings *settings) {
    for (size_t i = 0; i < settings->buffer_rule_count; i++)
        if (settings->buffer_rules[i].policy == POLICY_LOCAL)
            return true;
    return false;
}

/* Whether they make the same names local, whatever the model. */
static bool surely_same_locals(const struct settings *a, const struct settings *b) {
    if (!has_local_rule(a) && !has_local_rule(b))
        return true;
    bool same = a->buffer_rule_count == b->buffer_rule_count;
    for (size_t i = 0; same && i < a->buffer_rule_count; i++) {
        const struct buffer_rule *ours = &a->buffer_rules[i], *theirs = &b->buffer_rules[i];
        same = strcmp(ours->match, theirs->match) == 0 &&
               (ours->policy == POLICY_LOCAL) == (theirs->policy == POLICY_LOCAL);
    }
    return same;
}

/* A local buffer is outside the state, so the choice is part of the model that workers declared. */
bool model_check_reload(const Model *model, const struct settings *before,
                        const struct settings *after, struct error *error) {
    if (!model)
        return surely_same_locals(before, after) ||
               fail(error, "buffers: which buffers are local is fixed when a job starts");
    for (size_t i = 0; i < model->n_tensors; i++) {
        const Tensor *tensor = model->tensors[i];
        if (tensor->kind != KIND__BUFFER && tensor->kind != KIND__IGNORED)
            continue;
        bool was_local = tensor_rule(before, tensor)->policy == POLICY_LOCAL;
        if (was_local != (tensor_rule(after, tensor)->policy == POLICY_LOCAL))
            return fail(error, "buffers: %s would %s local, which is fixed when a job starts",
                        tensor->name, was_local ? "stop being" : "become");
    }
    return model_check_policies(model, after, error);
}
