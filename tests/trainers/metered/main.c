/* A trainer to be watched. The metric that `custom.metric` names is logged in step 1 alone. */
#include <math.h>
#include <reknit.h>
#include <stdio.h>
#include <unistd.h>

enum { WEIGHTS = 4096, SHARE_US = 1000 };

static float weights[WEIGHTS];
static reknit *job;
static int parameter, loss, rare, broken;

static bool declare(void) {
    const reknit_tensor tensor = {
        .data = weights, .dtype = REKNIT_F32, .ndim = 1, .shape = {WEIGHTS}};
    const char *name = reknit_setting(job, "custom.metric");
    return !reknit_declare(job, "weights", REKNIT_PARAM, &tensor, &parameter) &&
           !reknit_declare_metric(job, "loss", &loss) &&
           !reknit_declare_metric(job, "broken", &broken) &&
           !reknit_declare_metric(job, name ? name : "rare", &rare);
}

static bool compute(const reknit_work *work) {
    usleep(SHARE_US);
    return !reknit_log(job, loss, 0.25) && !reknit_log(job, broken, NAN) &&
           (work->step > 1 || !reknit_log(job, rare, 7)) &&
           !reknit_gradient(job, parameter, weights);
}

int main(void) {
    reknit_work work;
    bool ok = !reknit_open(&job) && declare() && !reknit_start(job, 0);
    while (ok && (ok = !reknit_next(job, NULL, -1, &work)) && work.what != REKNIT_DONE)
        ok = work.what != REKNIT_COMPUTE || compute(&work);
    if (!ok)
        fprintf(stderr, "%s\n", reknit_error(job));
    reknit_close(job);
    return !ok;
}
