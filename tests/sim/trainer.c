/* A trainer on the real library. Each event takes it one call further. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "services/worker/session.h"
#include "tests/sim/trainer.h"

void expect_ok(reknit *job, reknit_status status) {
    if (status != REKNIT_OK)
        violation("the library failed: %s", reknit_error(job));
}

static void train(void *subject);

void trainer_wake(struct process *worker, uint64_t delay_us) {
    struct trainer *trainer = worker->trainer;
    if (trainer->is_scheduled)
        return;
    trainer->is_scheduled = true;
    schedule(delay_us + trainer->hang_us, worker, train, worker);
    trainer->hang_us = 0;
}

static void give_gradient(reknit *job, const struct toy *toy, uint64_t seed, int parameter) {
    struct toy scratch;
    void *gradient = one_in(2) ? reknit_slot(job, parameter) : &scratch;
    bool is_present = toy_gradient(toy, seed, parameter, gradient);
    if (is_present || one_in(2))
        expect_ok(job, reknit_gradient(job, parameter, is_present ? gradient : NULL));
}

/* Half of them at a time, so that other things happen in the middle of backward. True at its end.
 */
bool give_gradients(reknit *job, struct trainer *trainer) {
    uint64_t seed = trainer->seed;
    if (trainer->gradients_given && world.faults_left && one_in(100)) {
        expect_ok(job, reknit_abandon(job));
        return true;
    }
    for (int i = 0; i < PARAMETER_COUNT / 2; i++) {
        int turn = trainer->gradients_given++;
        int parameter = world.seed % 4 ? PARAMETER_COUNT - 1 - turn : turn;
        trainer->is_wrong[parameter] = one_in(50);
        give_gradient(job, &trainer->toy, seed + trainer->is_wrong[parameter], parameter);
    }
    if (trainer->gradients_given < PARAMETER_COUNT)
        return false;
    /* By now their buckets may have left. */
    for (int parameter = 0; parameter < PARAMETER_COUNT; parameter++) {
        struct toy right;
        if (trainer->is_wrong[parameter])
            expect_ok(job,
                      reknit_gradient(job, parameter,
                                      toy_gradient(&trainer->toy, seed, parameter, &right) ? &right
                                                                                           : NULL));
    }
    toy_backward(&trainer->toy, seed);
    if (trainer->is_skipped_late)
        expect_ok(job, reknit_weigh(job, 0));
    return true;
}

/* The result is read as late as can be, to catch anyone who overwrites it early. */
void finish_update(reknit *job, struct trainer *trainer) {
    for (int parameter = 0; parameter < PARAMETER_COUNT; parameter++)
        toy_update(&trainer->toy, parameter, reknit_result(job, parameter));
    toy_end_update(&trainer->toy, trainer->work.step);
    oracle_check(&trainer->toy, trainer->applied, "an update");
    double named = NAN;
    reknit_named_metric(job, 0, &named);
    oracle_check_named_metric(named, trainer->applied);
}

/* Requests one missing slot at a time. Returns whether it did, which discards the share. */
static bool request_missing_slot(reknit *job) {
    for (int parameter = 0; parameter < PARAMETER_COUNT; parameter++)
        if (reknit_bucket(job, parameter) < 0) {
            expect_ok(job, reknit_unfreeze(job, 1, &parameter));
            return true;
        }
    return false;
}

void begin_share(reknit *job, struct trainer *trainer) {
    const reknit_work *work = &trainer->work;
    uint64_t data_id =
        world.script.has_fixed_ranks ? (uint64_t)reknit_get_fixed_rank(job) : job->id;
    uint64_t seed = trainer->seed =
        world.script.is_per_worker ? toy_own_seed(data_id, work->step) : work->seed;
    trainer->gradients_given = 0;
    trainer->is_skipped_late = toy_weight(seed) == 0 && one_in(20);
    expect_ok(job, reknit_weigh(job, trainer->is_skipped_late ? 1 : toy_weight(seed)));
    if (world.has_values)
        expect_ok(job, reknit_log(job, TOY_LOSS, toy_forward(&trainer->toy, seed)));
    if (!isnan(toy_named_metric(seed)))
        expect_ok(job, reknit_log_named(job, "named", toy_named_metric(seed)));
    if (world.script.is_per_worker && !world.script.has_fixed_ranks)
        reknit_defer_joiners(job, (work->step + world.seed / 2) % 3 == 0);
}

void save_extras(reknit *job, struct toy *toy) {
    if (toy->momentum)
        expect_ok(job, reknit_put_extra(job, "momentum",
                                        &(reknit_tensor){&toy->momentum, REKNIT_U64, 1, {1}, {0}}));
}

void load_extras(reknit *job, struct toy *toy) {
    reknit_tensor extra;
    toy->momentum = reknit_get_extra(job, 0, &extra) ? *(const uint64_t *)extra.data : 0;
}

/* This is how a trainer tells the end of the job from the start of its epilogue. */
static void check_end(reknit *job) {
    reknit_meeting meeting;
    expect_ok(job, reknit_await(job, 0, &meeting));
    if ((meeting.state == REKNIT_OVER) != worker_has_ended(job->core))
        violation("reknit_await is wrong about the end of the job");
}

static void begin_work(struct process *worker) {
    reknit *job = worker->core;
    struct trainer *trainer = worker->trainer;
    reknit_task what = trainer->work.what;
    struct stamp stamp = job->task.stamp;
    if (what == REKNIT_LOAD) {
        load_extras(job, &trainer->toy);
        agenda_note_load(worker);
    }
    if (what != REKNIT_WAIT && what != REKNIT_UPDATE)
        oracle_check(&trainer->toy, stamp, what == REKNIT_COMPUTE ? "a share" : "a pause");
    if (!stamp_equal(trainer->applied, stamp))
        trainer->applied = (struct stamp){0}; /* it has been given another state */

    if (what == REKNIT_DONE)
        check_end(job);
    if (what == REKNIT_COMPUTE && request_missing_slot(job)) {
        trainer->work.what = REKNIT_WAIT;
    } else if (what == REKNIT_COMPUTE) {
        begin_share(job, trainer);
        if (world.script.is_per_worker)
            agenda_open(worker, stamp, STAGE__COMPUTING);
    } else if (what == REKNIT_UPDATE) {
        trainer->applied = stamp;
        if (!history_ever_committed(stamp))
            violation("step %" PRIu64 " was applied with no commit line", stamp.step);
        agenda_open(worker, stamp, STAGE__UPDATING);
    } else if (what == REKNIT_SAVE) {
        save_extras(job, &trainer->toy);
    } else if (what == REKNIT_DONE && world.script.features & REKNIT_EPILOGUE &&
               !trainer->has_finished) {
        agenda_open(worker, stamp, STAGE__EPILOGUE);
    } else if (what == REKNIT_DONE) {
        worker->blown = true;
    }
}

static void fail_fairly(struct process *worker) {
    const struct script *script = &world.script;
    const char *cause = reknit_error(worker->core);
    trace("process %" PRIu32 ": %s", worker->index, cause);
    worker->blown = true;
    worker->is_turned_away = strstr(cause, "cannot take over") && script->is_per_worker &&
                             !(script->features & REKNIT_EXTRAS);
    bool has_strayed = (strstr(cause, "gone on without") && agenda_was_away(worker)) ||
                       (strstr(cause, "another course") && world.anyone_was_away);
    if (!worker->is_turned_away && !strstr(cause, "no memory") && !has_strayed &&
        !(world.turns_non_finite && strstr(cause, "not finite")) &&
        !(world.finished && strstr(cause, "the disk is full")) &&
        !(strstr(cause, "do not match") && script->quirk) &&
        !(world.has_lost_files && strstr(cause, "lost after training")))
        violation("the library failed: %s", cause);
}

static void take_next(struct process *worker) {
    if (reknit_next(worker->core, NULL, 0, &worker->trainer->work) == REKNIT_OK)
        begin_work(worker);
    else
        fail_fairly(worker);
}

static void finish(struct process *worker) {
    worker->trainer->has_finished = true;
    agenda_note_finish(worker);
    history_note_finish(((reknit *)worker->core)->task.stamp);
    if (worker->trainer->work.what != REKNIT_COMPUTE)
        expect_ok(worker->core, reknit_summarize(worker->core, "last word", 1));
    expect_ok(worker->core, reknit_finish(worker->core));
}

static bool is_at_its_end(const reknit_work *work) {
    const struct script *script = &world.script;
    if (work->what == REKNIT_DONE || !script->finish_step)
        return work->what == REKNIT_DONE;
    return script->finishes_in_share
               ? work->what == REKNIT_COMPUTE && work->step > script->finish_step
               : work->what == REKNIT_UPDATE && work->step >= script->finish_step;
}

static void start_training(struct process *worker) {
    reknit *job = worker->core;
    toy_declare(job, &worker->trainer->toy);
    expect_ok(job, reknit_use(job, world.script.features));
    expect_ok(job, reknit_start(job, 0));
    worker->trainer->has_started = true;
    agenda_open(worker, (struct stamp){0}, STAGE__UPDATING);
}

/* True if it has to wait for the library. */
static bool carry_on(struct process *worker) {
    struct trainer *trainer = worker->trainer;
    enum progress progress = agenda_advance(worker);
    worker->blown |= progress == MUST_QUIT;
    if (progress == WAITING || progress == MUST_QUIT)
        return true;
    if (progress == ALL_MET && !trainer->has_started && !trainer->has_finished) {
        start_training(worker);
        return false;
    }
    if (trainer->work.what == REKNIT_UPDATE)
        finish_update(worker->core, trainer);
    if (!trainer->has_finished && (progress != ALL_MET || is_at_its_end(&trainer->work)))
        finish(worker);
    else if (trainer->work.what == REKNIT_COMPUTE && !give_gradients(worker->core, trainer))
        return false;
    take_next(worker);
    return trainer->work.what == REKNIT_WAIT;
}

static void train(void *subject) {
    struct process *worker = subject;
    worker->trainer->is_scheduled = false;
    if (world.script.has_fixed_ranks ? fixed_rank_advance(worker) : carry_on(worker))
        ((reknit *)worker->core)->busy_since_ms =
            0; /* as if it had gone to sleep inside the call */
    else
        trainer_wake(worker, world.faults_left && one_in(8) ? draw(5 * MS) : draw(300));
}

void trainer_start(struct process *worker) {
    struct trainer *trainer = worker->trainer = allocate(1, sizeof *trainer);
    trainer->toy = toy_initial(world.unseeded && one_in(2));
    trainer->work.what = REKNIT_WAIT;
    reknit *job = NULL;
    reknit_status status = reknit_open(&job);
    expect_ok(job, status);
    worker->core = job;
    worker->agenda = agenda_new();
    agenda_open(worker, (struct stamp){0}, STAGE__PROLOGUE);
    train(worker);
}

void trainer_hang(struct process *worker, uint64_t for_us) {
    worker->trainer->hang_us = for_us;
}

bool trainer_holds(const struct process *worker, struct stamp stamp) {
    const reknit *job = worker->core;
    if (!job || !job->has_started)
        return false;
    const struct arena_notes *notes = arena_notes(&job->arena);
    return stamp_equal(worker->trainer->applied, stamp) ||
           stamp_equal((struct stamp){notes->prepared_generation, notes->prepared_step}, stamp);
}
