/* What a share gives follows from the step, the share's number and the committed state. So every
 * worker can work out what all the shares gave, and what the step's results must be. */
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/support/random.h"
#include "tests/support/reference_fold.h"
#include "tests/trainers/probe/probe.h"

enum { MOST_ELEMENTS = 131, MOST_SHARES = 64 };

enum {
    F32,
    F64,
    F16,
    BF16,
    PARAMETERS,
    FIRST = PARAMETERS,
    MEAN,
    FIRST_COMMITTED, /* copies of the two buffers, as the last update saw them */
    MEAN_COMMITTED,
    SPARE,
    TRACE,
    TENSORS,
    METRIC = TENSORS /* in `draw`, beside the tensors */
};

/* Room for a tensor of any float type. */
struct values {
    double room[MOST_ELEMENTS];
};

static struct tensor {
    const char *name;
    reknit_kind kind;
    enum dtype dtype;
    size_t elements;
    int id;
    struct values values;
} tensors[TENSORS] = {
    [F32] = {.name = "f32", REKNIT_PARAM, DTYPE_F32, MOST_ELEMENTS},
    [F64] = {.name = "f64", REKNIT_PARAM, DTYPE_F64, 19},
    [F16] = {.name = "f16", REKNIT_PARAM, DTYPE_F16, 37},
    [BF16] = {.name = "bf16", REKNIT_PARAM, DTYPE_BF16, 35},
    [FIRST] = {.name = "stats.first", REKNIT_BUFFER, DTYPE_F32, 3},
    [MEAN] = {.name = "stats.mean", REKNIT_BUFFER, DTYPE_F32, 5},
    [FIRST_COMMITTED] = {.name = "committed.first", REKNIT_STATE, DTYPE_F32, 3},
    [MEAN_COMMITTED] = {.name = "committed.mean", REKNIT_STATE, DTYPE_F32, 5},
    [SPARE] = {.name = "spare", REKNIT_STATE, DTYPE_F32, 4},
    [TRACE] = {.name = "trace", REKNIT_STATE, DTYPE_F64, 2},
};

static int known_metric, drawn_metric;
static bool batches_are_full, lying;

/* ---- What each share gives */

enum question { VALUE, IS_GIVEN, WEIGHT };

static uint64_t draw(enum question question, uint64_t step, uint32_t share, size_t tensor) {
    uint64_t state = ((step * MOST_SHARES + share) * (TENSORS + 1) + tensor) * 3 + question;
    return random_next(&state);
}

static double noise(uint64_t *state) {
    return (double)(random_next(state) >> 11) * 0x1p-52 - 1;
}

/* Now and then a whole step leaves a tensor out. */
static bool is_given(uint64_t step, uint32_t share, size_t tensor) {
    return (step + tensor) % 11 != 0 && draw(IS_GIVEN, step, share, tensor) % 4 != 0;
}

static bool has_default_weights(uint64_t step) {
    return batches_are_full && step % 2 == 0;
}

/* Some steps have only weights of 0. */
static double weight_of(uint64_t step, uint32_t share, uint32_t shares) {
    if (!has_default_weights(step))
        return step % 13 == 0 ? 0 : (double)(draw(WEIGHT, step, share, 0) % 7) / 3;
    uint64_t batch = option("batch.size");
    uint64_t samples = batch / shares + (share < batch % shares);
    uint64_t largest = (batch + shares - 1) / shares;
    return (double)samples / (double)largest;
}

/* A parameter's gradient or a buffer's new value. */
static void make_values(uint64_t step, uint32_t share, size_t index, void *made) {
    const struct tensor *tensor = &tensors[index];
    const struct tensor *base = index < PARAMETERS ? tensor : tensor + FIRST_COMMITTED - FIRST;
    uint64_t state = draw(VALUE, step, share, index);
    for (size_t i = 0; i < tensor->elements; i++)
        reference_store(made, i, tensor->dtype,
                        reference_load(&base->values, i, base->dtype) / 4 + noise(&state));
}

static double known_value(uint64_t step, uint32_t share) {
    return noise(&(uint64_t){draw(VALUE, step, share, METRIC)});
}

static bool same_values(const struct tensor *tensor, const void *a, const void *b) {
    return memcmp(a, b, tensor->elements * dtype_bytes(tensor->dtype)) == 0;
}

/* ---- Declaring */

/* Untouched memory, so that it can stand for a model that is larger than the machine. */
static void declare_ballast(uint64_t bytes) {
    void *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    EXPECT(data != MAP_FAILED);
    reknit_tensor view = {
        .data = data, .dtype = REKNIT_F32, .ndim = 1, .shape = {(int64_t)(bytes / sizeof(float))}};
    EXPECT(reknit_declare(job, "ballast", REKNIT_PARAM, &view, NULL) == REKNIT_OK);
}

void model_declare(uint64_t dataset_size) {
    EXPECT(option("batch.shares") <= MOST_SHARES);
    batches_are_full = dataset_size % option("batch.size") == 0;
    uint64_t state = option("custom.unseeded") ? (uint64_t)getpid() : option("seed");
    for (struct tensor *tensor = tensors; tensor < tensors + TENSORS; tensor++) {
        for (size_t i = 0; tensor->kind == REKNIT_PARAM && i < tensor->elements; i++)
            reference_store(&tensor->values, i, tensor->dtype, noise(&state));
        reknit_tensor view = {.data = &tensor->values,
                              .dtype = (reknit_dtype)tensor->dtype,
                              .ndim = 1,
                              .shape = {(int64_t)tensor->elements}};
        bool is_frozen = tensor == &tensors[F32] && option("custom.frozen");
        reknit_kind kind = is_frozen ? REKNIT_STATE : tensor->kind;
        EXPECT(reknit_declare(job, tensor->name, kind, &view, &tensor->id) == REKNIT_OK);
    }
    if (option("custom.ballast_bytes"))
        declare_ballast(option("custom.ballast_bytes"));
    EXPECT(reknit_declare_metric(job, "known", &known_metric) == REKNIT_OK);
    EXPECT(reknit_declare_metric(job, "drawn", &drawn_metric) == REKNIT_OK);
}

/* ---- A share */

static void give_gradient(const reknit_work *work, size_t index) {
    if (!is_given(work->step, work->share, index))
        return;
    struct values copied;
    void *slot = reknit_slot(job, tensors[index].id);
    EXPECT(slot && (uintptr_t)slot % 64 == 0);
    void *gradient = (work->step / 2 + work->share + index) % 2 ? slot : &copied;
    make_values(work->step, work->share, index, gradient);
    if (lying)
        reference_store(gradient, 0, tensors[index].dtype, 100);
    EXPECT(reknit_gradient(job, tensors[index].id, gradient) == REKNIT_OK);
}

bool model_request_missing_slot(void) {
    if (reknit_bucket(job, tensors[F32].id) >= 0)
        return false;
    EXPECT(reknit_unfreeze(job, 1, &tensors[F64].id) == REKNIT_INVALID);
    EXPECT(reknit_unfreeze(job, 1, &tensors[FIRST].id) == REKNIT_INVALID);
    EXPECT(reknit_unfreeze(job, 1, &(int){-1}) == REKNIT_INVALID);
    EXPECT(reknit_unfreeze(job, 1, &tensors[F32].id) == REKNIT_OK);
    return true;
}

void model_begin_share(const reknit_work *work) {
    if (!has_default_weights(work->step))
        EXPECT(reknit_weigh(job, weight_of(work->step, work->share, work->shares)) == REKNIT_OK);
    for (size_t index = FIRST; index <= MEAN; index++) {
        struct tensor *buffer = &tensors[index];
        EXPECT(same_values(buffer, &buffer->values, &buffer[FIRST_COMMITTED - FIRST].values));
        if (is_given(work->step, work->share, index))
            make_values(work->step, work->share, index, &buffer->values);
    }
    give_gradient(work, BF16);
    give_gradient(work, F16);
}

void model_finish_share(const reknit_work *work) {
    give_gradient(work, F64);
    give_gradient(work, F32);
    if (is_given(work->step, work->share, METRIC))
        EXPECT(reknit_log(job, known_metric, known_value(work->step, work->share)) == REKNIT_OK);
    /* The share's seed and samples reach the digest through this metric. */
    uint64_t state = work->seed;
    for (size_t i = 0; i < work->sample_count; i++)
        state = random_next(&state) ^ work->samples[i];
    EXPECT(reknit_log(job, drawn_metric, noise(&state)) == REKNIT_OK);
}

/* ---- The update */

/* One fold of the reference, as its inputs are gathered. */
struct poll {
    struct values given[MOST_SHARES], result;
    struct fold_input inputs[MOST_SHARES];
    size_t count;
    double weight;
};

/* Where the share's values go. A share of weight 0 is not counted. */
static void *poll_add(struct poll *poll, const reknit_work *work, uint32_t share,
                      enum dtype dtype) {
    double weight = weight_of(work->step, share, work->shares);
    void *given = &poll->given[share];
    if (weight > 0)
        poll->inputs[poll->count++] = (struct fold_input){given, dtype, share, weight};
    poll->weight += weight;
    return given;
}

static void poll_fold(struct poll *poll, enum dtype dtype, size_t elements, bool compress) {
    reference_fold(&(struct fold_task){.elements = elements,
                                       .inputs = poll->inputs,
                                       .input_count = poll->count,
                                       .outputs = (void *[]){&poll->result},
                                       .output_count = 1,
                                       .output_dtype = dtype,
                                       .divisor = poll->weight,
                                       .compress = compress});
}

static struct poll *poll_begin(void) {
    static struct poll poll;
    poll.count = 0;
    poll.weight = 0;
    return &poll;
}

/* Along the tree, as the gradients are summed. */
static double total_weight(const reknit_work *work, uint32_t first, uint32_t count) {
    if (first >= work->shares)
        return 0;
    if (count == 1)
        return weight_of(work->step, first, work->shares);
    return total_weight(work, first, count / 2) + total_weight(work, first + count / 2, count / 2);
}

static void update_parameter(const reknit_work *work, size_t index) {
    struct tensor *tensor = &tensors[index];
    struct poll *poll = poll_begin();
    for (uint32_t share = 0; share < work->shares; share++)
        if (is_given(work->step, share, index))
            make_values(work->step, share, index, poll_add(poll, work, share, tensor->dtype));
    poll->weight = total_weight(work, 0, MOST_SHARES);

    const void *result = reknit_result(job, tensor->id);
    EXPECT((result != NULL) == (poll->count > 0));
    if (!result)
        return;
    bool compress = tensor->dtype == DTYPE_F32 &&
                    strcmp(reknit_setting(job, "reducer.compression"), "bf16") == 0;
    poll_fold(poll, tensor->dtype, tensor->elements, compress);
    EXPECT(same_values(tensor, result, &poll->result));
    for (size_t i = 0; i < tensor->elements; i++)
        reference_store(&tensor->values, i, tensor->dtype,
                        reference_load(&tensor->values, i, tensor->dtype) -
                            reference_load(result, i, tensor->dtype) / 16);
}

static void update_buffer(const reknit_work *work, size_t index, bool averaged) {
    struct tensor *buffer = &tensors[index];
    struct values *committed = &buffer[FIRST_COMMITTED - FIRST].values;
    struct poll *poll = poll_begin();
    bool changed = false;
    for (uint32_t share = 0; share < (averaged ? work->shares : 1); share++) {
        struct values *given = poll_add(poll, work, share, buffer->dtype);
        *given = *committed;
        if (is_given(work->step, share, index)) {
            make_values(work->step, share, index, given);
            changed |= weight_of(work->step, share, work->shares) > 0;
        }
    }
    poll_fold(poll, buffer->dtype, buffer->elements, false);
    const struct values *mean = changed && poll->count ? &poll->result : committed;
    EXPECT(same_values(buffer, &buffer->values, averaged ? mean : &poll->given[0]));
    *committed = buffer->values;
}

static void check_metric(const reknit_work *work) {
    struct poll *poll = poll_begin();
    for (uint32_t share = 0; share < work->shares; share++)
        if (is_given(work->step, share, METRIC))
            *(double *)poll_add(poll, work, share, DTYPE_F64) = known_value(work->step, share);
    poll_fold(poll, DTYPE_F64, 1, false);
    double metric = reknit_metric(job, known_metric);
    EXPECT(poll->count ? metric == poll->result.room[0] : isnan(metric));
}

void model_update(const reknit_work *work) {
    double *updates = &tensors[TRACE].values.room[0];
    double *drawn_total = &tensors[TRACE].values.room[1];
    *updates += 1;
    EXPECT(*updates == (double)work->step);

    for (size_t index = 0; index < PARAMETERS; index++)
        update_parameter(work, index);
    update_buffer(work, FIRST, false);
    update_buffer(work, MEAN, strstr(reknit_setting(job, "buffers"), "mean") != NULL);
    check_metric(work);
    if (!isnan(reknit_metric(job, drawn_metric)))
        *drawn_total += reknit_metric(job, drawn_metric) * (double)(1 + option("custom.boost"));
}

void model_set_parameter_nan(void) {
    reference_store(&tensors[F32].values, MOST_ELEMENTS - 1, DTYPE_F32, NAN);
}

void model_set_parameter_infinite(void) {
    reference_store(&tensors[F32].values, MOST_ELEMENTS - 1, DTYPE_F32, -INFINITY);
}

void model_set_state_nan(void) {
    reference_store(&tensors[SPARE].values, 0, DTYPE_F32, NAN);
}

void model_flip_bit(void) {
    *(unsigned char *)&tensors[SPARE].values ^= 1;
}

void model_lie(void) {
    lying = true;
}
