#include "services/worker/drilled.h"

#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/io/clock.h"
#include "common/io/files.h"
#include "services/worker/state.h"

enum { LAST_BRAKE_MS = 1000, BRAKE_SLICE_US = 2000 };
/* Each earlier step waits this much of what the next does, which comes to under 7 s in all. */
#define BRAKE_RATIO 0.85

struct drilled {
    int ledger;
    _Atomic uint64_t donor_generation; /* in which a joiner waits for this worker's state */
    uint64_t paced_step;
};

/* A kill can cut a write short, so each entry also begins a new line. An entry that is lost shows
 * as a failed check. */
static void append_entry(const reknit *job, json_t *entry) {
    json_object_set_new(entry, "worker", json_string(job->name));
    char *text = json_dumps(entry, JSON_COMPACT), *line = NULL;
    int bytes = text ? asprintf(&line, "\n%s", text) : -1;
    if (bytes > 0) {
        if (write(job->drilled->ledger, line, (size_t)bytes) != bytes)
            perror("reknit: cannot write the drill's ledger");
        free(line);
    }
    free(text);
    json_decref(entry);
}

static json_t *as_array(const uint64_t *numbers, size_t count) {
    json_t *array = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append_new(array, json_integer((json_int_t)numbers[i]));
    return array;
}

static void note_model(const reknit *job) {
    json_t *names = json_array();
    for (struct state_range range = {.model = &job->model, .bytes = UINT64_MAX};
         state_range_next(&range);)
        json_array_append_new(names, json_string(job->model.tensors[range.tensor]->name));
    json_t *proposals = json_object();
    for (size_t i = 0; i < job->model.n_proposals; i++)
        json_object_set_new(proposals, job->model.proposals[i]->key,
                            json_string(job->model.proposals[i]->value));
    append_entry(job, json_pack("{so sI so}", "tensors", names, "dataset_size",
                                (json_int_t)job->model.samples, "proposals", proposals));
}

bool drilled_start(reknit *job, struct error *error) {
    const char *folder = getenv(ENV_DRILL);
    if (!drill_board || !folder)
        return true;
    char *path = file_path(folder, LEDGER_FILE);
    int ledger = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, PRIVATE_FILE_MODE);
    bool opened = ledger >= 0 || fail_errno(error, "cannot open %s", path);
    free(path);
    if (!opened)
        return false;
    job->drilled = allocate(1, sizeof *job->drilled);
    job->drilled->ledger = ledger;
    drill_board->steps = job->schedule.steps;
    note_model(job);
    return true;
}

void drilled_free(struct drilled *drilled) {
    if (drilled)
        close(drilled->ledger);
    free(drilled);
}

void drilled_note_share(reknit *job, const reknit_work *work) {
    append_entry(job, json_pack("{sI sI si so}", "step", (json_int_t)work->step, "generation",
                                (json_int_t)work->generation, "share", (int)work->share, "samples",
                                as_array(work->samples, work->sample_count)));
}

void drilled_note_state(reknit *job) {
    size_t count = 0;
    struct error error; /* sticks to the queue, and is reported by its next use */
    const struct stamp stamp = job->task.stamp;
    if (state_hash(job->state, 0, model_state_bytes(&job->model), job->hashes, &count, &error))
        append_entry(job, json_pack("{sI sI so}", "step", (json_int_t)stamp.step, "generation",
                                    (json_int_t)generation_number(stamp.generation), "hashes",
                                    as_array(job->hashes, count)));
}

void drilled_planned(reknit *job, const Plan *plan) {
    bool has_joiner = false;
    for (size_t i = 0; i < plan->n_hosts; i++)
        for (size_t j = 0; j < plan->hosts[i]->n_members; j++)
            has_joiner |= plan->hosts[i]->members[j]->joiner;
    job->drilled->donor_generation = has_joiner ? worker_generation(job->core) : 0;
}

/* The drill's own waiting does not count as a stall. */
static void keep_pace(reknit *job, uint64_t step) {
    if (job->drilled->paced_step == step)
        return;
    job->drilled->paced_step = step;
    job->busy_since_ms = 0;
    if (drill_board->pace_ms)
        usleep((useconds_t)(1000 * drill_board->pace_ms));
    double brake_ms = LAST_BRAKE_MS * pow(BRAKE_RATIO, (double)(job->schedule.steps - step));
    for (uint64_t end_ms = clock_ms() + (uint64_t)brake_ms;
         drill_board->is_braking && clock_ms() < end_ms;)
        usleep(BRAKE_SLICE_US);
    job->busy_since_ms = clock_ms();
}

static void reach(reknit *job, enum point point, uint64_t step) {
    if (fault_point(point, step, 0) & ANSWER_FLIP_BIT)
        state_flip_bit(job->state);
}

void drilled_before_task(reknit *job) {
    const struct task *task = &job->task;
    uint64_t step = task->stamp.step;
    if (task->kind == TASK_COMPUTE) {
        keep_pace(job, step + 1);
        reach(job, POINT_FORWARD, step + 1);
    } else if (task->kind == TASK_UPDATE) {
        drill_board->workers = job->assignment.workers;
        reach(job, POINT_UPDATE, step);
    } else if (task->kind == TASK_IMPORT) {
        reach(job, POINT_RECEIVE, step + 1);
    } else if (task->kind == TASK_EXPORT && job->drilled->donor_generation == task->generation) {
        job->drilled->donor_generation = 0;
        reach(job, POINT_DONATE, step + 1);
    }
}
