#include "common/model/model.h"

#include <endian.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

#define MAX_STATE_BYTES ((uint64_t)1 << 42)

/* A name becomes a key in a checkpoint's JSON header. */
static bool is_valid_name(const char *name) {
    json_t *text = json_string(name);
    json_decref(text);
    return text && *name && strlen(name) < MAX_TENSOR_NAME_BYTES &&
           strcmp(name, "__metadata__") != 0;
}

bool tensor_check(const Tensor *tensor, struct error *error) {
    bool names_are_valid = is_valid_name(tensor->name);
    for (size_t i = 0; i < tensor->n_aliases; i++)
        names_are_valid &= is_valid_name(tensor->aliases[i]);
    if (!names_are_valid)
        return fail(error, "a tensor's name must be 1 to %d bytes of UTF-8, and not __metadata__",
                    MAX_TENSOR_NAME_BYTES - 1);
    if ((unsigned)tensor->kind > KIND__IGNORED || tensor->dtype >= DTYPE_COUNT)
        return fail(error, "%s has an unknown kind or type", tensor->name);
    if (tensor->kind == KIND__PARAM && !dtype_is_float(tensor->dtype))
        return fail(error, "%s is %s, which cannot have a gradient", tensor->name,
                    dtype_name(tensor->dtype));
    if (tensor->kind == KIND__METRIC && (tensor->dtype != DTYPE_F64 || tensor->n_shape))
        return fail(error, "metric %s is not one F64", tensor->name);
    if (tensor->n_shape > MAX_DIMENSIONS)
        return fail(error, "%s has more than %d dimensions", tensor->name, MAX_DIMENSIONS);
    if (tensor->n_strides && tensor->n_strides != tensor->n_shape)
        return fail(error, "%s has not one stride for each dimension", tensor->name);
    uint64_t bytes = dtype_bytes(tensor->dtype);
    for (size_t i = 0; i < tensor->n_shape; i++)
        if (__builtin_mul_overflow(bytes, MAX(tensor->shape[i], 1), &bytes) ||
            bytes > MAX_STATE_BYTES)
            return fail(error, "%s has a negative size, or is larger than 4 TiB", tensor->name);
    return true;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static bool check_names_differ(const Model *model, struct error *error) {
    size_t count = 0;
    for (size_t i = 0; i < model->n_tensors; i++)
        count += 1 + model->tensors[i]->n_aliases;
    const char **names = allocate(count, sizeof *names);
    for (size_t i = 0, listed = 0; i < model->n_tensors; i++) {
        names[listed++] = model->tensors[i]->name;
        for (size_t j = 0; j < model->tensors[i]->n_aliases; j++)
            names[listed++] = model->tensors[i]->aliases[j];
    }
    qsort(names, count, sizeof *names, compare_names);
    bool differ = true;
    for (size_t i = 1; differ && i < count; i++)
        if (strcmp(names[i - 1], names[i]) == 0)
            differ = fail(error, "%s is declared twice", names[i]);
    free(names);
    return differ;
}

bool is_proposable_tuning(const char *key) {
    return strcmp(key, "reducer.bucket_size") == 0 || strcmp(key, "reducer.compression") == 0;
}

bool is_proposable(const char *key) {
    return is_proposable_tuning(key) || strcmp(key, "seed") == 0 || strcmp(key, "steps") == 0 ||
           strcmp(key, "epochs") == 0 || strncmp(key, "batch.", strlen("batch.")) == 0;
}

static bool apply_proposals(const Model *model, struct settings *settings, struct error *error) {
    for (size_t i = 0; i < model->n_proposals; i++) {
        const Proposal *proposal = model->proposals[i];
        if (!is_proposable(proposal->key))
            return fail(error, "the model proposes a setting that is not a trainer's");
        /* A reload does not say what was named, so any other value than the default counts. */
        bool gives_way =
            is_proposable_tuning(proposal->key) && !settings_is_default(settings, proposal->key);
        struct settings scratch = {0};
        if (!settings_propose(gives_way ? &scratch : settings, proposal->key, proposal->value,
                              error))
            return false;
    }
    return true;
}

void model_apply_proposals(const Model *model, struct settings *settings) {
    struct error none; /* after model_check */
    apply_proposals(model, settings, &none);
}

bool model_check(const Model *model, struct error *error) {
    if (model->n_proposals && !apply_proposals(model, &(struct settings){0}, error))
        return false;
    if (model->n_tensors > MAX_TENSORS)
        return fail(error, "the model has more than %d tensors", MAX_TENSORS);
    uint64_t value_bytes = 0;
    for (size_t i = 0; i < model->n_tensors; i++) {
        const Tensor *tensor = model->tensors[i];
        if (!tensor_check(tensor, error))
            return false;
        value_bytes += tensor_is_value(tensor) ? tensor_bytes(tensor) : 0;
    }
    if (!model_gradient_bytes(model))
        return fail(error, "the model has no parameter to train");
    if (model_state_bytes(model) > MAX_STATE_BYTES)
        return fail(error, "the model is larger than 4 TiB");
    if (value_bytes > WIRE_MAX_BYTES / 2)
        return fail(error, "the model's buffers are larger than 512 MiB; declare those that only "
                           "an update changes as state");
    return check_names_differ(model, error);
}

size_t tensor_elements(const Tensor *tensor) {
    size_t elements = 1;
    for (size_t i = 0; i < tensor->n_shape; i++)
        elements *= tensor->shape[i];
    return elements;
}

size_t tensor_bytes(const Tensor *tensor) {
    return tensor_elements(tensor) * dtype_bytes(tensor->dtype);
}

bool model_has_values(const Model *model) {
    for (size_t i = 0; i < model->n_tensors; i++)
        if (tensor_is_value(model->tensors[i]) && tensor_bytes(model->tensors[i]))
            return true;
    return model_uses(model, FEATURE_NAMED_METRICS);
}

size_t model_gradient_bytes(const Model *model) {
    size_t bytes = 0;
    for (size_t i = 0; i < model->n_tensors; i++)
        bytes += model->tensors[i]->kind == KIND__PARAM ? tensor_bytes(model->tensors[i]) : 0;
    return bytes;
}

size_t model_state_bytes(const Model *model) {
    size_t bytes = 0;
    for (size_t i = 0; i < model->n_tensors; i++)
        bytes += tensor_is_state(model->tensors[i]) ? tensor_bytes(model->tensors[i]) : 0;
    return bytes;
}

static void hash_number(XXH3_state_t *state, uint64_t number) {
    uint64_t little_endian = htole64(number);
    XXH3_64bits_update(state, &little_endian, sizeof little_endian);
}

static uint64_t digest_tensors(const Model *model, bool is_whole) {
    XXH3_state_t state = {0};
    XXH3_64bits_reset(&state);
    hash_number(&state, model->samples);
    if (is_whole)
        hash_number(&state, model->features);
    for (size_t i = 0; is_whole && i < model->n_proposals; i++) {
        const Proposal *proposal = model->proposals[i];
        XXH3_64bits_update(&state, proposal->key, strlen(proposal->key) + 1);
        XXH3_64bits_update(&state, proposal->value, strlen(proposal->value) + 1);
    }
    for (size_t i = 0; i < model->n_tensors; i++) {
        const Tensor *tensor = model->tensors[i];
        if (!is_whole && !tensor_is_state(tensor))
            continue;
        XXH3_64bits_update(&state, tensor->name, strlen(tensor->name) + 1);
        hash_number(&state, tensor->kind);
        hash_number(&state, tensor->dtype);
        hash_number(&state, tensor->n_shape);
        for (size_t j = 0; j < tensor->n_shape; j++)
            hash_number(&state, tensor->shape[j]);
        for (size_t j = 0; is_whole && j < tensor->n_strides; j++)
            hash_number(&state, (uint64_t)tensor->strides[j]);
        for (size_t j = 0; is_whole && j < tensor->n_aliases; j++)
            XXH3_64bits_update(&state, tensor->aliases[j], strlen(tensor->aliases[j]) + 1);
    }
    return XXH3_64bits_digest(&state) | 1;
}

uint64_t model_digest(const Model *model) {
    return digest_tensors(model, true);
}

uint64_t model_state_digest(const Model *model) {
    return digest_tensors(model, false);
}

static void print_list(FILE *text, const char *title, const int64_t *numbers, size_t count) {
    fprintf(text, "%s[", title);
    for (size_t i = 0; i < count; i++)
        fprintf(text, "%s%" PRId64, i ? ", " : "", numbers[i]);
    fputc(']', text);
}

/* The caller frees it. */
static char *describe(const Model *model, size_t index) {
    static const char *const kinds[] = {"parameter", "buffer", "state", "metric", "ignored"};
    char *description = NULL;
    size_t length = 0;
    FILE *text = index < model->n_tensors ? open_memstream(&description, &length) : NULL;
    if (!text)
        return copy_text("nothing");
    const Tensor *tensor = model->tensors[index];
    fprintf(text, "%s %s", kinds[tensor->kind], tensor->name);
    if (tensor->kind != KIND__IGNORED) {
        fputc(' ', text);
        print_list(text, dtype_name(tensor->dtype), (const int64_t *)tensor->shape,
                   tensor->n_shape);
    }
    if (tensor->n_strides)
        print_list(text, " with strides ", tensor->strides, tensor->n_strides);
    for (size_t i = 0; i < tensor->n_aliases; i++)
        fprintf(text, "%s %s", i ? " and" : " tied to", tensor->aliases[i]);
    fclose(text);
    return description;
}

static void explain_course(const Model *job, const Model *worker, struct error *error) {
    const Proposal none = {.key = "nothing", .value = ""};
    for (size_t i = 0; i < MAX(job->n_proposals, worker->n_proposals); i++) {
        const Proposal *ours = i < job->n_proposals ? job->proposals[i] : &none;
        const Proposal *theirs = i < worker->n_proposals ? worker->proposals[i] : &none;
        if (strcmp(ours->key, theirs->key) != 0 || strcmp(ours->value, theirs->value) != 0) {
            error_set(error, "its trainer proposes %s %s where the job's proposes %s %s",
                      theirs->key, theirs->value, ours->key, ours->value);
            return;
        }
    }
    if (job->features != worker->features)
        error_set(error, "its trainer uses other features of the library than the job's");
    else
        error_set(error, "its data set has %" PRIu64 " samples and the job's has %" PRIu64,
                  worker->samples, job->samples);
}

void model_explain_difference(const Model *job, const Model *worker, struct error *error) {
    explain_course(job, worker, error);
    bool differ = false;
    for (size_t i = 0; !differ && i < MAX(job->n_tensors, worker->n_tensors); i++) {
        char *expected = describe(job, i);
        char *found = describe(worker, i);
        differ = strcmp(expected, found) != 0;
        if (differ)
            error_set(error, "it declares %s where the job has %s", found, expected);
        free(expected);
        free(found);
    }
}

bool state_range_next(struct state_range *range) {
    uint64_t end = range->offset + MIN(range->bytes, UINT64_MAX - range->offset);
    while (range->next_tensor < range->model->n_tensors && range->next_offset < end) {
        const Tensor *tensor = range->model->tensors[range->next_tensor++];
        uint64_t start = range->next_offset;
        range->next_offset += tensor_is_state(tensor) ? tensor_bytes(tensor) : 0;
        uint64_t from = MAX(start, range->offset);
        uint64_t to = MIN(range->next_offset, end);
        if (from < to) {
            range->tensor = range->next_tensor - 1;
            range->piece_offset = from - start;
            range->piece_bytes = to - from;
            return true;
        }
    }
    return false;
}
