/* A stand-in for the library's agent thread, and for the process around it. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/pace.h"
#include "common/io/lifeline.h"
#include "services/worker/agent.h"
#include "tests/sim/fixed_ranks.h"

struct agent {
    struct process *process;
    bool is_connected;
    struct pace pace;
};

struct agent *agent_start(reknit *job, const char *channel_name, struct error *error) {
    (void)job, (void)channel_name, (void)error;
    struct agent *agent = allocate(1, sizeof *agent);
    agent->process = world.running;
    return agent;
}

void agent_stop(struct agent *agent) {
    (void)agent;
}

void agent_free(struct agent *agent) {
    free(agent);
}

void agent_wake(struct agent *agent) {
    (void)agent; /* it attends to the job after every event anyway */
}

void agent_send(struct agent *agent, const Message *message, struct block *const *blocks,
                size_t block_count) {
    fixed_ranks_check_sent(agent->process, message);
    if (agent->is_connected)
        send_on(agent->process->uplink, agent->process, message, NULL, blocks, block_count);
}

static void set_environment(const struct process *process) {
    static char name[64], attempt[64], worker_count[64];
    static char settings[8192];
    snprintf(name, sizeof name, ENV_WORKER "=%" PRIu32, get_name_index(process));
    snprintf(attempt, sizeof attempt, ENV_ATTEMPT "=%" PRIu64, process->attempt);
    snprintf(worker_count, sizeof worker_count, ENV_HOST_WORKER_COUNT "=%" PRIu64,
             world.settings.workers.count);
    snprintf(settings, sizeof settings, ENV_SETTINGS "=%s", world.settings_text);
    static char *variables[] = {
        name, attempt, worker_count, settings, ENV_CHANNEL "=sim", ENV_ORDINAL "=0", NULL};
    environ = variables;
}

static void start(struct process *process) {
    set_environment(process);
    trainer_start(process);
    process->uplink = dial(process, world.machines[process->machine].reducer);
}

static void arrive(struct process *process, const struct arrival *arrival) {
    reknit *job = process->core;
    if (arrival->kind == CONNECTED) {
        job->agent->is_connected = true;
        session_attach(job);
    } else if (arrival->kind == LOST) {
        job->agent->is_connected = false;
        session_disconnected(job);
        process->uplink = dial(process, world.machines[process->machine].reducer);
    } else {
        session_receive(job, arrival->parcel->message, arrival->blocks[0]);
        arrival->parcel->release(arrival->parcel);
        trainer_wake(process, draw(100));
    }
}

static uint64_t tick(struct process *process) {
    reknit *job = process->core;
    session_attend(job, pace_beat(&job->agent->pace, now_ms(), LEASE_MS));
    return pace_next_beat_ms(&job->agent->pace, LEASE_MS);
}

static void stop(struct process *process) {
    reknit_close(process->core);
    free(process->trainer);
    free(process->agenda);
}

const struct behaviour worker_behaviour = {start, arrive, tick, stop};

void worker_ask_to_leave(struct process *worker) {
    reknit_leave(worker->core);
}
