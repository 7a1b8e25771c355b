/* A trainer with its own loop: it meets, keeps extras and logs by name. All that it hears goes into
 * its extras, so audits show whether every worker has heard the same.
 *
 * custom.die_in: `step` or `epilogue`, where one worker kills itself before a meeting, once.
 * custom.folder: for the file that says it has. */
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "reknit.h"

enum { WORKERS = 3, FATAL_STEP = 3, LONG_BYTES = 1200 * 1000 };

#define EXPECT(condition) expect((condition), #condition)
#define OK(call) EXPECT((call) == REKNIT_OK)

static reknit *job;
static float weight;
static int weight_id;
static uint64_t origin; /* what came of the prologue */
static uint64_t heard;  /* and of every meeting since; an extra once there has been one */

static void expect(bool holds, const char *condition) {
    if (holds)
        return;
    fprintf(stderr, "not so: %s (%s)\n", condition, reknit_error(job));
    exit(2);
}

static void die_once_in(const char *place) {
    if (strcmp(reknit_setting(job, "custom.die_in"), place) != 0)
        return;
    char marker[PATH_MAX];
    snprintf(marker, sizeof marker, "%s/died", reknit_setting(job, "custom.folder"));
    if (open(marker, O_CREAT | O_EXCL | O_WRONLY, 0600) >= 0)
        raise(SIGKILL);
}

static uint8_t byte_of(const char *name, size_t index) {
    return (uint8_t)(index % 251 + name[strlen(name) - 1]);
}

static void bring(const char *purpose, size_t bytes) {
    const char *name = getenv("REKNIT_RUN_WORKER");
    EXPECT(name);
    uint8_t *data = malloc(bytes);
    for (size_t i = 0; i < bytes; i++)
        data[i] = byte_of(name, i);
    OK(reknit_meet(job, purpose, data, bytes, false));
    free(data);
    EXPECT(reknit_meet(job, purpose, NULL, 1, false) == REKNIT_INVALID);
}

/* Returns how many have spoken. */
static uint32_t listen_for(size_t bytes, uint64_t *hash) {
    reknit_meeting meeting;
    OK(reknit_await(job, -1, &meeting));
    if (meeting.state == REKNIT_OVER) { /* a replacement has come too late */
        reknit_close(job);
        exit(0);
    }
    EXPECT(meeting.state == REKNIT_HELD);
    for (const reknit_voice *voice = meeting.voices; voice < meeting.voices + meeting.count;
         voice++) {
        bool is_intact = voice->bytes == bytes;
        for (size_t i = 0; is_intact && i < bytes; i++)
            is_intact = ((const uint8_t *)voice->data)[i] == byte_of(voice->name, i);
        EXPECT(is_intact);
        *hash = *hash * 31 + voice->worker;
    }
    return meeting.count;
}

static void put(const char *name, void *data, reknit_dtype dtype) {
    OK(reknit_put_extra(job, name, &(reknit_tensor){data, dtype, 1, {1}, {0}}));
}

static void save(void) {
    put("origin", &origin, REKNIT_U64);
    EXPECT(reknit_put_extra(job, "origin", &(reknit_tensor){.data = &weight}) == REKNIT_INVALID);
    EXPECT(reknit_put_extra(job, "weight", &(reknit_tensor){.data = &weight}) == REKNIT_INVALID);
    if (heard)
        put("heard", &heard, REKNIT_U64);
    static const char *const names[] = {"I8", "I16", "U16", "U32", "U64", "F8_E4M3", "F8_E5M2"};
    for (reknit_dtype dtype = REKNIT_I8; dtype <= REKNIT_F8_E5M2; dtype++)
        put(names[dtype - REKNIT_I8], &origin, dtype);
}

static void load(void) {
    reknit_tensor extra;
    const char *name = NULL;
    for (size_t i = 0; (name = reknit_get_extra(job, i, &extra)); i++)
        if (strcmp(name, "heard") == 0)
            memcpy(&heard, extra.data, sizeof heard);
        else if (strcmp(name, "origin") == 0)
            EXPECT(memcmp(&origin, extra.data, sizeof origin) == 0);
}

static void compute(const reknit_work *work) {
    reknit_work peeked;
    EXPECT(reknit_peek(job, work->step, 0, &peeked) && peeked.seed == work->seed);
    EXPECT(work->shares == work->workers && !reknit_peek(job, work->step, 1, &peeked));
    OK(reknit_log_named(job, "share", work->share));
    OK(reknit_gradient(job, weight_id, &(float){2 * (float)work->share}));
}

/* Returns how many workers there are. */
static uint32_t update(const reknit_work *work) {
    const float *gradient = reknit_result(job, weight_id);
    double mean_share = 0;
    EXPECT(strcmp(reknit_named_metric(job, 0, &mean_share), "share") == 0);
    EXPECT(*gradient == 2 * mean_share);
    weight += *gradient;
    if (work->step == FATAL_STEP)
        die_once_in("step");
    bring("an update", 8);
    return listen_for(8, &heard);
}

static reknit_work next(void) {
    for (reknit_work work;;) {
        OK(reknit_next(job, NULL, -1, &work));
        if (work.what == REKNIT_SAVE)
            save();
        else if (work.what == REKNIT_LOAD)
            load();
        else if (work.what != REKNIT_EVALUATE)
            return work;
    }
}

/* Without `steps`, until a worker that has died has been replaced. */
static void train(void) {
    bool ends_itself = !reknit_number(job, "steps");
    for (reknit_work work = next(); work.what != REKNIT_DONE; work = next())
        if (work.what == REKNIT_COMPUTE)
            compute(&work);
        else if (update(&work) == WORKERS && work.step > FATAL_STEP && ends_itself)
            return;
    die_once_in("epilogue");
    bring("the epilogue", LONG_BYTES);
    OK(reknit_summarize(job, "voices", listen_for(LONG_BYTES, &(uint64_t){0})));
}

int main(void) {
    OK(reknit_open(&job));
    bring("the prologue", LONG_BYTES);
    EXPECT(listen_for(LONG_BYTES, &origin) == WORKERS);

    OK(reknit_propose(job, "batch.mode", "per_worker"));
    OK(reknit_use(job, REKNIT_EXTRAS | REKNIT_NAMED_METRICS | REKNIT_EPILOGUE));
    OK(reknit_declare(job, "weight", REKNIT_PARAM, &(reknit_tensor){.data = &weight}, &weight_id));
    OK(reknit_start(job, 0));
    train();
    OK(reknit_summarize(job, "weight", weight));
    OK(reknit_finish(job));
    EXPECT(next().what == REKNIT_DONE);
    reknit_close(job);
    return 0;
}
