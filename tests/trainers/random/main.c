#include <inttypes.h>
#include <signal.h>
#include <unistd.h>

#include "common/io/lifeline.h"
#include "tests/support/reference_fold.h"
#include "tests/support/require.h"
#include "tests/trainers/random/random.h"

enum lie { NO_LIE, OTHER_VALUES, NO_GRADIENTS, OTHER_WEIGHT };
/* Long enough for a new order to be believed. */
enum { STEPS_OF_A_HABIT = 10, GAP_BYTE = 0x5a };

reknit *job;
static uint64_t seed;
static struct parameter parameters[MAX_PARAMETERS];
static size_t parameter_count;
/* State: the process id of the worker whose initial values the job took. */
static void *founder;
static void *scratch;
static char found[MAX_EXTENT_BYTES], wanted[MAX_EXTENT_BYTES];
static uint64_t first_update;

static uint64_t option(const char *key) {
    const char *text = reknit_setting(job, key);
    return text ? strtoull(text, NULL, 10) : 0;
}

static void write_values(void (*draw)(uint64_t, const reknit_tensor *, void *),
                         uint64_t values_seed, const reknit_tensor *tensor) {
    size_t bytes = extent_bytes(tensor);
    REQUIRE(bytes <= MAX_EXTENT_BYTES);
    draw(values_seed, tensor, memset(wanted, GAP_BYTE, bytes));
    memory_write(tensor->data, wanted, bytes);
}

/* ---- The model */

static uint64_t state_seed(int64_t founder_pid, uint64_t step, size_t index) {
    uint64_t owner = parameters[index].is_ignored ? getpid() : founder_pid;
    return seed_for(seed, STATE, owner, parameters[index].is_ignored ? 0 : step, index);
}

static void declare_parameter(uint64_t *random, size_t index) {
    struct parameter *parameter = &parameters[index];
    snprintf(parameter->name, sizeof parameter->name, "p%zu", index);
    parameter->tensor = draw_tensor(random, index == 0);
    parameter->tensor.data = memory_take(extent_bytes(&parameter->tensor));
    parameter->is_ignored = index && one_in(random, 12);
    write_values(draw_state_values, state_seed(getpid(), 0, index), &parameter->tensor);
    must(reknit_declare(job, parameter->name, REKNIT_PARAM, &parameter->tensor, &parameter->id));
    if (parameter->is_ignored)
        must(reknit_ignore(job, parameter->id));

    const struct parameter *earlier = &parameters[random_below(random, index + 1)];
    if (!one_in(random, 4) || !count_of(&earlier->tensor))
        return;
    char alias[NAME_BYTES];
    snprintf(alias, sizeof alias, "alias%zu", index);
    int id = -1;
    must(reknit_declare(job, alias, REKNIT_PARAM, &earlier->tensor, &id));
    REQUIRE(id == earlier->id);
}

static void declare_model(void) {
    uint64_t random = seed_for(seed, MODEL, 0, 0, 0);
    parameter_count = 1 + random_below(&random, MAX_PARAMETERS);
    for (size_t i = 0; i < parameter_count; i++)
        declare_parameter(&random, i);
    scratch = memory_take(MAX_EXTENT_BYTES);
    founder = memory_take(sizeof(int64_t));
    memory_write(founder, &(int64_t){getpid()}, sizeof(int64_t));
    must(reknit_declare(job, "founder", REKNIT_STATE,
                        &(reknit_tensor){.data = founder, .dtype = REKNIT_I64}, NULL));
    /* No work may be pending at the start. */
    memory_read(found, founder, sizeof(int64_t));
}

/* ---- What each share contributes */

/* The order and the unused set last for several steps in most jobs, and for one in the others. */
static uint64_t habit_of(uint64_t step) {
    return seed_for(seed, HABIT, 0, 0, 0) % 3 ? (step - 1) / STEPS_OF_A_HABIT : step;
}

/* Negative for a share that keeps the default. */
static double chosen_weight(uint64_t step, uint32_t share) {
    uint64_t random = seed_for(seed, WEIGHT, step, share, 0);
    if (step % 2 || one_in(&random, 4))
        return -1;
    return one_in(&random, 5) ? 0 : (double)(1 + random_below(&random, 1000)) / 7;
}

static double weight_of(const reknit_work *work, uint32_t share) {
    uint64_t samples = option("batch.size");
    uint64_t own = samples / work->shares + (share < samples % work->shares);
    double chosen = chosen_weight(work->step, share);
    return chosen < 0 ? (double)own / (double)divide_up(samples, work->shares) : chosen;
}

static bool is_used(uint64_t step, uint32_t share, size_t index) {
    uint64_t by_all = seed_for(seed, PRESENCE, habit_of(step), UINT64_MAX, index);
    uint64_t by_share = seed_for(seed, PRESENCE, habit_of(step), share, index);
    return by_all % 6 && (by_all % 6 > 2 || by_share % 2);
}

static uint64_t gradient_seed(uint64_t step, uint32_t share, size_t index) {
    return seed_for(seed, GRADIENT, step, share, index);
}

/* ---- Backward */

/* In the slot, in memory like it, or in memory with strides of its own. */
static void give(uint64_t *random, const struct parameter *parameter, uint64_t values_seed) {
    uint64_t way = parameter->is_ignored ? 0 : random_below(random, 3);
    reknit_tensor gradient = parameter->tensor;
    gradient.data = scratch;
    if (way == 0)
        draw_strides(random, &gradient);
    else
        gradient =
            reknit_view(job, parameter->id, way == 1 ? scratch : reknit_slot(job, parameter->id));
    write_values(draw_values, values_seed, &gradient);
    must(way ? reknit_gradient(job, parameter->id, gradient.data)
             : reknit_gradients(job, 1, &parameter->id, &gradient));
}

static void give_total(uint64_t *random, const reknit_work *work, size_t index, enum lie lie) {
    if (is_used(work->step, work->share, index) && lie != NO_GRADIENTS)
        give(random, &parameters[index],
             gradient_seed(work->step, work->share, index) + (lie == OTHER_VALUES));
    else
        must(reknit_gradient(job, parameters[index].id, NULL));
}

/* Returns, in `done`, those whose total is in already. The others may hold anything. */
static void run_early_passes(uint64_t *random, const reknit_work *work, bool *done, enum lie lie) {
    must(reknit_more_passes(job, true));
    for (size_t i = 0; i < parameter_count; i++) {
        give(random, &parameters[i], random_next(random));
        done[i] = !is_used(work->step, work->share, i) || one_in(random, 4);
        if (done[i])
            give_total(random, work, i, lie);
    }
    must(reknit_more_passes(job, false));
}

static void die_if_due(const reknit_work *work) {
    const char *ordinal = getenv(ENV_ORDINAL);
    bool is_chosen = first_update == 1 && ordinal && strcmp(ordinal, "0") == 0;
    if (is_chosen && work->step == option("custom.kill_step"))
        raise(SIGKILL);
}

/* How a share goes about it may change nothing, so that also depends on the generation. */
static void compute(const reknit_work *work) {
    uint64_t random = seed_for(seed, CONDUCT, work->step, work->share, work->generation);
    enum lie lie = work->share + 1 == work->shares ? option("custom.lie") : NO_LIE;
    if (chosen_weight(work->step, work->share) >= 0 || lie == OTHER_WEIGHT)
        must(reknit_weigh(job, weight_of(work, work->share) + (lie == OTHER_WEIGHT)));
    uint64_t rarely = 12 * (uint64_t)work->shares;
    bool done[MAX_PARAMETERS] = {0};
    if (one_in(&random, work->share ? 3 : 20))
        run_early_passes(&random, work, done, lie);

    size_t order[MAX_PARAMETERS];
    uint64_t order_random = seed_for(seed, ORDER, habit_of(work->step), work->share, 0);
    draw_order(&order_random, order, parameter_count);
    size_t late = one_in(&random, rarely) ? random_below(&random, parameter_count) : SIZE_MAX;
    size_t fails = one_in(&random, rarely) ? random_below(&random, parameter_count) : SIZE_MAX;
    for (size_t turn = 0; turn < parameter_count; turn++) {
        size_t index = order[turn];
        if (turn == parameter_count / 2)
            die_if_due(work);
        if (index == late || turn == fails)
            give(&random, &parameters[index], random_next(&random));
        else if (!done[index] && is_used(work->step, work->share, index))
            give_total(&random, work, index, lie);
        if (turn == fails) {
            must(reknit_abandon(job));
            return;
        }
    }
    if (late != SIZE_MAX)
        give_total(&random, work, late, lie);
}

/* ---- The checks */

static void complain(const reknit_work *work, size_t index, const char *what) {
    fprintf(stderr, "step %" PRIu64 ": %s %s\n", work->step, parameters[index].name, what);
    _Exit(EXIT_JOB_FAILED);
}

static double total_weight(const reknit_work *work, uint32_t first, uint32_t shares) {
    if (first >= work->shares || shares == 1)
        return first < work->shares ? weight_of(work, first) : 0;
    return total_weight(work, first, shares / 2) +
           total_weight(work, first + shares / 2, shares / 2);
}

/* Into `wanted`, laid out like `view`. False if the result is absent. */
static bool fold_by_definition(const reknit_work *work, size_t index, const reknit_tensor *view) {
    struct fold_input *inputs = allocate(work->shares, sizeof *inputs);
    size_t bytes = extent_bytes(view);
    char *gradients = allocate(work->shares, bytes);
    struct fold_task task = {
        .elements = count_of(view),
        .inputs = inputs,
        .outputs = (void *[]){wanted},
        .output_count = 1,
        .output_dtype = (enum dtype)view->dtype,
        .divisor = total_weight(work, 0, MAX_SHARES),
        .compress = view->dtype == REKNIT_F32 &&
                    strcmp(reknit_setting(job, "reducer.compression"), "bf16") == 0,
    };
    for (uint32_t share = 0; share < work->shares; share++) {
        if (!is_used(work->step, share, index) || weight_of(work, share) == 0)
            continue;
        draw_values(gradient_seed(work->step, share, index), view, gradients + share * bytes);
        inputs[task.input_count++] = (struct fold_input){
            gradients + share * bytes, task.output_dtype, share, weight_of(work, share)};
    }
    reference_fold(&task);
    free(gradients);
    free(inputs);
    return task.input_count;
}

static bool is_as_wanted(const reknit_tensor *tensor) {
    memory_read(found, tensor->data, extent_bytes(tensor));
    return memcmp(found, wanted, extent_bytes(tensor)) == 0;
}

static void check_result(const reknit_work *work, size_t index) {
    const struct parameter *parameter = &parameters[index];
    reknit_tensor result = reknit_view(job, parameter->id, reknit_result(job, parameter->id));
    bool is_present = !parameter->is_ignored && fold_by_definition(work, index, &result);
    if (is_present != (result.data != NULL))
        complain(work, index, is_present ? "has no result" : "has a result that no share gave");
    if (!is_present)
        return;
    size_t dense_bytes = count_of(&result) * dtype_bytes((enum dtype)result.dtype);
    if ((uintptr_t)result.data % TENSOR_ALIGNMENT || extent_bytes(&result) != dense_bytes)
        complain(work, index, "has a result that is misaligned or has gaps");
    if (!is_as_wanted(&result))
        complain(work, index, "has a result with other bits");
    /* So that a result which is never written cannot pass for a later one. */
    write_values(draw_values, 0, &result);
}

/* A joiner must have got every element, and no gap or ignored tensor may have been touched. */
static void advance_state(const reknit_work *work, size_t index, int64_t founder_pid) {
    const reknit_tensor *tensor = &parameters[index].tensor;
    memset(wanted, GAP_BYTE, extent_bytes(tensor));
    draw_state_values(state_seed(founder_pid, work->step - 1, index), tensor, wanted);
    if (!is_as_wanted(tensor))
        complain(work, index, "does not hold the job's state");
    write_values(draw_state_values, state_seed(founder_pid, work->step, index), tensor);
}

static void update(const reknit_work *work) {
    first_update = first_update ? first_update : work->step;
    int64_t founder_pid = 0;
    memory_read(&founder_pid, founder, sizeof founder_pid);
    for (size_t i = 0; i < parameter_count; i++) {
        check_result(work, i);
        advance_state(work, i, founder_pid);
    }
}

int main(void) {
    must(reknit_open(&job));
    seed = option("seed");
    memory_open(reknit_device(job));
    declare_model();
    must(reknit_start(job, 0));
    for (reknit_work work = {.what = REKNIT_WAIT}; work.what != REKNIT_DONE;) {
        must(reknit_next(job, memory_stream(), -1, &work));
        if (work.what == REKNIT_COMPUTE)
            compute(&work);
        if (work.what == REKNIT_UPDATE)
            update(&work);
    }
    reknit_close(job);
    memory_close();
    return EXIT_OK;
}
