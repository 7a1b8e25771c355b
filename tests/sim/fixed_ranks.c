/* Jobs with fixed ranks: what the seed chooses for them, and their invariants. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "common/settings/table.h"
#include "tests/sim/fixed_ranks.h"
#include "tests/sim/trainer.h"

enum { MAX_ATTEMPTS = 64 };

static struct {
    struct attempt attempts[MAX_ATTEMPTS];
    size_t attempt_count;
    uint32_t stopping_commit_count;
    uint64_t total_step_count;
    uint64_t planned_swap_generation; /* that last began right after a commit */
    uint64_t own_checkpoint_step;     /* of a trainer without extras, counted over all attempts */
    const struct attempt *planned_attempt;
    const struct process *restarting_membership;  /* from a restart of all ranks to the next plan */
    bool has_checkpoint_host, has_leaving_member; /* in the last plan */
} state;

void fixed_ranks_choose_job(struct settings *settings) {
    memset(&state, 0, sizeof state);
    world.script = (struct script){
        .has_fixed_ranks = true, .is_per_worker = true, .features = one_in(4) ? 0 : REKNIT_EXTRAS};
    settings->batch.mode = BATCH_PER_WORKER;
    settings->workers.on_failure = ON_FAILURE_REPLACE;
    if (one_in(3))
        settings->named |= setting_bit(setting_find("workers.min"));
    /* Either the trainer's program or the setting `steps` ends the job. */
    state.total_step_count = settings->steps;
    if (!fixed_ranks_have_extras() || !one_in(3))
        settings->steps++;
    trace("fixed ranks: features %u, %" PRIu64 " steps, workers.min is %s", world.script.features,
          state.total_step_count,
          settings_is_explicit(settings, "workers.min") ? "explicit" : "implicit");
}

bool fixed_ranks_have_extras(void) {
    return world.script.features & REKNIT_EXTRAS;
}

uint64_t fixed_ranks_hash(uint64_t step, uint64_t salt) {
    const uint64_t key[] = {step, salt};
    return XXH3_64bits_withSeed(key, sizeof key, world.seed);
}

/* Some iterations have two steps. */
bool fixed_ranks_is_iteration_start(uint64_t step) {
    return step % 2 == 0 || step == state.total_step_count ||
           fixed_ranks_hash(step, SALT_ITERATION) % 2;
}

uint64_t fixed_ranks_get_last_step(const struct attempt *attempt) {
    return state.total_step_count - attempt->resumed_step;
}

void fixed_ranks_save_own_checkpoint(const struct attempt *attempt, uint64_t step) {
    state.own_checkpoint_step = attempt->resumed_step + step;
}

static void check_world_size(uint32_t world_size) {
    const struct settings *settings = &world.settings;
    uint64_t host_count = settings->hosts - MIN(world.ranks.drained_host_count, settings->hosts);
    bool may_shrink = (world.ranks.has_absent_host || world.ranks.has_frozen_rank) &&
                      settings_is_explicit(settings, "workers.min");
    uint64_t minimum =
        MAX(settings->workers.min, may_shrink ? 0 : host_count * settings->workers.count);
    if (world_size < minimum || world_size % settings->workers.count)
        violation("the world size became %" PRIu32 " without a leave or an explicit workers.min",
                  world_size);
}

/* In these fault modes every worker that is absent returns before any timeout. */
static void check_no_rank_has_trained(uint64_t attempt_number) {
    if (world.was_asked_to_stop ||
        (world.fault_mode != LATE_SURVIVORS && world.fault_mode != SERVICE_FAULTS))
        return;
    for (size_t i = 0; i < world.process_count; i++) {
        const struct process *other = world.processes[i];
        if (other->role == WORKER && other->core && other->attempt == attempt_number &&
            other->trainer->program.step)
            violation("the ranks were assigned again, though process %zu has one and has trained",
                      i);
    }
}

const struct attempt *fixed_ranks_check_assignment(const struct process *worker,
                                                   const reknit_meeting *result) {
    uint64_t id = 0;
    int expected_rank = -1;
    for (uint32_t i = 0; i < result->count; i++) {
        const struct process *entry = world.processes[index_of_id(result->voices[i].worker)];
        id = XXH3_64bits_withSeed(&entry->id, sizeof entry->id, id);
        if (entry->attempt != worker->attempt)
            violation("attempt %" PRIu64 " got a result of attempt %" PRIu64, worker->attempt,
                      entry->attempt);
        if (entry->name_index == worker->name_index)
            expected_rank = (int)i;
    }
    if (reknit_get_fixed_rank(worker->core) != expected_rank)
        violation("process %" PRIu32 " does not have the rank of its name", worker->index);
    for (size_t i = 0; i < state.attempt_count; i++)
        if (state.attempts[i].id == id)
            return &state.attempts[i];
    if (state.attempt_count == MAX_ATTEMPTS)
        violation("all ranks have restarted %d times", MAX_ATTEMPTS);
    check_world_size(result->count);
    check_no_rank_has_trained(worker->attempt);
    state.attempts[state.attempt_count] =
        (struct attempt){id, worker->attempt, result->count, state.own_checkpoint_step};
    return &state.attempts[state.attempt_count++];
}

bool fixed_ranks_request_last_checkpoint(void) {
    return fixed_ranks_have_extras() && fixed_ranks_hash(0, SALT_BREAKS) % 4;
}

static bool is_checkpoint_requested(uint64_t step) {
    return step == state.total_step_count && fixed_ranks_request_last_checkpoint();
}

static void check_plan(const Plan *plan, uint64_t generation) {
    bool is_requested = is_checkpoint_requested(plan->start->step);
    if (plan->order->checkpoint && !plan->order->rest && !is_requested)
        violation("a checkpoint was ordered in a swap, which the ranks cannot prepare for");
    if (is_requested && generation == state.planned_swap_generation && plan->keeper &&
        !plan->order->checkpoint)
        violation("a planned swap has skipped the requested checkpoint");
    state.has_leaving_member = false;
    const struct attempt *attempt = NULL;
    uint32_t member_count = 0;
    for (size_t i = 0; i < plan->n_hosts; i++)
        for (size_t j = 0; j < plan->hosts[i]->n_members; j++, member_count++) {
            const struct process *worker =
                world.processes[index_of_id(plan->hosts[i]->members[j]->id)];
            if (attempt && worker->rank_assignment != attempt)
                violation("a plan has workers of two attempts");
            attempt = worker->rank_assignment;
            state.has_leaving_member |= worker->leaving_generation == generation;
            if (!plan->order->rest && worker->rank != (int)member_count)
                violation("member %" PRIu32 " of a plan has rank %d", member_count, worker->rank);
        }
    if (attempt && !plan->order->rest && member_count != attempt->world_size)
        violation("a step is planned with %" PRIu32 " of %" PRIu32 " ranks", member_count,
                  attempt->world_size);
    state.planned_attempt = attempt;
    state.restarting_membership = NULL;
    state.has_checkpoint_host = plan->keeper;
}

static void check_directive(const Order *directive, uint64_t generation, uint64_t step) {
    bool ends_attempt =
        fixed_ranks_have_extras() && (world.membership->is_stopping || state.has_leaving_member);
    if (ends_attempt && (!directive->rest || (state.has_checkpoint_host && !directive->checkpoint)))
        violation("step %" PRIu64 " is not followed by the checkpoint for a stop or a leave", step);
    if (directive->rest && !directive->audit_bytes)
        state.planned_swap_generation = generation_make(generation_number(generation) + 1,
                                                        (uint32_t)(world.membership->id >> 32));
    if (is_checkpoint_requested(step) && state.has_checkpoint_host && !directive->rest &&
        !directive->checkpoint)
        violation("the requested checkpoint of step %" PRIu64 " was skipped", step);
}

void fixed_ranks_check_sent(struct process *sender, const Message *message) {
    if (!world.script.has_fixed_ranks)
        return;
    if (message->body_case == MESSAGE__BODY_PLAN)
        check_plan(message->plan, message->generation);
    if (message->body_case == MESSAGE__BODY_COMMIT)
        check_directive(message->commit, message->generation, message->step);
    if (message->body_case == MESSAGE__BODY_REPORT && message->report->leaving)
        sender->leaving_generation = message->generation;
    bool reads_state = message->body_case == MESSAGE__BODY_IMAGE ||
                       (message->body_case == MESSAGE__BODY_AUDIT && !message->audit->is_declined);
    if (reads_state && !sender->trainer->program.is_captured)
        violation("process %" PRIu32 " exported or hashed its state in the middle of an iteration",
                  sender->index);
}

bool fixed_ranks_is_superseded(const struct process *worker) {
    for (size_t i = 0; i < world.process_count; i++)
        if (world.processes[i]->attempt > worker->attempt)
            return true;
    return false;
}

void fixed_ranks_check_resume(uint64_t lost_step_count) {
    if (lost_step_count && world.script.has_fixed_ranks && fixed_ranks_have_extras() &&
        world.fault_mode == SERVICE_FAULTS && !world.was_asked_to_stop)
        violation("a join or the death of a service cost %" PRIu64 " steps", lost_step_count);
}

void fixed_ranks_check_record(const char *event, const char *reason) {
    if (!world.script.has_fixed_ranks || !reason)
        return;
    if (!strcmp(event, "swap") && !strstr(reason, "the checkpoint has been attempted"))
        state.stopping_commit_count = 0;
    if (!strcmp(event, "restart"))
        state.restarting_membership = world.membership;
    if (state.restarting_membership == world.membership && strstr(reason, "may hold a later state"))
        violation("a new attempt waits for the state of an earlier one");
    if (world.fault_mode == SERVICE_FAULTS && strstr(reason, "can reach each other"))
        violation("a partition is reported, and there is none");
}

void fixed_ranks_check_commit(void) {
    /* Since the last fault: the step in progress, and the second of its iteration. */
    enum { MAX_COMMITS_WHILE_STOPPING = 2 };
    if (world.script.has_fixed_ranks && fixed_ranks_have_extras() &&
        world.membership->is_stopping && ++state.stopping_commit_count > MAX_COMMITS_WHILE_STOPPING)
        violation("a job that was asked to stop has begun another iteration");
}

void fixed_ranks_check_summary(uint64_t step_count) {
    const struct image_label *checkpoint = disk_best();
    if (!state.planned_attempt || step_count != fixed_ranks_get_last_step(state.planned_attempt))
        violation("the job finished after step %" PRIu64 ", which is not its last", step_count);
    uint64_t finished_ranks = 0; /* a bit for each */
    for (size_t i = 0; i < world.process_count; i++)
        if (world.processes[i]->attempt == state.planned_attempt->number &&
            world.processes[i]->has_called_finish)
            finished_ranks |= UINT64_C(1) << world.processes[i]->rank;
    if (step_count < world.settings.steps &&
        (uint32_t)__builtin_popcountll(finished_ranks) < state.planned_attempt->world_size)
        violation("the job finished, though a rank has not called reknit_finish");
    if (fixed_ranks_have_extras() ? !checkpoint || checkpoint->stamp.step != step_count
                                  : checkpoint != NULL)
        violation(
            "a job with fixed ranks must end with a checkpoint if, and only if, it has extras");
}

static bool may_stop_lose_steps(void) {
    return !fixed_ranks_have_extras() || world.ranks.has_lost_rank ||
           (world.fault_mode != SERVICE_FAULTS && world.faults > 1);
}

bool fixed_ranks_is_expected_failure(const char *reason) {
    if (!world.script.has_fixed_ranks)
        return false;
    if (strstr(reason, "asked to stop"))
        return may_stop_lose_steps() || !history_now().step;
    /* A reducer reports a silent worker only if that has attached to it. */
    bool has_undetected_freeze = world.ranks.has_frozen_rank && world.ranks.has_lost_reducer;
    return (world.ranks.has_absent_host || has_undetected_freeze) &&
           (strstr(reason, "is missing after") || strstr(reason, "have not joined after"));
}

/* If steps are lost, the supervisor compares the history with the checkpoints. */
void fixed_ranks_check_stop(void) {
    const struct image_label *checkpoint = disk_best();
    if (world.script.has_fixed_ranks && !may_stop_lose_steps() &&
        (checkpoint ? checkpoint->stamp.step : 0) < history_now().step)
        violation("the job stopped successfully, and step %" PRIu64 " is in no checkpoint",
                  history_now().step);
}
