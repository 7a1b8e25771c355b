/* The trainer of bench/buckets.py. Its gradients lie in their slots already, so a step costs only
 * the library's calls, the reduction, and a backward pass that is simulated by sleeping.
 *
 *   custom.tensors, custom.elements  how many f32 parameters, and the size of each
 *   custom.used_one_in               only every so-manyth has a gradient
 *   custom.backward_us               spread evenly before the gradients
 *   custom.order                     one of `order_names`
 *
 * A worker that finds a wrong result exits with status 1. */
#include <math.h>
#include <reknit.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "common/base/basics.h"
#include "common/base/error.h"
#include "common/io/clock.h"

/* Backward goes against the declared order (best), or with it. The worst order is then `rebuilt`,
 * or `held`: step 1 spends the one rebuild that needs no proof on a layout as bad as the first. */
enum order { BEST, REBUILT, HELD };
static const char *const order_names[] = {"best", "rebuilt", "held"};

/* A prime, so that no chunk looks like its neighbour; small, so that every sum is exact. */
enum { PATTERN_PERIOD = 4093 };

static reknit *job;
static size_t tensors, elements, used_one_in;
static uint64_t backward_ns;
static enum order order;

static void require(bool holds, const char *complaint) {
    if (holds)
        return;
    fprintf(stderr, "%s\n", complaint);
    _Exit(EXIT_JOB_FAILED);
}

static void must(reknit_status status) {
    if (status != REKNIT_OK)
        require(false, reknit_error(job));
}

static float pattern(size_t tensor, size_t element) {
    return (float)((tensor * elements + element) % PATTERN_PERIOD);
}

/* In every other step the last two change places, so that no new order lasts. */
static size_t tensor_at(size_t turn, uint64_t step) {
    if (order == BEST)
        return tensors - 1 - turn;
    if (order == HELD && step == 1)
        return tensors - 1 - (turn < 2 ? 1 - turn : turn);
    return step % 2 == 0 && turn + 2 >= tensors ? 2 * tensors - 3 - turn : turn;
}

static void sleep_until(uint64_t time_ns) {
    const struct timespec time = {(time_t)(time_ns / 1000000000), (long)(time_ns % 1000000000)};
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL);
}

/* With one share a worker, slots move only in a swap. */
static void compute(const reknit_work *work) {
    static uint64_t filled_generation;
    uint64_t began_ns = clock_ns();
    for (size_t turn = 0; turn < tensors; turn++) {
        size_t tensor = tensor_at(turn, work->step);
        if (tensor % used_one_in)
            continue;
        if (backward_ns)
            sleep_until(began_ns + backward_ns * (turn + 1) / tensors);
        float *slot = reknit_slot(job, (int)tensor);
        for (size_t i = 0; filled_generation != work->generation && i < elements; i++)
            slot[i] = pattern(tensor, i) + (float)work->share;
        must(reknit_gradient(job, (int)tensor, slot));
    }
    filled_generation = work->generation;
}

/* Every step has the same result, so the last but one is spoiled before the last is checked. */
static void update(const reknit_work *work) {
    for (size_t tensor = 0; tensor < tensors; tensor++) {
        float *result = reknit_result(job, (int)tensor);
        require(!result == (tensor % used_one_in != 0), "a result is missing, or should be");
        for (size_t i = 0; result && work->step + 1 >= work->steps && i < elements; i++) {
            require(result[i] == pattern(tensor, i) + (float)(work->shares - 1) / 2, "a wrong sum");
            result[i] = NAN;
        }
    }
}

static void read_settings(void) {
    tensors = (size_t)reknit_number(job, "custom.tensors");
    elements = (size_t)reknit_number(job, "custom.elements");
    used_one_in = (size_t)reknit_number(job, "custom.used_one_in");
    backward_ns = 1000 * (uint64_t)reknit_number(job, "custom.backward_us");
    while (strcmp(reknit_setting(job, "custom.order"), order_names[order]) != 0)
        require(++order < COUNT_OF(order_names), "custom.order is unknown");
}

int main(void) {
    must(reknit_open(&job));
    read_settings();
    float *parameters = calloc(tensors * elements, sizeof *parameters);
    require(parameters, "there is no room for the parameters");
    for (size_t i = 0; i < tensors; i++) {
        char name[NAME_BYTES];
        snprintf(name, sizeof name, "p%zu", i);
        reknit_tensor tensor = {parameters + i * elements, REKNIT_F32, 1, {(int64_t)elements}, {0}};
        must(reknit_declare(job, name, REKNIT_PARAM, &tensor, NULL));
    }
    must(reknit_start(job, 0));
    for (reknit_work work = {.what = REKNIT_WAIT}; work.what != REKNIT_DONE;) {
        must(reknit_next(job, NULL, -1, &work));
        if (work.what == REKNIT_COMPUTE)
            compute(&work);
        if (work.what == REKNIT_UPDATE)
            update(&work);
    }
    reknit_close(job);
    free(parameters);
    return EXIT_OK;
}
