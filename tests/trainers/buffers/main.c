/* A trainer that is nothing but buffers, which every share changes in its own way. After each
 * commit it appends them to custom.folder/states, for test_buffers.py to work out again.
 *
 * custom.hold        In this step the last share stops halfway through backward, once, with its
 *                    process id in custom.folder/held. It goes on when that file is removed.
 * custom.backward    From this step on, odd shares change delta.i again in backward.
 * custom.ballast     Bytes of one more buffer, max.ballast, of which each share raises one. */
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/basics.h"
#include "reknit.h"

enum { ELEMENTS = 3, SAMPLES = 26, PAUSE_US = 1000 };

static const char *const NAMES[] = {
    "first.f",  "mean.f",          "sum.f",          "sum.i",
    "delta.f",  "delta.i",         "min.f",          "max.i",
    "every.f",  "late.f",          "idle.f",         "plugin.f",
    "plugin.i", "bn.running_mean", "bn.running_var", "bn.num_batches_tracked"};
enum { MEAN = 1, COUNTER = 5, IDLE = 10, BUFFERS = COUNT_OF(NAMES) };

union cell {
    double real;
    int64_t whole;
};

static reknit *job;
static union cell memory[BUFFERS + 1][ELEMENTS], *buffers[BUFFERS], *spare = memory[BUFFERS];
static int ids[BUFFERS], parameter_ids[2], loss_id;
static float parameters[2];
static int64_t shares_computed; /* local.i */
static uint8_t *ballast;
static char states_path[PATH_MAX], held_path[PATH_MAX];

static void check(reknit_status status) {
    if (status != REKNIT_OK) {
        fprintf(stderr, "%s\n", reknit_error(job));
        reknit_close(job);
        exit(status == REKNIT_FAILED ? 1 : 2);
    }
}

static uint64_t custom(const char *key) {
    const char *text = reknit_setting(job, key);
    return text ? strtoull(text, NULL, 10) : 0;
}

static bool is_whole(size_t buffer) {
    return strstr(NAMES[buffer], ".i") || strstr(NAMES[buffer], "num_");
}

static int declare(const char *name, reknit_kind kind, void *data, reknit_dtype dtype,
                   int64_t elements) {
    int id;
    const reknit_tensor tensor = {.data = data, .dtype = dtype, .ndim = 1, .shape = {elements}};
    check(reknit_declare(job, name, kind, &tensor, &id));
    return id;
}

static void declare_model(void) {
    parameter_ids[0] = declare("near", REKNIT_PARAM, &parameters[0], REKNIT_F32, 1);
    parameter_ids[1] = declare("far", REKNIT_PARAM, &parameters[1], REKNIT_F32, 1);
    for (size_t i = 0; i < BUFFERS; i++) {
        buffers[i] = memory[i];
        for (size_t j = 0; j < ELEMENTS && !is_whole(i); j++)
            buffers[i][j].real = 0.1;
        ids[i] = declare(NAMES[i], REKNIT_BUFFER, buffers[i], is_whole(i) ? REKNIT_I64 : REKNIT_F64,
                         ELEMENTS);
    }
    declare("local.i", REKNIT_BUFFER, &shares_computed, REKNIT_I64, 1);
    ballast = calloc(custom("custom.ballast") + 1, 1);
    declare("max.ballast", REKNIT_BUFFER, ballast, REKNIT_U8, (int64_t)custom("custom.ballast"));
    check(reknit_declare_metric(job, "loss", &loss_id));
}

/* As a layer that assigns a new tensor to its buffer. What it leaves behind is spoiled. */
static void move_buffer(size_t buffer) {
    union cell *old = buffers[buffer];
    buffers[buffer] = memcpy(spare, old, sizeof *memory);
    spare = memset(old, 0xee, sizeof *memory);
    check(reknit_rebind(job, ids[buffer], buffers[buffer]));
}

static void forward(const reknit_work *work) {
    move_buffer(MEAN);
    for (size_t i = 0; i < BUFFERS; i++) {
        if (i == IDLE || (work->step + work->share + i) % 5 == 0)
            continue;
        for (size_t j = 0; j < ELEMENTS; j++) {
            uint64_t mix = work->step * 31 + work->share * 17 + work->sample_count + i * 7 + j * 3;
            int64_t draw = (int64_t)(mix % 11) - 5;
            if (is_whole(i))
                buffers[i][j].whole = (int64_t)((uint64_t)buffers[i][j].whole + (uint64_t)draw);
            else
                buffers[i][j].real = buffers[i][j].real * 0.75 + (double)draw * 0.1;
        }
    }
    if (custom("custom.ballast"))
        ballast[custom("custom.ballast") - 1 - work->share]++;
    shares_computed++;
}

static void hold_once(void) {
    char once[PATH_MAX];
    snprintf(once, sizeof once, "%s.once", held_path);
    int file = open(once, O_CREAT | O_EXCL | O_WRONLY, 0600);
    if (file < 0)
        return;
    dprintf(file, "%d", getpid());
    close(file);
    if (link(once, held_path) == 0)
        while (access(held_path, F_OK) == 0)
            usleep(PAUSE_US);
}

static void compute(const reknit_work *work) {
    if ((work->step + work->share) % 7 == 0)
        check(reknit_weigh(job, 0));
    forward(work);
    const float gradient = 1;
    check(reknit_gradient(job, parameter_ids[1], &gradient));
    if (work->step == custom("custom.hold") && work->share + 1 == work->shares)
        hold_once();
    if (custom("custom.backward") && work->step >= custom("custom.backward") && work->share % 2)
        buffers[COUNTER][0].whole += 1000;
    check(reknit_gradient(job, parameter_ids[0], &gradient));
    check(reknit_log(job, loss_id, work->share));
}

/* One write, so that the workers' lines do not mix. */
static void write_state(uint64_t step) {
    FILE *file = fopen(states_path, "ae");
    if (!file)
        abort();
    fprintf(file, "%" PRIu64 " %d %" PRId64 " %a", step, getpid(), shares_computed,
            reknit_metric(job, loss_id));
    for (size_t i = 0; i < BUFFERS; i++)
        for (size_t j = 0; j < ELEMENTS; j++)
            if (is_whole(i))
                fprintf(file, " %" PRId64, buffers[i][j].whole);
            else
                fprintf(file, " %a", buffers[i][j].real);
    fputc('\n', file);
    fclose(file);
}

int main(void) {
    check(reknit_open(&job));
    snprintf(states_path, sizeof states_path, "%s/states", reknit_setting(job, "custom.folder"));
    snprintf(held_path, sizeof held_path, "%s/held", reknit_setting(job, "custom.folder"));
    declare_model();
    check(reknit_start(job, SAMPLES));
    for (reknit_work work = {0}; work.what != REKNIT_DONE;) {
        check(reknit_next(job, NULL, -1, &work));
        if (work.what == REKNIT_COMPUTE)
            compute(&work);
        if (work.what == REKNIT_UPDATE) {
            write_state(work.step);
            usleep(PAUSE_US); /* keeps an endless job's record short */
        }
    }
    reknit_close(job);
    free(ballast);
    return 0;
}
