/* The fault of slow storage: history writes block membership, and checkpoint I/O completes late. */
#include "common/base/pace.h"
#include "services/membership/core.h"
#include "tests/sim/sim.h"

enum { MAX_LATENCY_MS = 5 * LEASE_MS, MAX_SLOW_OPERATIONS = 4 };

void start_slow_storage(void) {
    world.slow_operation_count = 1 + (uint32_t)draw(MAX_SLOW_OPERATIONS);
}

uint64_t draw_storage_latency_us(void) {
    if (!world.slow_operation_count || one_in(2))
        return 0;
    world.slow_operation_count--;
    return draw(MAX_LATENCY_MS * MS);
}

static void set_flag(void *flag) {
    *(bool *)flag = true;
}

/* The other processes run in a nested loop, while the core is suspended inside its port as the real
 * one is. Heartbeats are sent as by the service's keepalive thread. */
void block_on_storage(struct process *membership) {
    uint64_t end_us = world.now_us + draw_storage_latency_us();
    if (end_us == world.now_us)
        return;
    trace("membership is blocked on storage until %.3f", (double)end_us / MS);
    for (size_t i = 0; i < world.process_count; i++) {
        const struct process *process = world.processes[i];
        world.may_lose_newcomer |=
            (process->role == REDUCER || process->role == BUFFERS) && !process->has_lease;
    }
    membership->is_blocked = true;
    while (world.now_us < end_us) {
        bool is_due = false;
        schedule(MIN(pace_interval_ms(LEASE_MS) * MS, end_us - world.now_us), NULL, set_flag,
                 &is_due);
        while (!is_due)
            run_next_event();
        membership_send_heartbeats(membership->core, "");
    }
    membership->is_blocked = false;
    world.running = membership;
    release_held_events(membership);
}
