/* What a trainer says about its tensors. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "common/model/strides.h"
#include "services/worker/session.h"

_Static_assert((int)REKNIT_F8_E5M2 == (int)DTYPE_F8_E5M2 &&
                   (int)REKNIT_EPILOGUE == (int)FEATURE_EPILOGUE &&
                   (int)REKNIT_STATE == (int)KIND__STATE,
               "the public enums are the wire's");

const int64_t *strides_given(const reknit_tensor *tensor) {
    for (int i = 0; i < MIN(tensor->ndim, MAX_DIMENSIONS); i++)
        if (tensor->strides[i])
            return tensor->strides;
    return NULL;
}

bool has_shape_of(const reknit_tensor *given, const Tensor *tensor) {
    if (given->dtype != (reknit_dtype)tensor->dtype || (size_t)given->ndim != tensor->n_shape)
        return false;
    for (size_t i = 0; i < tensor->n_shape; i++)
        if ((uint64_t)given->shape[i] != tensor->shape[i])
            return false;
    return true;
}

static bool may_declare(reknit *job) {
    if (!job->agent || job->layout)
        error_set(&job->error, "tensors are declared between reknit_open and reknit_start");
    return job->agent && !job->layout;
}

static int append_tensor(reknit *job, const Tensor *tensor, void *data) {
    Model *model = &job->model;
    size_t index = model->n_tensors++;
    model->tensors = reserve(model->tensors, &job->tensor_capacity, index + 1, sizeof(Tensor *));
    job->data = reserve(job->data, &job->data_capacity, index + 1, sizeof *job->data);
    model->tensors[index] = wire_copy(tensor);
    job->data[index] = data;
    return (int)index;
}

static reknit_status add_alias(reknit *job, Tensor *first, const Tensor *second,
                               const reknit_tensor *given) {
    bool same_strides = first->n_strides == second->n_strides;
    for (size_t i = 0; same_strides && i < first->n_strides; i++)
        same_strides = first->strides[i] == second->strides[i];
    if (!has_shape_of(given, first) || !same_strides ||
        (first->kind != second->kind && first->kind != KIND__IGNORED))
        return session_refuse(
            job, REKNIT_INVALID,
            "%s shares its memory with %s, but not its kind, type, shape and strides", second->name,
            first->name);
    size_t capacity = first->n_aliases;
    first->aliases = reserve(first->aliases, &capacity, first->n_aliases + 1, sizeof(char *));
    first->aliases[first->n_aliases++] = copy_text(second->name);
    return REKNIT_OK;
}

static reknit_status add_tensor(reknit *job, const Tensor *tensor, const reknit_tensor *given,
                                int *id) {
    if (!tensor_bytes(tensor)) {
        *id = append_tensor(job, tensor, given->data);
        return REKNIT_OK;
    }
    if (!given->data)
        return session_refuse(job, REKNIT_INVALID, "%s has no memory", tensor->name);
    char address[NAME_BYTES];
    snprintf(address, sizeof address, "%p", given->data);
    const json_t *tied = json_object_get(job->ids_by_address, address);
    if (tied) {
        *id = (int)json_integer_value(tied);
        return add_alias(job, job->model.tensors[*id], tensor, given);
    }
    *id = append_tensor(job, tensor, given->data);
    json_object_set_new(job->ids_by_address, address, json_integer(*id));
    return REKNIT_OK;
}

reknit_tensor tensor_as_given(const Tensor *tensor, const int64_t *strides, void *data) {
    reknit_tensor given = {
        .data = data, .dtype = (reknit_dtype)tensor->dtype, .ndim = (int)tensor->n_shape};
    for (size_t i = 0; i < tensor->n_shape; i++)
        given.shape[i] = (int64_t)tensor->shape[i];
    strides_expand(tensor, strides, given.strides);
    return given;
}

Tensor *tensor_from_given(const char *name, Kind kind, const reknit_tensor *given,
                          struct error *error) {
    uint64_t shape[MAX_DIMENSIONS];
    for (int i = 0; i < MIN(given->ndim, MAX_DIMENSIONS); i++)
        shape[i] = (uint64_t)given->shape[i];
    Tensor *tensor = PART(Tensor, tensor, .name = (char *)name, .kind = kind, .dtype = given->dtype,
                          .n_shape = (size_t)given->ndim, .shape = shape);
    if (!tensor_check(tensor, error))
        return NULL;
    int64_t strides[MAX_DIMENSIONS];
    tensor->strides = strides_canonical(tensor, strides_given(given), strides);
    tensor->n_strides = tensor->strides ? tensor->n_shape : 0;
    if (strides_are_distinct(tensor))
        return wire_copy(tensor);
    error_set(error, "%s has strides that are negative or make its elements overlap", name);
    return NULL;
}

reknit_status reknit_declare(reknit *job, const char *name, reknit_kind kind,
                             const reknit_tensor *given, int *id) {
    if (!may_declare(job))
        return REKNIT_INVALID;
    if (!name || !given || (unsigned)kind > REKNIT_STATE)
        return session_refuse(job, REKNIT_INVALID, "a tensor needs a name, a kind and a shape");
    Tensor *tensor = tensor_from_given(name, (Kind)kind, given, &job->error);
    reknit_status status =
        tensor ? add_tensor(job, tensor, given, id ? id : &(int){0}) : REKNIT_INVALID;
    wire_free(tensor);
    return status;
}

reknit_status reknit_declare_metric(reknit *job, const char *name, int *id) {
    Tensor *metric = PART(Tensor, tensor, .name = name ? (char *)name : "", .kind = KIND__METRIC,
                          .dtype = DTYPE_F64);
    if (!may_declare(job) || !tensor_check(metric, &job->error))
        return REKNIT_INVALID;
    *(id ? id : &(int){0}) = append_tensor(job, metric, NULL);
    return REKNIT_OK;
}

reknit_status reknit_use(reknit *job, unsigned features) {
    if (job->layout || features & ~(unsigned)FEATURES)
        return session_refuse(job, REKNIT_INVALID, "use known features, before reknit_start");
    job->model.features |= features;
    return REKNIT_OK;
}

/* The device is each worker's own, so it is no part of the model. */
static reknit_status propose_device(reknit *job, const char *value) {
    struct settings *settings = &job->assignment.settings;
    int before = settings->device;
    if (!settings_propose(settings, "device", value, &job->error))
        return REKNIT_INVALID;
    return settings->device == before || session_open_device(job, &job->error) ? REKNIT_OK
                                                                               : REKNIT_FAILED;
}

reknit_status reknit_propose(reknit *job, const char *key, const char *value) {
    if (!job->agent || job->layout || !key || !value)
        return session_refuse(job, REKNIT_INVALID,
                              "propose a key and a value, before reknit_start");
    if (strcmp(key, "device") == 0)
        return propose_device(job, value);
    /* Workers report it, so it is no part of the model either. */
    if (strcmp(key, "workers.on_failure") == 0)
        return job->core || settings_propose(&job->assignment.settings, key, value, &job->error)
                   ? REKNIT_OK
                   : REKNIT_INVALID;
    if (!is_proposable(key))
        return session_refuse(job, REKNIT_INVALID, "%s is for the job file to set", key);
    if (!settings_propose(&job->assignment.settings, key, value, &job->error))
        return REKNIT_INVALID;
    /* What is in effect, so that workers agree whichever of them were told by their user. */
    Model *model = &job->model;
    model->proposals = reserve(model->proposals, &job->proposal_capacity, model->n_proposals + 1,
                               sizeof(Proposal *));
    model->proposals[model->n_proposals++] = wire_copy(
        PART(Proposal, proposal, .key = (char *)key,
             .value = (char *)(is_proposable_tuning(key) ? value : reknit_setting(job, key))));
    return REKNIT_OK;
}

reknit_status reknit_describe(reknit *job, const char *compute) {
    if (job->layout || !compute)
        return session_refuse(job, REKNIT_INVALID, "describe the compute before reknit_start");
    free(job->compute);
    job->compute = copy_text(compute);
    return REKNIT_OK;
}

reknit_status reknit_describe_data(reknit *job, const void *sample, size_t bytes) {
    if (job->layout)
        return session_refuse(job, REKNIT_INVALID,
                              "reknit_describe_data: called after reknit_start");
    if (!sample)
        return session_refuse(job, REKNIT_INVALID, "reknit_describe_data: sample is NULL");
    /* 0 means that the data is not compared. */
    if (job->assignment.settings.workers.check_data)
        job->data_hash = XXH3_64bits_withSeed(sample, bytes, job->data_hash) | 1;
    return REKNIT_OK;
}

static bool is_tensor(const reknit *job, int id) {
    return id >= 0 && (size_t)id < job->model.n_tensors && !session_has(job, id, KIND__METRIC);
}

reknit_status reknit_ignore(reknit *job, int id) {
    if (job->layout || !is_tensor(job, id))
        return session_refuse(job, REKNIT_INVALID, "ignore a declared tensor, before reknit_start");
    job->model.tensors[id]->kind = KIND__IGNORED;
    return REKNIT_OK;
}

bool reknit_ignored(const reknit *job, int id) {
    return session_has(job, id, KIND__IGNORED);
}

reknit_status reknit_rebind(reknit *job, int id, void *data) {
    if (!job->layout || !is_tensor(job, id) || !data)
        return session_refuse(job, REKNIT_INVALID, "rebind a declared tensor, after reknit_start");
    job->data[id] = data;
    return REKNIT_OK;
}

static bool ignore_matches(reknit *job, const char *pattern, struct error *error) {
    bool matches = false;
    for (size_t i = 0; i < job->model.n_tensors; i++) {
        Tensor *tensor = job->model.tensors[i];
        if (is_tensor(job, (int)i) &&
            pattern_matches(pattern, tensor->name, tensor->aliases, tensor->n_aliases)) {
            tensor->kind = KIND__IGNORED;
            matches = true;
        }
    }
    return matches || fail(error, "ignore: \"%s\" matches no tensor of the model", pattern);
}

/* Names are resolved here, once. From then on an ignored tensor is only a name: workers may differ
 * in everything else about it. */
bool declarations_close(reknit *job, struct error *error) {
    const struct settings *settings = &job->assignment.settings;
    for (size_t i = 0; i < settings->ignore_count; i++)
        if (!ignore_matches(job, settings->ignore[i], error))
            return false;
    for (size_t i = 0; i < job->model.n_tensors; i++) {
        Tensor *tensor = job->model.tensors[i];
        if (tensor->kind == KIND__BUFFER && tensor_rule(settings, tensor)->policy == POLICY_LOCAL)
            tensor->kind = KIND__IGNORED;
        if (tensor->kind == KIND__IGNORED)
            tensor->dtype = tensor->n_shape = tensor->n_strides = 0;
    }
    return model_check(&job->model, error) && model_check_policies(&job->model, settings, error);
}

void declarations_free(reknit *job) {
    json_decref(job->ids_by_address);
    for (size_t i = 0; i < job->model.n_tensors; i++)
        wire_free(job->model.tensors[i]);
    free(job->model.tensors);
    for (size_t i = 0; i < job->model.n_proposals; i++)
        wire_free(job->model.proposals[i]);
    free(job->model.proposals);
    free(job->data);
    free(job->compute);
}
