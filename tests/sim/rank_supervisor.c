/* A host's supervisor of fixed ranks: it replaces one rank, or begins another attempt. */
#include <stdlib.h>

#include "services/reducer/core.h"
#include "tests/sim/fixed_ranks.h"

enum { MAX_LOCAL_RANKS = 3, NAMES_PER_HOST = 1000 };

static struct supervisor {
    uint32_t machine;
    bool is_running, is_scheduled, is_draining, is_stopping;
    uint64_t attempt;
    RecoveryMode mode;
    struct process *workers[MAX_LOCAL_RANKS]; /* NULL once its exit has been handled */

    /* From the reducer's last Progress. */
    uint64_t reported_attempt;
    RecoveryMode reported_mode;
    bool has_reported_mode, is_unresponsive[MAX_LOCAL_RANKS];
} supervisors[MAX_HOSTS + 1];

static void start_worker(struct supervisor *s, uint32_t local_rank) {
    struct process *worker = s->workers[local_rank] = start_process(WORKER, s->machine);
    /* Workers sort by name as their reducers do. */
    worker->name_index =
        world.machines[s->machine].first_reducer_index * NAMES_PER_HOST + local_rank;
    worker->attempt = s->attempt;
}

static void kill_workers(struct supervisor *s) {
    for (uint32_t i = 0; i < world.settings.workers.count; i++) {
        if (s->workers[i])
            kill_process(s->workers[i]);
        s->workers[i] = NULL;
    }
}

static void restart_all_ranks(struct supervisor *s, uint64_t attempt) {
    trace("the supervisor of machine %u begins attempt %u", s->machine, (unsigned)attempt);
    kill_workers(s);
    s->attempt = attempt;
    s->mode = RECOVERY_MODE__RESTART_ALL_RANKS;
    for (uint32_t i = 0; i < world.settings.workers.count; i++)
        start_worker(s, i);
}

static bool is_ending(const struct supervisor *s) {
    return s->is_draining || s->is_stopping;
}

static void handle_exits(struct supervisor *s) {
    for (uint32_t i = 0; i < world.settings.workers.count; i++) {
        const struct process *worker = s->workers[i];
        if (!worker || worker->alive)
            continue;
        s->workers[i] = NULL;
        bool restarts_all = s->mode == RECOVERY_MODE__RESTART_ALL_RANKS;
        if (is_ending(s) || (restarts_all && worker->exit_kind == EXITED_SUCCESSFULLY))
            continue;
        if (restarts_all || worker->exit_kind == REQUESTED_RESTART)
            restart_all_ranks(s, s->attempt + 1);
        else
            start_worker(s, i);
    }
}

static void handle_reports(struct supervisor *s) {
    if (s->reported_attempt >= s->attempt && s->has_reported_mode)
        s->mode = s->reported_mode;
    s->has_reported_mode = false;
    if (s->reported_attempt > s->attempt && !is_ending(s))
        restart_all_ranks(s, s->reported_attempt);
}

/* A signal is sent again to the replacement of the process that it was for. */
static void forward_requests(const struct supervisor *s) {
    struct process *reducer = world.machines[s->machine].reducer;
    if (s->is_draining && reducer && !reducer->frozen && !reducer->is_draining) {
        reducer->is_draining = true;
        reducer_drain(reducer->core);
        attend(reducer);
    }
    if (s->is_stopping && world.membership && !world.membership->is_blocked)
        request_stop();
}

static void advance_supervisor(void *subject) {
    struct supervisor *s = subject;
    s->is_scheduled = false;
    if (!s->is_running || world.finished)
        return;
    if (one_in(2))
        handle_reports(s);
    handle_exits(s);
    handle_reports(s);
    forward_requests(s);
}

static void wake_supervisor(struct supervisor *s) {
    if (!s->is_scheduled)
        schedule(world.faults_left && one_in(8) ? draw(5 * MS) : draw(200), NULL,
                 advance_supervisor, s);
    s->is_scheduled = true;
}

void supervisor_start(uint32_t machine) {
    struct supervisor *s = &supervisors[machine];
    /* As under `reknit launch`, or `reknit run`. */
    *s = (struct supervisor){.machine = machine,
                             .is_running = true,
                             .mode = fixed_ranks_hash(0, SALT_LAUNCH) % 2
                                         ? RECOVERY_MODE__RESTART_ALL_RANKS
                                         : RECOVERY_MODE__RESTART_WORKER};
    start_process(REDUCER, machine);
    for (uint32_t i = 0; i < world.settings.workers.count; i++)
        start_worker(s, i);
}

static void replace_host(void *subject) {
    const struct supervisor *s = subject;
    if (one_in(2))
        world.machines[s->machine].first_reducer_index = 0; /* it gets another name */
    world.quiet_since_us = world.now_us;
    supervisor_start(s->machine);
}

static void lose_host(uint32_t machine) {
    struct supervisor *s = &supervisors[machine];
    if (!s->is_running || s->is_stopping)
        return;
    s->is_running = false;
    kill_workers(s);
    for (size_t i = 0; i < world.process_count; i++)
        if (world.processes[i]->machine == machine)
            kill_process(world.processes[i]);
    bool exceeds_timeout = machine > 1 && one_in(3);
    world.ranks.has_absent_host |= exceeds_timeout;
    schedule(draw(2 * LEASE_MS * MS) +
                 (exceeds_timeout
                      ? (1 + draw(3)) * (world.settings.workers.start_timeout_ms + LEASE_MS) * MS
                      : 0),
             NULL, replace_host, s);
}

void supervisor_handle_exit(const struct process *process) {
    struct supervisor *s = &supervisors[process->machine];
    if (process->role == WORKER && world.fault_mode == SERVICE_FAULTS && !world.was_asked_to_stop &&
        world.machine_count == world.settings.hosts + 1 &&
        process->exit_kind != EXITED_SUCCESSFULLY)
        violation("the death of a service restarted the rank in process %u", process->index);
    world.ranks.has_lost_rank |= process->role == WORKER;
    world.ranks.has_lost_reducer |= process->role == REDUCER;
    if (process->role == WORKER)
        wake_supervisor(s);
    else if (s->is_running && process->exit_kind == EXITED_SUCCESSFULLY && !s->is_stopping)
        lose_host(process->machine);
    else if (s->is_running)
        start_process(REDUCER, process->machine);
}

static void kill_unresponsive_worker(void *subject) {
    if (!world.finished)
        kill_process(subject);
}

void supervisor_handle_progress(uint32_t machine, const Progress *progress) {
    struct supervisor *s = &supervisors[machine];
    s->reported_attempt = progress->attempt;
    s->has_reported_mode = progress->has_recovery_mode;
    s->reported_mode = progress->recovery_mode;
    for (uint32_t i = 0; i < world.settings.workers.count && progress->attempt >= s->attempt; i++) {
        bool is_listed = false;
        for (size_t j = 0; j < progress->n_unresponsive_workers; j++)
            is_listed |= strtoul(progress->unresponsive_workers[j], NULL, 10) % NAMES_PER_HOST == i;
        if (is_listed && !s->is_unresponsive[i] && s->workers[i])
            schedule(draw(200), NULL, kill_unresponsive_worker, s->workers[i]);
        s->is_unresponsive[i] = is_listed;
    }
    wake_supervisor(s);
}

/* A trainer without extras gets the signal itself, and exits. */
static void signal_supervisor(struct supervisor *s) {
    if (s->mode == RECOVERY_MODE__RESTART_ALL_RANKS)
        kill_workers(s);
    wake_supervisor(s);
}

static void drain_host(uint32_t machine) {
    struct supervisor *s = &supervisors[machine];
    if (machine == 1 || !s->is_running || is_ending(s))
        return;
    s->is_draining = true;
    world.ranks.drained_host_count++;
    if (fixed_ranks_have_extras() && one_in(2))
        wake_supervisor(s); /* only the reducer gets the signal */
    else
        signal_supervisor(s);
}

/* The first host's supervisor also runs membership. */
static void stop_job(void) {
    struct supervisor *s = &supervisors[1];
    if (!s->is_running)
        return;
    s->is_stopping = world.was_asked_to_stop = true;
    world.is_disk_full |= one_in(4);
    signal_supervisor(s);
}

/* It never thaws, so only its supervisor can end it. Nothing notices a rank that has not attached
 * to its present reducer, and the job then times out only if another rank is there. */
static void freeze_rank(const struct supervisor *s) {
    struct process *worker = s->workers[draw(world.settings.workers.count)];
    if (worker && worker->rank_assignment && worker->rank_assignment->world_size > 1 &&
        !world.ranks.has_frozen_rank)
        worker->frozen = world.ranks.has_frozen_rank = true;
}

/* A restarted membership may hear from the new host before those that have the ranks. */
static void add_host(void) {
    supervisor_start(world.machine_count++);
    if (world.fault_mode == SERVICE_FAULTS && one_in(2))
        survivors_inject_fault();
}

void supervisor_inject_fault(void) {
    uint32_t machine = 1 + (uint32_t)draw(world.machine_count - 1);
    if (world.fault_mode == LATE_SURVIVORS ||
        (world.fault_mode == SERVICE_FAULTS && history_now().step && one_in(2)))
        add_host();
    else if (one_in(4) || world.fault_mode == SERVICE_FAULTS)
        stop_job();
    else if (one_in(8))
        freeze_rank(&supervisors[machine]);
    else if (one_in(2))
        drain_host(machine);
    else
        lose_host(machine);
}
