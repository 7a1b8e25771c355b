/* Faults that workers outlive, and the invariants that no such worker or its state is given up. */
#include <inttypes.h>
#include <stdio.h>

#include "services/reducer/core.h"
#include "tests/sim/fixed_ranks.h"

enum { MAX_SURVIVORS = 16 };

static bool is_running_worker(const struct process *process) {
    return process->role == WORKER && process->core;
}

/* As a supervisor does. */
void survivors_send(uint32_t machine) {
    struct process *reducer = world.machines[machine].reducer;
    if (!reducer || !reducer->core || reducer->index == get_name_index(reducer))
        return;
    char buffers[MAX_SURVIVORS][NAME_BYTES], *names[MAX_SURVIVORS];
    size_t count = 0;
    for (size_t i = 0; i < world.process_count && count < MAX_SURVIVORS; i++) {
        const struct process *process = world.processes[i];
        if (!is_running_worker(process) || process->machine != machine ||
            process->started_us > reducer->started_us)
            continue;
        names[count] = buffers[count];
        snprintf(names[count++], NAME_BYTES, "%" PRIu32, get_name_index(process));
    }
    reducer_expect_survivors(
        reducer->core, PART(Survivors, survivors, .names = names, .n_names = count), now_ms());
}

/* Kills services, while some workers pause for well under a lease. */
static void kill_services(void) {
    for (size_t i = 0, count = world.process_count; i < count; i++) {
        struct process *process = world.processes[i];
        if (!process->core || !one_in(3))
            continue;
        if (process->role != WORKER)
            kill_process(process);
        else if (!process->frozen)
            freeze_process(process, draw(LEASE_MS * MS / 4));
    }
}

/* Kills all that has the run directory. The other hosts reconnect several leases late. */
static void restart_first_machine(void) {
    for (size_t i = 0, count = world.process_count; i < count; i++) {
        struct process *process = world.processes[i];
        if (!process->machine || world.machines[process->machine].keeps_checkpoints)
            kill_process(process);
    }
    for (uint32_t machine = 1; machine < MIN(world.machine_count, 4); machine++)
        if (!world.machines[machine].keeps_checkpoints)
            block_path(machine, 0, draw(10 * LEASE_MS * MS));
}

void survivors_inject_fault(void) {
    (world.fault_mode == SERVICE_FAULTS ? kill_services : restart_first_machine)();
}

static bool has_member(const Plan *plan, uint64_t worker_id) {
    for (size_t i = 0; i < plan->n_hosts; i++)
        for (size_t j = 0; j < plan->hosts[i]->n_members; j++)
            if (plan->hosts[i]->members[j]->id == worker_id)
                return true;
    return false;
}

void survivors_check_plan(const Message *message) {
    if (message->body_case != MESSAGE__BODY_PLAN || world.fault_mode != SERVICE_FAULTS ||
        !world.script.is_per_worker || world.script.quirk != SOUND || !history_now().step)
        return;
    /* Fixed ranks try to save their state without a rank that is missing. */
    if (world.script.has_fixed_ranks && message->plan->order->rest)
        return;
    for (size_t i = 0; i < world.process_count; i++) {
        const struct process *process = world.processes[i];
        if (is_running_worker(process) && trainer_holds(process, history_now()) &&
            !has_member(message->plan, process->id))
            violation("the death of a service cost the healthy worker %" PRIu32, process->index);
    }
}

void survivors_check_resume(uint64_t steps_lost) {
    if (!steps_lost || world.fault_mode != LATE_SURVIVORS || world.script.quirk != SOUND)
        return;
    for (size_t i = 0; i < world.process_count; i++) {
        const struct process *process = world.processes[i];
        if (is_running_worker(process) && trainer_holds(process, history_now()) &&
            !fixed_ranks_is_superseded(process))
            violation("step %" PRIu64 " was given up though the late worker %" PRIu32 " held it",
                      history_now().step, process->index);
    }
}
