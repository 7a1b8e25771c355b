/* Every gradient depends on the whole state, so one wrong bit anywhere spreads to everything. */
#include <inttypes.h>
#include <math.h>
#include <stddef.h>
#include <string.h>
#include <xxhash.h>

#include "common/model/deal.h"
#include "tests/sim/sim.h"
#include "tests/support/reference_fold.h"

static const struct field {
    const char *name;
    size_t offset;
    uint64_t elements;
    enum dtype dtype;
} fields[] = {
    {"wide", offsetof(struct toy, wide), WIDE_ELEMENTS, DTYPE_F32},
    {"half", offsetof(struct toy, half), HALF_ELEMENTS, DTYPE_BF16},
    {"precise", offsetof(struct toy, precise), 1, DTYPE_F64},
    {"rare", offsetof(struct toy, rare), 2, DTYPE_F32},
    {"mean", offsetof(struct toy, mean), 2, DTYPE_F32},
    {"count", offsetof(struct toy, count), 1, DTYPE_I64},
    {"seen", offsetof(struct toy, seen), 1, DTYPE_I64},
};

static size_t field_count(void) {
    return world.has_values ? COUNT_OF(fields) : PARAMETER_COUNT;
}

static size_t field_bytes(const struct field *field) {
    return field->elements * dtype_bytes(field->dtype);
}

struct toy toy_initial(bool other_variant) {
    return (struct toy){.wide = {other_variant}};
}

/* In some jobs the first two parameters are declared frozen, and the trainer unfreezes them. */
static reknit_kind get_field_kind(size_t index) {
    if (index < 2 && world.seed % 5 == 2 && !world.script.is_per_worker)
        return REKNIT_STATE;
    return index < PARAMETER_COUNT ? REKNIT_PARAM : REKNIT_BUFFER;
}

void toy_declare(reknit *job, struct toy *toy) {
    for (size_t i = 0; i < field_count(); i++)
        reknit_declare(job, fields[i].name, get_field_kind(i),
                       &(reknit_tensor){(char *)toy + fields[i].offset,
                                        (reknit_dtype)fields[i].dtype,
                                        1,
                                        {(int64_t)fields[i].elements},
                                        {0}},
                       NULL);
    if (world.has_values)
        reknit_declare_metric(job, "loss", NULL);
}

double toy_weight(uint64_t seed) {
    return (const double[]){1, 1, 1, 0.3, 7, 0}[seed % 6];
}

static float noise(uint64_t *state) {
    return (float)(int32_t)random_next(state) / 1e9F;
}

bool toy_gradient(const struct toy *toy, uint64_t seed, int parameter, void *gradient) {
    const struct field *field = &fields[parameter];
    uint64_t state = XXH3_64bits_withSeed(toy, sizeof *toy, seed + parameter);
    if (random_below(&state, 8) < (field->offset == offsetof(struct toy, rare) ? 6 : 1))
        return false;
    for (size_t i = 0; i < field->elements; i++)
        reference_store(gradient, i, field->dtype, noise(&state));
    return true;
}

double toy_forward(struct toy *toy, uint64_t seed) {
    if (seed % 3)
        toy->mean[0] += noise(&seed);
    toy->count += (int64_t)(seed % 4);
    toy->seen += (int64_t)(seed % 5);
    return noise(&seed);
}

void toy_backward(struct toy *toy, uint64_t seed) {
    toy->seen += world.has_values && seed % 64 == 0;
}

void toy_update(struct toy *toy, int parameter, const void *gradient) {
    uint8_t *bytes = (uint8_t *)toy + fields[parameter].offset;
    bool is_wide = bytes == (uint8_t *)toy->wide;
    if (!gradient || (is_wide && isnan(toy->wide[0])))
        return;
    size_t element_bytes = dtype_bytes(fields[parameter].dtype);
    for (size_t i = 0; i < field_bytes(&fields[parameter]); i++) {
        bytes[i] += ((const uint8_t *)gradient)[i] + 1;
        if ((i + 1) % element_bytes == 0)
            bytes[i] &= ~0x40; /* the exponent's top bit, so that the element is finite */
    }
    if (is_wide && world.turns_non_finite && bytes[0] % 4 == 0)
        memcpy(bytes, &(uint32_t){TOY_NAN_BITS}, sizeof(uint32_t));
}

static bool has_momentum(uint64_t step) {
    return world.script.features & REKNIT_EXTRAS && step >= 2;
}

void toy_end_update(struct toy *toy, uint64_t step) {
    if (has_momentum(step))
        toy->momentum = XXH3_64bits(toy, sizeof *toy) | 1;
}

double toy_named_metric(uint64_t seed) {
    return world.script.features & REKNIT_NAMED_METRICS && seed % 5 < 3 ? noise(&seed) : NAN;
}

uint64_t toy_own_seed(uint64_t worker, uint64_t step) {
    return XXH3_64bits_withSeed(&worker, sizeof worker, step);
}

/* ---- The oracle */

static struct outcome {
    struct stamp stamp;
    struct toy variants[2];
    double named_metric;
} outcomes[MAX_SIM_COMMITS + 1];
static size_t outcome_count;

static struct schedule job_schedule;
static struct {
    uint64_t generation;
    uint32_t shares;
    uint64_t workers[MAX_SHARES]; /* by share, in per_worker mode: ids, or fixed ranks */
} group;

static uint64_t seed_of_share(uint64_t step, uint32_t share) {
    return world.script.is_per_worker ? toy_own_seed(group.workers[share], step)
                                      : schedule_seed(&job_schedule, step, share);
}

static double tree_weight(const double *weights, uint32_t count) {
    if (count == 1)
        return weights[0];
    uint32_t left = 1U << (31 - __builtin_clz(count - 1));
    return tree_weight(weights, left) + tree_weight(weights + left, count - left);
}

struct share {
    uint64_t seed;
    struct toy after_forward, gradient;
};

static void merge_buffers(struct toy *toy, const struct share *shares, const double *weights,
                          uint32_t count) {
    static struct fold_input inputs[MAX_SHARES];
    struct fold_task mean = {
        .elements = 2, .inputs = inputs, .outputs = (void *[]){toy->mean}, .output_count = 1};
    bool changed = false;
    int64_t seen_before = toy->seen;
    for (uint32_t i = 0; i < count; i++) {
        struct toy after_backward = shares[i].after_forward;
        toy_backward(&after_backward, shares[i].seed);
        toy->seen += after_backward.seen - seen_before;
        changed |= weights[i] > 0 && shares[i].after_forward.mean[0] != toy->mean[0];
        mean.divisor += weights[i];
        if (weights[i] > 0)
            inputs[mean.input_count++] =
                (struct fold_input){shares[i].after_forward.mean, DTYPE_F32, i, weights[i]};
    }
    if (changed)
        reference_fold(&mean);
    toy->count = shares[0].after_forward.count;
}

static struct toy take_step(struct toy toy, uint64_t step) {
    static struct share shares[MAX_SHARES];
    static struct fold_input inputs[MAX_SHARES];
    static double weights[MAX_SHARES];
    for (uint32_t i = 0; i < group.shares; i++) {
        shares[i] = (struct share){.seed = seed_of_share(step, i), .after_forward = toy};
        weights[i] = toy_weight(shares[i].seed);
        if (world.has_values)
            toy_forward(&shares[i].after_forward, shares[i].seed);
    }
    for (int parameter = 0; parameter < PARAMETER_COUNT; parameter++) {
        const struct field *field = &fields[parameter];
        struct toy result = {0};
        struct fold_task task = {.elements = field->elements,
                                 .inputs = inputs,
                                 .outputs = (void *[]){&result},
                                 .output_count = 1,
                                 .output_dtype = field->dtype,
                                 .divisor = tree_weight(weights, group.shares),
                                 .compress = field->dtype == DTYPE_F32 &&
                                             world.settings.reducer.compression};
        for (uint32_t i = 0; i < group.shares; i++)
            if (weights[i] > 0 && toy_gradient(&shares[i].after_forward, shares[i].seed, parameter,
                                               &shares[i].gradient))
                inputs[task.input_count++] =
                    (struct fold_input){&shares[i].gradient, field->dtype, i, weights[i]};
        reference_fold(&task);
        toy_update(&toy, parameter, task.input_count ? &result : NULL);
    }
    merge_buffers(&toy, shares, weights, group.shares);
    toy_end_update(&toy, step);
    return toy;
}

static double average_named_metric(uint64_t step) {
    double sum = 0, total_weight = 0, unweighted_sum = 0, share_count = 0;
    for (uint32_t i = 0; i < group.shares; i++) {
        uint64_t seed = seed_of_share(step, i);
        if (!isnan(toy_named_metric(seed))) {
            sum += toy_weight(seed) * toy_named_metric(seed);
            total_weight += toy_weight(seed);
            unweighted_sum += toy_named_metric(seed);
            share_count++;
        }
    }
    if (total_weight > 0)
        return sum / total_weight;
    return share_count > 0 ? unweighted_sum / share_count : NAN;
}

void oracle_prepare(void) {
    struct error error;
    if (!schedule_init(&job_schedule, &world.settings, 0, &error))
        violation("%s", error.text);
    group.generation = 0;
    group.shares = job_schedule.shares;
    outcomes[0] = (struct outcome){.variants = {toy_initial(false), toy_initial(true)}};
    outcome_count = 1;
}

void oracle_note_plan(const Message *message) {
    if (!world.script.is_per_worker || group.generation == message->generation)
        return;
    const Plan *plan = message->plan;
    struct deal *deal = deal_new(plan, ONE_SHARE_EACH);
    group.generation = message->generation;
    group.shares = 0;
    for (size_t i = 0; i < plan->n_hosts; i++)
        for (size_t j = 0; j < plan->hosts[i]->n_members; j++, group.shares++)
            group.workers[hand_share(&deal->workers[group.shares], 0)] =
                world.script.has_fixed_ranks ? group.shares : plan->hosts[i]->members[j]->id;
    deal_free(deal);
}

static const struct outcome *outcome_of(struct stamp stamp) {
    for (size_t i = outcome_count; i-- > 0;)
        if (stamp_equal(outcomes[i].stamp, stamp))
            return &outcomes[i];
    violation("step %" PRIu64 " was applied with no commit line", stamp.step);
}

void oracle_note_commit(struct stamp from, struct stamp to) {
    struct outcome outcome = {.stamp = to, .named_metric = average_named_metric(to.step)};
    for (int variant = 0; variant <= world.unseeded; variant++)
        outcome.variants[variant] = take_step(outcome_of(from)->variants[variant], to.step);
    outcomes[outcome_count++] = outcome;
}

void oracle_check_named_metric(double value, struct stamp stamp) {
    double expected = outcome_of(stamp)->named_metric;
    if (value != expected && !(isnan(value) && isnan(expected)))
        violation("the named metric of step %" PRIu64 " is %g, not %g", stamp.step, value,
                  expected);
}

static bool equals(const struct toy *a, const struct toy *b) {
    return memcmp((const char *)a, (const char *)b, sizeof *a) == 0;
}

void oracle_check(const struct toy *toy, struct stamp stamp, const char *who) {
    const struct toy *expected = outcome_of(stamp)->variants;
    if (stamp.step > world.settings.steps ||
        (!equals(toy, &expected[0]) && !(world.unseeded && equals(toy, &expected[1]))))
        violation("at %s, the state after step %" PRIu64 " has the wrong bits", who, stamp.step);
}

void oracle_check_image(const struct block *image, const struct image_label *label) {
    static const struct field momentum = {"momentum", offsetof(struct toy, momentum), 1, DTYPE_U64};
    const struct field *held[COUNT_OF(fields) + 1];
    Tensor tensors[COUNT_OF(held)];
    Tensor *pointers[COUNT_OF(held)];
    size_t count = field_count() + has_momentum(label->stamp.step);
    for (size_t i = 0; i < count; i++) {
        held[i] = i < field_count() ? &fields[i] : &momentum;
        tensors[i] =
            *PART(Tensor, tensor, .name = (char *)held[i]->name, .dtype = held[i]->dtype,
                  .kind = KIND__STATE, .n_shape = 1, .shape = (uint64_t *)&held[i]->elements);
        pointers[i] = &tensors[i];
    }
    uint64_t offsets[COUNT_OF(held)];
    struct image_label found;
    struct error error = {"its label is not the one adopted"};
    if (!image_locate(image->data, image->bytes,
                      PART(Model, model, .tensors = pointers, .n_tensors = count), &found, offsets,
                      &error) ||
        !stamp_equal(found.stamp, label->stamp) || strcmp(found.digest, label->digest) != 0)
        violation("a bad checkpoint was put in place: %s", error.text);
    struct toy toy = {0};
    for (size_t i = 0; i < count; i++)
        memcpy((char *)&toy + held[i]->offset, image->data + offsets[i], field_bytes(held[i]));
    oracle_check(&toy, label->stamp, "a checkpoint");
}
