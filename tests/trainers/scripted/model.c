/* The scripted trainer's tensors. */
#include <unistd.h>

#include "tests/support/reference_fold.h"
#include "tests/support/require.h"
#include "tests/trainers/scripted/scripted.h"

static struct named model[32];
static size_t model_count;

static double load(const reknit_tensor *tensor, size_t index) {
    size_t place = place_of(tensor, index);
    if (tensor->dtype == REKNIT_I64)
        return (double)((const int64_t *)tensor->data)[place];
    return reference_load(tensor->data, place, (enum dtype)tensor->dtype);
}

static void store(const reknit_tensor *tensor, size_t index, double value) {
    size_t place = place_of(tensor, index);
    if (tensor->dtype == REKNIT_I64)
        ((int64_t *)tensor->data)[place] = (int64_t)value;
    else
        reference_store(tensor->data, place, (enum dtype)tensor->dtype, value);
}

struct named *model_find(const char *name) {
    size_t i = 0;
    while (i < model_count && strcmp(model[i].name, name) != 0)
        i++;
    REQUIRE(i < model_count);
    return &model[i];
}

static int parse_sizes(char *text, int64_t *sizes) {
    int count = 0;
    while (text)
        sizes[count++] = strtol(strsep(&text, "x"), NULL, 10);
    return count;
}

static void declare_new(reknit_kind kind, const char *name, char *words) {
    REQUIRE(model_count < COUNT_OF(model));
    struct named *named = &model[model_count++];
    *named = (struct named){.name = copy_text(name), .kind = kind};
    reknit_tensor *tensor = &named->tensor;
    for (const char *type = strsep(&words, " "); strcmp(type, dtype_name((int)tensor->dtype)) != 0;)
        REQUIRE(tensor->dtype++ < REKNIT_I64);
    tensor->ndim = parse_sizes(strsep(&words, " "), tensor->shape);
    parse_sizes(words, tensor->strides);
    tensor->data = allocate(extent_bytes(tensor), 1);
    for (size_t i = 0; i < count_of(tensor); i++)
        store(tensor, i, getpid());
    must(reknit_declare(job, name, kind, tensor, &named->id));
}

static void tie(const char *name, const struct named *other) {
    int id = -1;
    must(reknit_declare(job, name, other->kind, &other->tensor, &id));
    REQUIRE(id == other->id);
}

void model_declare(char *line) {
    const char *verb = strsep(&line, " ");
    const char *name = strsep(&line, " ");
    if (strcmp(verb, "tie") == 0)
        tie(name, model_find(line));
    else if (strcmp(verb, "ignore") == 0)
        must(reknit_ignore(job, model_find(name)->id));
    else if (strcmp(verb, "param") == 0)
        declare_new(REKNIT_PARAM, name, line);
    else
        declare_new(strcmp(verb, "buffer") == 0 ? REKNIT_BUFFER : REKNIT_STATE, name, line);
}

void model_free(void) {
    for (struct named *named = model; named < model + model_count; named++) {
        free(named->name);
        free(named->tensor.data);
    }
}

static void fill_with_nan(const reknit_tensor *tensor) {
    for (size_t i = 0; tensor->data && i < count_of(tensor); i++)
        store(tensor, i, NAN);
}

/* A slot that is read although its gradient is absent then spoils the result. */
void model_begin_share(void) {
    for (struct named *named = model; named < model + model_count; named++) {
        reknit_tensor slot = reknit_view(job, named->id, reknit_slot(job, named->id));
        fill_with_nan(&slot);
        named->has_total = false;
    }
}

static void write_values(const reknit_tensor *tensor, const char *values, bool adds) {
    const char *next = values;
    for (size_t i = 0; i < count_of(tensor); i++) {
        char *end = NULL;
        store(tensor, i, strtod(next, &end) + (adds ? load(tensor, i) : 0));
        next = *end ? end + 1 : values;
    }
}

void model_give(struct named *named, const char *values) {
    named->has_total = strcmp(values, "-") != 0;
    reknit_tensor gradient = named->tensor;
    memset(gradient.strides, 0, sizeof gradient.strides);
    gradient.data = named->has_total ? allocate(extent_bytes(&gradient), 1) : NULL;
    if (named->has_total)
        write_values(&gradient, values, false);
    must(reknit_gradients(job, 1, &named->id, &gradient));
    free(gradient.data);
}

void model_add(struct named *named, const char *values) {
    reknit_tensor slot = reknit_view(job, named->id, reknit_slot(job, named->id));
    REQUIRE(slot.data);
    write_values(&slot, values, named->has_total);
    named->has_total = true;
    must(reknit_gradient(job, named->id, slot.data));
}

/* JSON has no infinities, so each number is a text. */
static json_t *list_values(const reknit_tensor *tensor) {
    json_t *list = tensor->data ? json_array() : json_null();
    for (size_t i = 0; tensor->data && i < count_of(tensor); i++)
        json_array_append_new(list, json_sprintf("%.17g", load(tensor, i)));
    return list;
}

static json_t *describe(const struct named *named, const reknit_tensor *result) {
    json_t *strides = json_array();
    for (int i = 0; i < result->ndim; i++)
        json_array_append_new(strides, json_integer(result->strides[i]));
    const reknit_tensor memory = {result->data, result->dtype, 1, {(int64_t)count_of(result)}, {0}};
    return json_pack("{so so so so sI sb}", "value", list_values(&named->tensor), "gradient",
                     list_values(result), "memory", list_values(&memory), "strides", strides,
                     "address", (json_int_t)result->data, "ignored",
                     reknit_ignored(job, named->id));
}

json_t *model_update(void) {
    json_t *seen = json_object();
    for (struct named *named = model; named < model + model_count; named++) {
        reknit_tensor result = reknit_view(job, named->id, reknit_result(job, named->id));
        json_object_set_new(seen, named->name, describe(named, &result));
        for (size_t i = 0; result.data && i < count_of(&result); i++)
            if (isfinite(load(&result, i))) /* as a loss scaler skips an overflow */
                store(&named->tensor, i, load(&named->tensor, i) - load(&result, i));
        fill_with_nan(&result);
        named->last_result = result.data;
    }
    return seen;
}
