/* The scripted trainer's loop, and the words of its steps. */
#include <fcntl.h>
#include <inttypes.h>
#include <unistd.h>

#include "common/io/lifeline.h"
#include "tests/support/reference_fold.h"
#include "tests/support/require.h"
#include "tests/trainers/scripted/scripted.h"

enum { NAP_US = 2000, MAX_SCRIPT_STEPS = 64, LINE_BYTES = 4096 };

reknit *job;
static char steps[MAX_SCRIPT_STEPS][LINE_BYTES];
static size_t step_count;

/* In one write, so that workers' lines do not mix. False if O_EXCL finds the file there. */
static bool append_line(const char *name, int flags, const char *line) {
    int file = open(name, O_WRONLY | O_CREAT | O_APPEND | flags, 0600);
    if (file < 0)
        return false;
    char *whole = NULL;
    int bytes = asprintf(&whole, "%s\n", line);
    REQUIRE(bytes > 0 && write(file, whole, (size_t)bytes) == bytes);
    free(whole);
    close(file);
    return true;
}

static void note(json_t *seen) {
    json_object_set_new(seen, "pid", json_integer(getpid()));
    char *line = json_dumps(seen, JSON_COMPACT);
    REQUIRE(append_line("notes", 0, line));
    free(line);
    json_decref(seen);
}

static void pause_for_the_test(void) {
    REQUIRE(append_line("paused", 0, getenv(ENV_WORKER)));
    while (access("paused", F_OK) == 0)
        usleep(NAP_US);
}

/* No real trainer may look there, but nothing else shows that a reduction has run. */
static void await_fold(const struct named *named) {
    REQUIRE(named->last_result);
    while (isnan(reference_load(named->last_result, 0, (enum dtype)named->tensor.dtype)))
        usleep(NAP_US);
}

static void give_gradient(char *word) {
    char *name = strsep(&word, "=");
    REQUIRE(word);
    bool adds = name[strlen(name) - 1] == '+';
    (adds ? model_add : model_give)(model_find(strsep(&name, "+")), word);
}

static void obey(char *argument) {
    char *word = strsep(&argument, ":");
    if (strcmp(word, "more") == 0 || strcmp(word, "last") == 0)
        must(reknit_more_passes(job, *word == 'm'));
    else if (strcmp(word, "weigh") == 0 && argument)
        must(reknit_weigh(job, strtod(argument, NULL)));
    else if (strcmp(word, "nap") == 0)
        usleep(NAP_US);
    else if (strcmp(word, "pause") == 0)
        pause_for_the_test();
    else if (strcmp(word, "folded") == 0 && argument)
        await_fold(model_find(argument));
    else if (strcmp(word, "abandon") == 0)
        must(reknit_abandon(job));
    else
        give_gradient(word);
}

static bool is_first_at(uint64_t step, ptrdiff_t column) {
    char name[NAME_BYTES];
    snprintf(name, sizeof name, "once-%" PRIu64 "-%td", step, column);
    return append_line(name, O_EXCL, "");
}

/* An abandoned share ends at the next closing brace. */
static void obey_all(char *words, uint64_t step, const char *line) {
    bool skips = false;
    bool is_abandoned = false;
    for (char *word; (word = strsep(&words, " ")) && !(is_abandoned && *word == '}');) {
        if (*word == '{' || *word == '}') {
            skips = *word == '{' && !is_first_at(step, word - line);
        } else if (*word && !skips) {
            is_abandoned |= strcmp(word, "abandon") == 0;
            obey(word);
        }
    }
}

static void work_on(const reknit_work *work) {
    char line[LINE_BYTES];
    SET_TEXT(line, steps[(work->step - 1) % step_count]);
    char *update = line;
    char *shares = strsep(&update, ">");
    if (work->what == REKNIT_UPDATE) {
        obey_all(update, work->step, line);
        note(json_pack("{sI so}", "step", (json_int_t)work->step, "tensors", model_update()));
        return;
    }
    for (uint32_t i = 0; i < work->share; i++)
        strsep(&shares, "|");
    model_begin_share();
    obey_all(strsep(&shares, "|"), work->step, line);
}

static void read_script(const char *path) {
    FILE *script = fopen(path, "r");
    REQUIRE(script);
    for (char line[LINE_BYTES]; fgets(line, sizeof line, script);) {
        line[strcspn(line, "\n")] = '\0';
        REQUIRE(step_count < MAX_SCRIPT_STEPS);
        if (strncmp(line, "step", strlen("step")) == 0)
            set_text(steps[step_count++], LINE_BYTES, line + strlen("step"));
        else
            model_declare(line);
    }
    fclose(script);
}

int main(void) {
    must(reknit_open(&job));
    REQUIRE(chdir(reknit_setting(job, "custom.folder")) == 0);
    read_script(reknit_setting(job, "custom.script"));
    /* With it the job needs its buffers service, whose death is the mildest cause of a swap. */
    must(reknit_declare_metric(job, "unlogged", NULL));
    must(reknit_start(job, 0));
    note(json_pack("{sb}", "started", true));

    for (reknit_work work = {.what = REKNIT_WAIT}; work.what != REKNIT_DONE;) {
        must(reknit_next(job, NULL, -1, &work));
        if (work.what == REKNIT_COMPUTE || work.what == REKNIT_UPDATE)
            work_on(&work);
    }
    reknit_close(job);
    model_free();
    return EXIT_OK;
}
