#include "services/buffers/policy.h"

#include <math.h>
#include <string.h>

#include "common/fold/fold.h"

enum { STRETCH_ELEMENTS = 512 };

/* Some elements of one value, few enough to be worked on in the widest type. */
struct stretch {
    const struct poll *poll;
    const Value *lead;
    size_t first, count;
};

/* ---- Sums along the same tree as gradients */

static void fold_shares(const struct poll *poll, const Value *lead, void *merged) {
    bool is_mean = lead_policy(lead) == POLICY_MEAN;
    struct fold_input inputs[MAX_SHARES];
    struct fold_task task = {.elements = lead_elements(lead),
                             .inputs = inputs,
                             .outputs = &merged,
                             .output_count = 1,
                             .output_dtype = lead->rule->dtype};
    double total_weight = 0;
    for (uint32_t share = 0; share < poll->share_count; share++) {
        const void *data = poll_ballot(poll, share, lead);
        double weight = is_mean ? poll->shares[share]->weight : 1;
        if (data && weight > 0) {
            inputs[task.input_count++] =
                (struct fold_input){data, task.output_dtype, share, weight};
            total_weight += weight;
        }
    }
    task.divisor = is_mean ? total_weight : 1;
    fold_run(&task);
}

/* ---- Integers and booleans, in 64 bits that wrap */

static int64_t load_integer(const char *data, size_t element, enum dtype dtype) {
    union {
        int64_t i64;
        int32_t i32;
    } raw;
    if (dtype == DTYPE_I64) {
        memcpy(&raw.i64, data + element * sizeof raw.i64, sizeof raw.i64);
        return raw.i64;
    }
    if (dtype != DTYPE_I32)
        return (uint8_t)data[element];
    memcpy(&raw.i32, data + element * sizeof raw.i32, sizeof raw.i32);
    return raw.i32;
}

static void store_integer(char *data, size_t element, enum dtype dtype, int64_t value) {
    uint32_t low = (uint32_t)value;
    if (dtype == DTYPE_I64)
        memcpy(data + element * sizeof value, &value, sizeof value);
    else if (dtype == DTYPE_I32)
        memcpy(data + element * sizeof low, &low, sizeof low);
    else
        data[element] = (char)low;
}

static int64_t join_integers(enum policy policy, int64_t so_far, int64_t next, int64_t committed) {
    if (policy == POLICY_MIN)
        return MIN(so_far, next);
    if (policy == POLICY_MAX)
        return MAX(so_far, next);
    uint64_t sum = (uint64_t)so_far + (uint64_t)next;
    return (int64_t)(policy == POLICY_DELTA ? sum - (uint64_t)committed : sum);
}

static void merge_integers(const struct poll *poll, const Value *lead, char *merged) {
    enum dtype dtype = lead->rule->dtype;
    const char *committed = (const char *)lead->rule->committed.data;
    size_t elements = lead_elements(lead);
    memcpy(merged, poll_ballot(poll, 0, lead), lead_bytes(lead));
    for (uint32_t share = 1; share < poll->share_count; share++) {
        const char *next = poll_ballot(poll, share, lead);
        for (size_t i = 0; i < elements; i++)
            store_integer(merged, i, dtype,
                          join_integers(lead_policy(lead), load_integer(merged, i, dtype),
                                        load_integer(next, i, dtype),
                                        load_integer(committed, i, dtype)));
    }
}

/* ---- Floats, in f64 */

/* The fold of one input rounds to nearest even, and gives every NaN the same bits. */
static void convert(void *to, enum dtype to_dtype, const void *from, enum dtype from_dtype,
                    size_t elements) {
    fold_run(&(struct fold_task){.elements = elements,
                                 .inputs = &(struct fold_input){from, from_dtype, 0, 1},
                                 .input_count = 1,
                                 .outputs = &to,
                                 .output_count = 1,
                                 .output_dtype = to_dtype,
                                 .divisor = 1});
}

static void load_floats(const struct stretch *stretch, const void *data, double *values) {
    enum dtype dtype = stretch->lead->rule->dtype;
    const char *start = (const char *)data + stretch->first * dtype_bytes(dtype);
    if (dtype == DTYPE_F64) {
        memcpy(values, start, stretch->count * sizeof *values);
        return;
    }
    float narrow[STRETCH_ELEMENTS];
    convert(narrow, DTYPE_F32, start, dtype, stretch->count);
    for (size_t i = 0; i < stretch->count; i++)
        values[i] = narrow[i];
}

static void load_share(const struct stretch *stretch, uint32_t share, double *values) {
    load_floats(stretch, poll_ballot(stretch->poll, share, stretch->lead), values);
}

static void store_floats(const struct stretch *stretch, const double *values, char *merged) {
    enum dtype dtype = stretch->lead->rule->dtype;
    float narrow[STRETCH_ELEMENTS];
    for (size_t i = 0; i < stretch->count; i++)
        narrow[i] = (float)values[i];
    convert(merged + stretch->first * dtype_bytes(dtype), dtype,
            dtype == DTYPE_F64 ? (const void *)values : narrow, dtype_wide(dtype), stretch->count);
}

/* An element that a share left alone adds nothing, even if it is infinite. */
static void add_changes(const struct stretch *stretch, double *result) {
    double committed[STRETCH_ELEMENTS], next[STRETCH_ELEMENTS];
    load_floats(stretch, stretch->lead->rule->committed.data, committed);
    for (size_t i = 0; i < stretch->count; i++)
        result[i] = -0.0;
    for (uint32_t share = 0; share < stretch->poll->share_count; share++) {
        load_share(stretch, share, next);
        for (size_t i = 0; i < stretch->count; i++)
            result[i] += next[i] == committed[i] ? -0.0 : next[i] - committed[i];
    }
    for (size_t i = 0; i < stretch->count; i++)
        result[i] += committed[i];
}

static bool is_below(double a, double b) {
    return a < b || (a == b && signbit(a) && !signbit(b));
}

/* IEEE 754's minimum and maximum: a NaN wins, and -0.0 is below +0.0. */
static void find_extremes(const struct stretch *stretch, double *result) {
    bool is_min = lead_policy(stretch->lead) == POLICY_MIN;
    double next[STRETCH_ELEMENTS];
    load_share(stretch, 0, result);
    for (uint32_t share = 1; share < stretch->poll->share_count; share++) {
        load_share(stretch, share, next);
        for (size_t i = 0; i < stretch->count; i++)
            if (isnan(next[i]) ||
                (is_min ? is_below(next[i], result[i]) : is_below(result[i], next[i])))
                result[i] = next[i];
    }
}

/* The weighted mean of the values, or of their squared distances from `centre` if there is one. */
static void average(const struct stretch *stretch, const double *centre, double *result) {
    double next[STRETCH_ELEMENTS], total_weight = 0;
    memset(result, 0, stretch->count * sizeof *result);
    for (uint32_t share = 0; share < stretch->poll->share_count; share++) {
        double weight = stretch->poll->shares[share]->weight;
        if (!(weight > 0))
            continue;
        total_weight += weight;
        load_share(stretch, share, next);
        for (size_t i = 0; i < stretch->count; i++)
            result[i] +=
                weight * (centre ? (next[i] - centre[i]) * (next[i] - centre[i]) : next[i]);
    }
    for (size_t i = 0; i < stretch->count; i++)
        result[i] /= total_weight;
}

/* The batch's variance is the mean of the shares' variances plus the variance of their means. The
 * running means hold the latter times momentum squared, and the running variance wants it times
 * momentum. */
static void pool_variances(const struct stretch *stretch, double *result) {
    const ValueRule *rule = stretch->lead->rule;
    struct stretch means = *stretch;
    means.lead = poll_find(stretch->poll, 0, rule->running_mean);
    double centre[STRETCH_ELEMENTS], spread[STRETCH_ELEMENTS];
    average(&means, NULL, centre);
    average(&means, centre, spread);
    average(stretch, NULL, result);
    for (size_t i = 0; i < stretch->count; i++)
        result[i] += spread[i] / rule->momentum;
}

static void merge_floats(const struct poll *poll, const Value *lead, char *merged) {
    size_t elements = lead_elements(lead);
    for (size_t first = 0; first < elements; first += STRETCH_ELEMENTS) {
        struct stretch stretch = {poll, lead, first, MIN(STRETCH_ELEMENTS, elements - first)};
        double result[STRETCH_ELEMENTS];
        if (lead_policy(lead) == POLICY_DELTA)
            add_changes(&stretch, result);
        else if (lead_policy(lead) == POLICY_BATCH_NORM)
            pool_variances(&stretch, result);
        else
            find_extremes(&stretch, result);
        store_floats(&stretch, result, merged);
    }
}

void policy_apply(const struct poll *poll, const Value *lead, void *merged) {
    enum policy policy = lead_policy(lead);
    if (policy == POLICY_FIRST)
        memcpy(merged, lead->data.data, lead->data.len);
    else if (!dtype_is_float(lead->rule->dtype))
        merge_integers(poll, lead, merged);
    else if (policy == POLICY_MEAN || policy == POLICY_SUM)
        fold_shares(poll, lead, merged);
    else
        merge_floats(poll, lead, merged);
}
