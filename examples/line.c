#include <reknit.h>
#include <stdio.h>

enum { POINTS = 1000 };
static float line[2]; /* the slope and intercept to be fitted to points on y = 3x + 1 */

static float *compute(const reknit_work *work, float *gradient) {
    gradient[0] = gradient[1] = 0;
    for (size_t i = 0; i < work->sample_count; i++) {
        float x = (float)work->samples[i] / POINTS;
        float error = line[0] * x + line[1] - (3 * x + 1);
        gradient[0] += error * x / (float)work->sample_count;
        gradient[1] += error / (float)work->sample_count;
    }
    return gradient;
}

int main(void) {
    const reknit_tensor tensor = {.data = line, .dtype = REKNIT_F32, .ndim = 1, .shape = {2}};
    reknit *job;
    reknit_work work;
    int id;
    bool ok = !reknit_open(&job) && !reknit_declare(job, "line", REKNIT_PARAM, &tensor, &id) &&
              !reknit_start(job, POINTS);
    while (ok && (ok = !reknit_next(job, NULL, -1, &work)) && work.what != REKNIT_DONE) {
        if (work.what == REKNIT_COMPUTE) {
            ok = !reknit_gradient(job, id, compute(&work, reknit_slot(job, id)));
        } else if (work.what == REKNIT_UPDATE) {
            const float *gradient = reknit_result(job, id);
            line[0] -= gradient[0];
            line[1] -= gradient[1];
        } else if (work.what == REKNIT_EVALUATE) {
            ok = !reknit_summarize(job, "slope", line[0]);
        }
    }
    if (!ok)
        fprintf(stderr, "line: %s\n", reknit_error(job));
    reknit_close(job);
    return !ok;
}
