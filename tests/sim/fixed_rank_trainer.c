/* A trainer with a fixed rank. With extras it makes the calls of the Python package's Loop, and
 * without those of a script that resumes from a checkpoint of its own. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "services/worker/session.h"
#include "tests/sim/fixed_ranks.h"
#include "tests/sim/trainer.h"

enum { MAX_PAYLOAD_BYTES = 100 };

static bool exit_process(struct process *worker, enum exit_kind kind, const char *reason) {
    trace("process %" PRIu32 " exits: %s", worker->index, reason);
    worker->exit_kind = kind;
    worker->blown = true;
    return true;
}

static bool enter_phase(struct rank_program *program, enum rank_phase phase, uint32_t count) {
    program->phase = phase;
    program->allgather_index = 0;
    program->allgather_count = count;
    return false;
}

static bool enter_phase_with_allgathers(struct rank_program *program, enum rank_phase phase) {
    return enter_phase(program, phase, fixed_ranks_hash(program->step, SALT_COUNT + phase) % 3);
}

/* ---- reknit_next */

static void check_failure(struct process *worker) {
    const char *reason = reknit_error(worker->core);
    if (!world.finished && !fixed_ranks_is_expected_failure(reason) &&
        !strstr(reason, "no memory") && !strstr(reason, "the disk is full") &&
        !strstr(reason, "another course"))
        violation("the library failed in process %" PRIu32 ": %s", worker->index, reason);
    exit_process(worker, DIED, reason);
}

static void handle_work(struct process *worker) {
    reknit *job = worker->core;
    struct trainer *trainer = worker->trainer;
    struct rank_program *program = &trainer->program;
    reknit_task what = trainer->work.what;
    if (what == REKNIT_LOAD) {
        load_extras(job, &trainer->toy);
        program->step = job->task.stamp.step;
        if (!fixed_ranks_is_iteration_start(program->step))
            violation("a snapshot is of step %" PRIu64 ", inside an iteration", program->step);
        if (program->has_had_share)
            exit_process(worker, REQUESTED_RESTART, "it has missed steps");
    }
    if (what != REKNIT_WAIT && what != REKNIT_UPDATE)
        oracle_check(&trainer->toy, job->task.stamp, "a task of a fixed rank");
    if (what == REKNIT_SAVE && program->is_modified) {
        program->is_captured = false;
        reknit_set_consistent(job, false);
    } else if (what == REKNIT_SAVE) {
        save_extras(job, &trainer->toy);
    } else if (what == REKNIT_COMPUTE) {
        if (trainer->work.step != program->step + 1)
            violation("a fixed rank skipped from step %" PRIu64, program->step);
        program->has_had_share = true;
        program->needs_share = false;
        begin_share(job, trainer);
    } else if (what == REKNIT_UPDATE) {
        if (program->phase != PHASE_AWAIT_COMMIT)
            violation("a step was committed before a rank had ended its share");
        trainer->applied = job->task.stamp;
        program->step = trainer->work.step;
        program->is_captured = program->is_modified = false;
    } else if (what == REKNIT_DONE) {
        exit_process(worker, EXITED_SUCCESSFULLY, "REKNIT_DONE");
    }
}

/* Returns REKNIT_WAIT if the process exits. */
static reknit_task take_work(struct process *worker) {
    if (reknit_next(worker->core, NULL, 0, &worker->trainer->work) == REKNIT_OK)
        handle_work(worker);
    else
        check_failure(worker);
    return worker->blown ? REKNIT_WAIT : worker->trainer->work.what;
}

/* ---- All-gathers */

/* Identifies the attempt, the rank and the position in the program. A few take two parts. */
static size_t write_payload(const struct rank_program *program, int rank, uint8_t *payload) {
    if (!program->attempt)
        return 0;
    uint64_t key =
        fixed_ranks_hash(program->step, SALT_PAYLOAD * program->phase + program->allgather_index);
    size_t bytes = key % 8 ? sizeof key : MAX_PAYLOAD_BYTES;
    uint64_t random = key ^ fixed_ranks_hash(program->attempt->id, (uint64_t)rank);
    for (size_t i = 0; i < bytes; i++)
        payload[i] = (uint8_t)random_next(&random);
    return bytes;
}

static void begin_allgather(struct process *worker) {
    struct rank_program *program = &worker->trainer->program;
    char call_name[NAME_BYTES];
    snprintf(call_name, sizeof call_name, "step %" PRIu64 ", phase %d, call %" PRIu32,
             program->step, program->phase, program->allgather_index);
    trace("process %" PRIu32 " submits %s", worker->index, call_name);
    uint8_t payload[MAX_PAYLOAD_BYTES];
    size_t bytes = write_payload(program, worker->rank, payload);
    expect_ok(worker->core, reknit_meet(worker->core, call_name, payload, bytes, false));
    program->is_in_allgather = true;
}

static bool handle_result(struct process *worker, const reknit_meeting *result) {
    struct rank_program *program = &worker->trainer->program;
    if (!program->attempt && result->count) {
        worker->rank_assignment = program->attempt = fixed_ranks_check_assignment(worker, result);
        worker->rank = reknit_get_fixed_rank(worker->core);
        program->is_replacement = result->rank < 0;
    } else if (!program->attempt || result->count != program->attempt->world_size) {
        /* A rank that is replaced between two parts leaves an incomplete result. */
        if (!world.ranks.has_lost_rank)
            violation("an all-gather has %" PRIu32 " entries, and no rank has died", result->count);
        return exit_process(worker, REQUESTED_RESTART, "an all-gather lacks a rank");
    } else {
        for (uint32_t rank = 0; rank < result->count; rank++) {
            uint8_t expected[MAX_PAYLOAD_BYTES];
            const reknit_voice *entry = &result->voices[rank];
            if (entry->bytes != write_payload(program, (int)rank, expected) ||
                memcmp(entry->data, expected, entry->bytes) != 0)
                violation("entry %" PRIu32 " of an all-gather is not that rank's in this attempt",
                          rank);
        }
    }
    program->is_in_allgather = false;
    program->allgather_index++;
    return false;
}

static bool advance_allgather(struct process *worker) {
    struct rank_program *program = &worker->trainer->program;
    if (program->is_interrupted) {
        reknit_task what = take_work(worker);
        program->is_interrupted = what != REKNIT_WAIT && what != REKNIT_COMPUTE;
        return worker->blown;
    }
    if (!program->is_in_allgather)
        begin_allgather(worker);
    reknit_meeting result;
    expect_ok(worker->core, reknit_await(worker->core, 0, &result));
    if (result.state == REKNIT_PENDING)
        return true;
    if (result.state == REKNIT_OVER && program->phase == PHASE_AFTER_COMMIT)
        finish_update(worker->core, worker->trainer);
    if (result.state == REKNIT_OVER)
        return enter_phase(program, PHASE_AWAIT_END, 0);
    if (result.state != REKNIT_INTERRUPTED)
        return handle_result(worker, &result);
    program->is_interrupted = program->needs_share = true;
    return false;
}

/* ---- The program. Each function runs after the all-gathers of its phase. */

static bool end_rank_assignment(struct process *worker) {
    struct rank_program *program = &worker->trainer->program;
    /* Under `reknit launch`, a worker without a rank does not run the script. */
    if (worker->rank < 0 && fixed_ranks_hash(0, SALT_WAITS) % 2)
        return enter_phase(program, PHASE_AWAIT_RESTART, 0);
    return enter_phase_with_allgathers(program, PHASE_PROLOGUE);
}

static bool end_prologue(struct process *worker) {
    reknit *job = worker->core;
    struct rank_program *program = &worker->trainer->program;
    if (!fixed_ranks_have_extras() && worker->rank < 0)
        return enter_phase(program, PHASE_AWAIT_RESTART, 0);
    if (!fixed_ranks_have_extras() && program->is_replacement)
        return exit_process(worker, REQUESTED_RESTART, "one rank cannot be replaced alone");
    toy_declare(job, &worker->trainer->toy);
    expect_ok(job, reknit_use(job, world.script.features));
    expect_ok(job, reknit_start(job, 0));
    program->is_captured = true;
    return enter_phase(program, PHASE_AWAIT_SHARE, 0);
}

static bool await_restart(struct process *worker) {
    reknit_meeting result;
    reknit_await(worker->core, 0, &result);
    return result.state != REKNIT_OVER ||
           enter_phase(&worker->trainer->program, PHASE_AWAIT_END, 0);
}

static bool is_at_last_step(const struct rank_program *program) {
    return program->step == fixed_ranks_get_last_step(program->attempt);
}

/* Whether the trainer leaves its loop in REKNIT_UPDATE, and not in a share of another step. */
static bool ends_in_update(const struct rank_program *program) {
    return is_at_last_step(program) &&
           (program->step == world.settings.steps || !fixed_ranks_request_last_checkpoint());
}

static bool await_share(struct process *worker) {
    struct rank_program *program = &worker->trainer->program;
    reknit_task what = take_work(worker);
    if (what != REKNIT_COMPUTE)
        return what == REKNIT_WAIT;
    if (is_at_last_step(program))
        return enter_phase(program, PHASE_EPILOGUE, 1);
    if (program->step + 1 == fixed_ranks_get_last_step(program->attempt) &&
        fixed_ranks_request_last_checkpoint())
        reknit_request_checkpoint(worker->core);
    program->is_modified = program->step && fixed_ranks_hash(program->step, SALT_MODIFIES) % 8 == 0;
    return enter_phase_with_allgathers(program, PHASE_BEFORE_COMMIT);
}

static bool await_commit(struct process *worker) {
    struct rank_program *program = &worker->trainer->program;
    reknit_task what = take_work(worker);
    if (what == REKNIT_COMPUTE)
        return enter_phase(program, PHASE_BEFORE_COMMIT, 0);
    if (what == REKNIT_UPDATE)
        return enter_phase_with_allgathers(program, PHASE_AFTER_COMMIT);
    return what == REKNIT_WAIT;
}

static bool end_step(struct process *worker) {
    struct rank_program *program = &worker->trainer->program;
    finish_update(worker->core, worker->trainer);
    if (!fixed_ranks_is_iteration_start(program->step))
        return enter_phase(program, PHASE_AWAIT_SHARE, 0);
    if (fixed_ranks_have_extras())
        return enter_phase(program, PHASE_CAPTURE, 1);
    if (worker->rank == 0 && !is_at_last_step(program) && one_in(2))
        fixed_ranks_save_own_checkpoint(program->attempt, program->step);
    return enter_phase(program, PHASE_CAPTURE, 0);
}

static bool end_capture(struct process *worker) {
    struct rank_program *program = &worker->trainer->program;
    if (ends_in_update(program))
        return enter_phase(program, PHASE_EPILOGUE, 1);
    program->is_captured = true;
    reknit_set_consistent(worker->core, true);
    return enter_phase(program, PHASE_AWAIT_SHARE, 0);
}

static bool finish_program(struct process *worker) {
    struct rank_program *program = &worker->trainer->program;
    program->is_captured = true;
    reknit_set_consistent(worker->core, true);
    expect_ok(worker->core, reknit_finish(worker->core));
    worker->has_called_finish = true;
    return enter_phase(program, PHASE_AWAIT_END, 0);
}

bool fixed_rank_advance(struct process *worker) {
    struct rank_program *program = &worker->trainer->program;
    if (program->needs_share && !program->is_in_allgather)
        return take_work(worker) == REKNIT_WAIT;
    if (program->phase == PHASE_ASSIGN_RANKS)
        program->allgather_count = 1;
    if (program->allgather_index < program->allgather_count)
        return advance_allgather(worker);
    switch (program->phase) {
    case PHASE_ASSIGN_RANKS:
        return end_rank_assignment(worker);
    case PHASE_PROLOGUE:
        return end_prologue(worker);
    case PHASE_AWAIT_RESTART:
        return await_restart(worker);
    case PHASE_AWAIT_SHARE:
        return await_share(worker);
    case PHASE_BEFORE_COMMIT:
        return give_gradients(worker->core, worker->trainer) &&
               enter_phase(program, PHASE_AWAIT_COMMIT, 0);
    case PHASE_AWAIT_COMMIT:
        return await_commit(worker);
    case PHASE_AFTER_COMMIT:
        return end_step(worker);
    case PHASE_CAPTURE:
        return end_capture(worker);
    case PHASE_EPILOGUE:
        return finish_program(worker);
    default:
        return take_work(worker) == REKNIT_WAIT;
    }
}
