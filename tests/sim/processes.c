/* Starts processes, and replaces those that die, as the supervisors would. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "tests/sim/fixed_ranks.h"

const struct behaviour *behaviour_of(const struct process *process) {
    static const struct behaviour *const behaviours[] = {&membership_behaviour, &buffers_behaviour,
                                                         &reducer_behaviour, &worker_behaviour};
    return behaviours[process->role];
}

static void boot(void *subject) {
    struct process *process = subject;
    process->started_us = world.now_us;
    if (process->role == MEMBERSHIP)
        world.membership = process;
    if (process->role == REDUCER)
        world.machines[process->machine].reducer = process;
    behaviour_of(process)->start(process);
    connect_waiting(process);
}

struct process *start_process(enum role role, uint32_t machine) {
    struct process *process = allocate(1, sizeof *process);
    *process = (struct process){.role = role,
                                .machine = machine,
                                .index = (uint32_t)world.process_count,
                                .id = (random_next(&world.random) | 1) << 32 | world.process_count,
                                .alive = true};
    world.processes =
        reserve(world.processes, &world.process_capacity, world.process_count + 1, sizeof process);
    world.processes[world.process_count++] = process;
    if (role == REDUCER && !world.machines[machine].first_reducer_index)
        world.machines[machine].first_reducer_index = process->index;
    bool starts_slowly = world.fault_mode != SERVICE_FAULTS && one_in(8);
    schedule(starts_slowly ? draw(2 * LEASE_MS * MS) : draw(3 * MS), process, boot, process);
    return process;
}

void start_host(uint32_t machine, uint64_t workers) {
    if (world.script.has_fixed_ranks) {
        supervisor_start(machine);
        return;
    }
    start_process(REDUCER, machine);
    for (uint64_t i = 0; i < workers; i++)
        start_process(WORKER, machine);
}

static void stop(struct process *process) {
    process->alive = false;
    world.running = process;
    if (process->core)
        behaviour_of(process)->stop(process);
    process->core = NULL;
}

static size_t live_workers(void) {
    size_t count = 0;
    for (size_t i = 0; i < world.process_count; i++)
        count += world.processes[i]->role == WORKER && world.processes[i]->alive;
    return count;
}

void kill_process(struct process *process) {
    if (!process->alive)
        return;
    trace("process %" PRIu32 " (role %d) is dead", process->index, process->role);
    stop(process);
    if (world.membership == process)
        world.membership = NULL;
    if (world.machines[process->machine].reducer == process)
        world.machines[process->machine].reducer = NULL;
    break_connections_of(process);
    if (process->role == WORKER)
        survivors_send(process->machine);
    if (process->is_turned_away)
        world.finished |= live_workers() < world.settings.workers.min;
    else if (!world.finished && world.script.has_fixed_ranks && process->machine)
        supervisor_handle_exit(process);
    else if (!world.finished)
        start_process(process->role, process->machine);
}

bool take_effect(struct process *process) {
    process->blown |= process->fuse > 0 && --process->fuse == 0;
    return !process->blown;
}

static void on_tick(void *subject) {
    struct process *process = subject;
    if (process->tick_us <= world.now_us)
        process->tick_us = 0;
}

void attend(struct process *process) {
    if (!process->core)
        return;
    uint64_t deadline_us = behaviour_of(process)->tick(process) * MS;
    if (process->blown) {
        kill_process(process);
    } else if (!process->tick_us || deadline_us < process->tick_us) {
        process->tick_us = MAX(deadline_us, world.now_us + 1);
        schedule(process->tick_us - world.now_us, process, on_tick, process);
    }
}

static bool is_a_fair_end(const End *end) {
    if (end->outcome == OUTCOME__FAILED && fixed_ranks_is_expected_failure(end->reason))
        return true;
    if (end->outcome == OUTCOME__STOPPED)
        return world.was_asked_to_stop || world.script.quirk == FINISHES_ALONE;
    if (strstr(end->reason, "not finite"))
        return world.turns_non_finite && end->needs_no_checkpoint;
    if (strstr(end->reason, "the disk is full"))
        return world.failed_save_count >= 3;
    return end->outcome == OUTCOME__FINISHED ||
           (world.has_lost_files && strstr(end->reason, "lost after training"));
}

void tell_supervisor(void *context, const Message *message) {
    struct process *process = context;
    if (message->body_case == MESSAGE__BODY_PROGRESS && *message->progress->notice)
        trace("process %" PRIu32 ": %s", process->index, message->progress->notice);
    if (message->body_case == MESSAGE__BODY_PROGRESS && process->role == REDUCER &&
        world.script.has_fixed_ranks && !process->blown)
        supervisor_handle_progress(process->machine, message->progress);
    if (message->body_case == MESSAGE__BODY_RELOAD && process->role == MEMBERSHIP &&
        take_effect(process))
        reloads_tell_supervisor(message->reload);
    if (message->body_case != MESSAGE__BODY_END || !take_effect(process))
        return;
    Outcome outcome = message->end->outcome;
    if (outcome == OUTCOME__STOPPED && process->role == MEMBERSHIP)
        fixed_ranks_check_stop();
    process->exit_kind = outcome == OUTCOME__STOPPED ? EXITED_SUCCESSFULLY : DIED;
    /* Its workers stay alive for an emergency checkpoint, and here for the next reducer. */
    bool has_drain_timed_out =
        process->is_draining && strstr(message->end->reason, "has not answered");
    if (has_drain_timed_out || (outcome == OUTCOME__STOPPED && process->role == REDUCER))
        process->blown = true; /* it has drained, and comes back as a new host */
    else if (is_a_fair_end(message->end))
        world.finished = true;
    else
        violation("the job ended badly: %s", message->end->reason);
}

void clear_processes(void) {
    for (size_t i = 0; i < world.process_count; i++)
        stop(world.processes[i]);
    clear_network();
    for (size_t i = 0; i < world.process_count; i++) {
        free(world.processes[i]->dialed);
        free(world.processes[i]);
    }
    free(world.processes);
}
