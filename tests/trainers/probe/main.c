/* The probe's loop, and its steering by these settings:
 *
 *   custom.folder         where it keeps the files named below; every worker of a job shares it
 *   custom.samples        the size of the data set
 *   custom.faults         words like kill:10:gradient, which is action:step:phase. Each happens
 *                         once, to the first worker that gets there, which writes its name in a
 * file named after the word. Actions: kill, stop, hang (until SIGCONT), flip, lie, nan, inf,
 * state_nan. Phases: begin, gradient, end, update, updated, evaluate, done. custom.poison_step with
 * custom.poison_share: whoever computes that share aborts custom.ledger         1 appends each
 * share's step, number, epoch and samples to `ledger` custom.misuse         1 makes wrong calls all
 * along custom.unseeded 1 gives each worker other initial weights custom.ballast_bytes  adds a
 * parameter of this size that never has a gradient custom.compute        what to tell
 * reknit_describe custom.boost changes the update, like a learning rate
 *
 * While the file `brake` exists, steps get ever slower and the last one never ends. So a test has
 * all the time that it needs on any machine, and the job keeps committing meanwhile. */
#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "common/base/basics.h"
#include "common/base/error.h"
#include "common/io/lifeline.h"
#include "tests/trainers/probe/probe.h"

enum { WARM_UP_STEPS = 50, BRAKE_DOUBLINGS = 11, LINE_BYTES = 4096 };

reknit *job;
static int folder = AT_FDCWD;
static const char *worker_name = "";

/* In one write, so that workers' lines do not mix. False if O_EXCL finds the file there. */
static bool append_line(const char *name, int flags, const char *line) {
    int file = openat(folder, name, O_WRONLY | O_CREAT | O_APPEND | flags, 0600);
    if (file < 0)
        return false;
    bool written = write(file, line, strlen(line)) > 0;
    close(file);
    return written;
}

void expect(bool holds, const char *condition) {
    if (holds)
        return;
    char line[LINE_BYTES];
    snprintf(line, sizeof line, "%s: not true: %s\n", worker_name, condition);
    append_line("violations", 0, line);
    fputs(line, stderr);
    _exit(EXIT_JOB_FAILED);
}

uint64_t option(const char *key) {
    const char *text = reknit_setting(job, key);
    return text ? strtoull(text, NULL, 10) : 0;
}

/* ---- Faults */

static void kill_self(void) {
    raise(SIGKILL);
}

static void stop_self(void) {
    raise(SIGSTOP);
}

static sigset_t wake_signal(void) {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGCONT);
    return signals;
}

/* The library's thread goes on sending heartbeats. */
static void hang(void) {
    sigset_t signals = wake_signal();
    sigwait(&signals, &(int){0});
}

static void reach(const char *phase, const reknit_work *work) {
    static const struct {
        const char *name;
        void (*act)(void);
    } actions[] = {{"kill", kill_self},
                   {"stop", stop_self},
                   {"hang", hang},
                   {"flip", model_flip_bit},
                   {"nan", model_set_parameter_nan},
                   {"inf", model_set_parameter_infinite},
                   {"state_nan", model_set_state_nan},
                   {"lie", model_lie}};
    for (size_t i = 0; i < COUNT_OF(actions); i++) {
        char word[NAME_BYTES], words[LINE_BYTES];
        const char *faults = reknit_setting(job, "custom.faults");
        if (!faults)
            return;
        snprintf(word, sizeof word, " %s:%" PRIu64 ":%s ", actions[i].name, work->step, phase);
        snprintf(words, sizeof words, " %s ", faults);
        if (strstr(words, word) && append_line(strtok(word, " "), O_EXCL, worker_name))
            actions[i].act();
    }
}

static void taste(const reknit_work *work) {
    if (work->step != option("custom.poison_step") || work->share != option("custom.poison_share"))
        return;
    prctl(PR_SET_DUMPABLE, 0);
    abort();
}

/* Once a step on each worker. */
static void brake(const reknit_work *work) {
    static uint64_t braked_step;
    if (braked_step == work->step)
        return;
    braked_step = work->step;
    double progress = (double)work->step / (double)work->steps;
    double pause_ms = work->step == work->steps ? INFINITY : exp2(BRAKE_DOUBLINGS * progress);
    for (uint64_t ms = 0; (double)ms < pause_ms && faccessat(folder, "brake", F_OK, 0) == 0;
         ms += 2)
        usleep(2000);
}

/* ---- The work */

static void note_samples(const reknit_work *work) {
    char line[LINE_BYTES];
    int used = sprintf(line, "%" PRIu64 " %u %" PRIu64, work->step, work->share, work->epoch);
    EXPECT(work->sample_count < LINE_BYTES / 32);
    for (size_t i = 0; i < work->sample_count; i++)
        used += sprintf(line + used, " %" PRIu64, work->samples[i]);
    sprintf(line + used, "\n");
    EXPECT(append_line("ledger", 0, line));
}

static void compute(const reknit_work *work) {
    if (model_request_missing_slot())
        return;
    reach("begin", work);
    taste(work);
    if (option("custom.ledger"))
        note_samples(work);
    model_begin_share(work);
    reach("gradient", work);
    brake(work);
    model_finish_share(work);
    reach("end", work);
}

static void count_allocations(const reknit_work *work) {
    static uint64_t warm_count;
    if (work->step == WARM_UP_STEPS)
        warm_count = allocation_count();
    if (work->step + 1 == work->steps && warm_count)
        fprintf(stderr, "allocations: %" PRIu64 " to warm up, %" PRIu64 " since\n", warm_count,
                allocation_count() - warm_count);
}

static void update(const reknit_work *work) {
    reach("update", work);
    model_update(work);
    reach("updated", work);
    count_allocations(work);
}

static reknit_status train(void) {
    reknit_work work;
    reknit_status status;
    /* A short timeout, so that REKNIT_WAIT comes up whenever the job is held up. */
    while ((status = reknit_next(job, NULL, 200, &work)) == REKNIT_OK) {
        if (work.what == REKNIT_COMPUTE)
            compute(&work);
        if (work.what == REKNIT_UPDATE)
            update(&work);
        if (work.what == REKNIT_EVALUATE) {
            reach("evaluate", &work);
            EXPECT(reknit_summarize(job, "evaluated_step", (double)work.step) == REKNIT_OK);
        }
        if (option("custom.misuse"))
            misuse_during(&work);
        if (work.what == REKNIT_DONE) {
            reach("done", &work);
            break;
        }
    }
    return status;
}

static void leave(int signal_number) {
    (void)signal_number;
    reknit_leave(job); // NOLINT(bugprone-signal-handler): reknit.h says that it is safe here
}

static reknit_status run(void) {
    reknit_status status = reknit_open(&job);
    if (status != REKNIT_OK)
        return status;
    signal(SIGTERM, leave);
    worker_name = getenv(ENV_WORKER);
    EXPECT(reknit_setting(job, "custom.folder"));
    folder = open(reknit_setting(job, "custom.folder"), O_PATH);
    EXPECT(folder >= 0);

    uint64_t dataset_size = option("custom.samples");
    model_declare(dataset_size);
    const char *description = reknit_setting(job, "custom.compute");
    EXPECT(reknit_describe(job, description ? description : "the probe") == REKNIT_OK);
    if (option("custom.misuse"))
        misuse_before_start();
    status = reknit_start(job, dataset_size);
    return status == REKNIT_OK ? train() : status;
}

int main(void) {
    sigset_t signals = wake_signal();
    sigprocmask(SIG_BLOCK, &signals, NULL);
    reknit_status status = run();
    if (status != REKNIT_OK)
        fprintf(stderr, "probe: %s\n", reknit_error(job));
    signal(SIGTERM, SIG_IGN);
    reknit_close(job);
    if (status == REKNIT_OK)
        return EXIT_OK;
    return status == REKNIT_FAILED ? EXIT_JOB_FAILED : EXIT_BAD_INPUT;
}
