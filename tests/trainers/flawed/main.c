/* Fits a line with momentum, and has the flaw that its argument names:
 *
 *   none
 *   undeclared  its momentum is not declared, so a joiner starts without it
 *   remembers   a share that it is given again gets another gradient
 *   unseeded    from step 5 on, its gradients depend on the clock
 *   drifts      from step 5 on, the second worker's update is a little larger */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "common/io/lifeline.h"
#include "reknit.h"

enum { POINTS = 1000, FIRST_FLAWED_STEP = 5 };

static const char *flaw;
static float line[2], momentum[2];

static bool has_flaw(const char *name) {
    return strcmp(flaw, name) == 0;
}

static float noise(const reknit_work *work) {
    static uint64_t step, shares_seen;
    shares_seen = step == work->step ? shares_seen : 0;
    step = work->step;
    bool is_repeat = shares_seen >> work->share & 1;
    shares_seen |= UINT64_C(1) << work->share;

    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    if (has_flaw("unseeded") && step >= FIRST_FLAWED_STEP)
        return (float)(now.tv_nsec % 100000) * 1e-5F;
    return has_flaw("remembers") && is_repeat ? 1 : 0;
}

static void compute(const reknit_work *work, float *gradient) {
    gradient[0] = noise(work);
    gradient[1] = 0;
    for (size_t i = 0; i < work->sample_count; i++) {
        float x = (float)work->samples[i] / POINTS;
        float error = line[0] * x + line[1] - (3 * x + 1);
        gradient[0] += error * x / (float)work->sample_count;
        gradient[1] += error / (float)work->sample_count;
    }
}

static void update(const reknit_work *work, const float *gradient) {
    const char *ordinal = getenv(ENV_ORDINAL);
    bool drifts = has_flaw("drifts") && work->step >= FIRST_FLAWED_STEP && ordinal &&
                  strcmp(ordinal, "1") == 0;
    for (size_t i = 0; i < 2; i++) {
        momentum[i] = 0.9F * momentum[i] + gradient[i];
        line[i] -= (drifts ? 0.011F : 0.01F) * momentum[i];
    }
}

static reknit_status train(reknit *job) {
    int id = 0, unused_id = 0;
    reknit_tensor tensor = {.data = line, .dtype = REKNIT_F32, .ndim = 1, .shape = {2}};
    reknit_status status = reknit_declare(job, "line", REKNIT_PARAM, &tensor, &id);
    tensor.data = momentum;
    if (status == REKNIT_OK && !has_flaw("undeclared"))
        status = reknit_declare(job, "momentum", REKNIT_STATE, &tensor, &unused_id);
    if (status == REKNIT_OK)
        status = reknit_start(job, POINTS);

    reknit_work work;
    while (status == REKNIT_OK && (status = reknit_next(job, NULL, -1, &work)) == REKNIT_OK &&
           work.what != REKNIT_DONE) {
        if (work.what == REKNIT_COMPUTE) {
            compute(&work, reknit_slot(job, id));
            status = reknit_gradient(job, id, reknit_slot(job, id));
        } else if (work.what == REKNIT_UPDATE) {
            update(&work, reknit_result(job, id));
        } else if (work.what == REKNIT_EVALUATE) {
            status = reknit_summarize(job, "slope", line[0]);
        }
    }
    return status;
}

int main(int argc, char **argv) {
    flaw = argc > 1 ? argv[1] : "none";
    reknit *job = NULL;
    bool failed = reknit_open(&job) != REKNIT_OK || train(job) != REKNIT_OK;
    if (failed)
        fprintf(stderr, "flawed-trainer: %s\n", reknit_error(job));
    reknit_close(job);
    return failed;
}
