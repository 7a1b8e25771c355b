/* Faults come after a random number of messages, so they land where the protocol is busy. */
#include <inttypes.h>

#include "services/reducer/core.h"
#include "tests/sim/fixed_ranks.h"

static struct process *pick(enum role role) {
    struct process *picked = NULL;
    uint64_t seen = 0;
    for (size_t i = 0; i < world.process_count; i++)
        if (world.processes[i]->role == role && world.processes[i]->core && one_in(++seen))
            picked = world.processes[i];
    return picked;
}

/* Some pass unnoticed, and some outlast a lease. */
static uint64_t draw_duration_us(void) {
    return one_in(3) ? draw(10 * MS) : draw(3 * LEASE_MS * MS);
}

static void thaw(void *subject) {
    struct process *process = subject;
    process->frozen = false;
    release_held_events(process);
}

void freeze_process(struct process *process, uint64_t duration_us) {
    process->frozen = true;
    schedule(duration_us, NULL, thaw, process);
}

static void kill_all(bool (*matches)(const struct process *, const struct process *),
                     const struct process *example) {
    for (size_t i = 0, count = world.process_count; i < count; i++)
        if (matches(world.processes[i], example))
            kill_process(world.processes[i]);
}

static bool on_same_machine(const struct process *a, const struct process *b) {
    return a->machine == b->machine;
}

static bool in_same_role(const struct process *a, const struct process *b) {
    return a->role == b->role;
}

static void lose_directory(void) {
    if (world.membership)
        kill_process(world.membership);
    history_lose();
    if (one_in(2)) {
        world.has_lost_files = true;
        disk_remove_all(false);
    }
}

/* As when a job is started again from a copy of its checkpoints. */
static void keep_only_checkpoints(void) {
    for (size_t i = 0, count = world.process_count; i < count; i++)
        kill_process(world.processes[i]);
    history_lose();
}

static void partition(void) {
    uint32_t a = (uint32_t)draw(world.machine_count);
    uint32_t b = (uint32_t)draw(world.machine_count);
    uint64_t duration_us = draw_duration_us();
    block_path(a, b, duration_us);
    if (one_in(2))
        block_path(b, a, duration_us);
}

static void reload(void) {
    struct settings settings = world.settings;
    settings.reducer.bucket_bytes = draw(400);
    settings.reducer.chunk_bytes = 128 << draw(2);
    settings.checkpoint.every = draw(4);
    settings.trainer.learning_rate = reloads_get_next_version();
    request_reload(&settings);
}

static void join(void) {
    if (!world.script.has_fixed_ranks && (one_in(2) || world.machine_count > MAX_HOSTS))
        start_process(WORKER, 1 + (uint32_t)draw(world.machine_count - 1));
    else
        start_host(world.machine_count++, draw(3));
}

static void strike(struct process *victim, uint64_t kind) {
    if (kind < 3) {
        kill_process(victim);
    } else if (kind < 6) {
        victim->fuse = 1 + (int)draw(12);
    } else if (kind < 9) {
        freeze_process(victim, draw_duration_us());
    } else if (kind == 9) {
        kill_all(one_in(2) ? on_same_machine : in_same_role, victim);
        if (victim->role == WORKER && one_in(2))
            disk_damage_best(); /* which is when it matters */
    } else if (victim->role == WORKER && kind == 10) {
        trainer_hang(victim, draw(2 * STALL_MS * MS));
    } else if (victim->role == WORKER) {
        worker_ask_to_leave(victim);
    } else if (victim->role == REDUCER && world.script.has_fixed_ranks) {
        supervisor_inject_fault();
    } else if (victim->role == REDUCER && !victim->frozen) {
        victim->is_draining = true;
        reducer_drain(victim->core);
        if (one_in(4))
            block_path(0, victim->machine, draw(6 * LEASE_MS * MS));
    } else if (victim->role == MEMBERSHIP) {
        (one_in(3) ? keep_only_checkpoints : lose_directory)();
    } else if (victim->role == BUFFERS && world.script.meets) {
        request_stop();
    }
}

/* A finish and an adjournment are over in a few messages, which few faults would hit by chance. */
void faults_note_commit(uint64_t step) {
    const struct script *script = &world.script;
    if (script->saves_faults &&
        step == (script->finish_step ? script->finish_step : world.settings.steps))
        world.messages_until_fault = MIN(world.messages_until_fault, draw(world.fault_spacing));
}

void maybe_inject_fault(void) {
    if (!world.faults_left || world.messages_until_fault)
        return;
    static void (*const upsets[])(void) = {
        start_slow_storage,    partition,        partition, reset_some_connection,
        reset_some_connection, disk_damage_best, reload,    join};
    static const enum role roles[] = {WORKER,     WORKER,     REDUCER, REDUCER,
                                      MEMBERSHIP, MEMBERSHIP, BUFFERS};
    uint64_t kind = draw(12 + COUNT_OF(upsets));
    struct process *victim = pick(roles[draw(COUNT_OF(roles))]);
    trace("fault %" PRIu64 ", process %" PRIu32, kind, victim ? victim->index : 0);
    if (world.fault_mode == STORAGE_FAULTS)
        start_slow_storage();
    else if (world.script.has_fixed_ranks && one_in(world.fault_mode == ANY_FAULTS ? 6 : 2))
        supervisor_inject_fault();
    else if (world.fault_mode != ANY_FAULTS)
        survivors_inject_fault();
    else if (kind >= 12)
        upsets[kind - 12]();
    else if (victim)
        strike(victim, kind);

    world.faults++;
    world.faults_left--;
    world.quiet_since_us = world.now_us;
    world.messages_until_fault = draw(one_in(3) ? 10 : world.fault_spacing);
}
