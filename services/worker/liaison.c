/* Joins a worker's core to its two threads and its GPU. */
#include <time.h>

#include "common/io/clock.h"
#include "services/worker/agent.h"
#include "services/worker/drilled.h"
#include "services/worker/gpu.h"

uint64_t deadline_after(int timeout_ms) {
    return timeout_ms < 0 ? UINT64_MAX : timeout_ms ? clock_ms() + timeout_ms : 0;
}

bool session_wait(reknit *job, uint64_t deadline_ms) {
    if (deadline_ms == UINT64_MAX)
        return pthread_cond_wait(&job->changed, &job->lock) == 0;
    const struct timespec deadline = {(time_t)(deadline_ms / 1000),
                                      (long)(deadline_ms % 1000) * 1000000};
    return deadline_ms &&
           pthread_cond_clockwait(&job->changed, &job->lock, CLOCK_MONOTONIC, &deadline) == 0;
}

void session_send(reknit *job, const Message *message, struct block *image) {
    pthread_mutex_lock(&job->lock);
    worker_send(job->core, message, image);
    pthread_mutex_unlock(&job->lock);
}

void session_redo(reknit *job, const char *reason) {
    pthread_mutex_lock(&job->lock);
    worker_trouble(job->core, job->task.generation, reason);
    pthread_mutex_unlock(&job->lock);
}

void session_attach(reknit *job) {
    if (!job->core)
        return;
    FixedRank storage, *fixed_rank = worker_get_fixed_rank(job->core, &storage);
    if (!job->has_started) {
        Attach *card = PART(Attach, attach, .id = job->id, .name = job->name, .gpu = "",
                            .fixed_rank = fixed_rank);
        agent_send(job->agent, WIRE(ATTACH, attach, card, worker_generation(job->core), 0), NULL,
                   0);
        return;
    }
    struct block *blocks[] = {job->control, job->host_tensors, gpu_tensors(job->gpu)};
    Attach *card =
        PART(Attach, attach, .id = job->id, .name = job->name, .model = &job->model,
             .max_shares = job->max_shares, .device_bytes = job->gpu ? blocks[2]->bytes : 0,
             .gpu = job->device->uuid, .ready_order = job->arena_order, .fixed_rank = fixed_rank);
    agent_send(job->agent, WIRE(ATTACH, attach, card, worker_generation(job->core), 0), blocks,
               job->gpu ? 3 : 2);
}

static bool awaits_rank(const reknit *job) {
    FixedRank fixed_rank;
    return worker_get_fixed_rank(job->core, &fixed_rank) && !fixed_rank.world_size;
}

void session_receive(reknit *job, const Message *message, struct block *image) {
    if (!job->core)
        return;
    bool had_no_rank = !job->has_started && awaits_rank(job);
    worker_receive(job->core, message, image);
    /* Attaching again begins a swap, in which membership learns the rank. */
    if (had_no_rank && !awaits_rank(job))
        session_attach(job);
}

void session_disconnected(reknit *job) {
    if (job->core)
        worker_disconnected(job->core);
}

/* A guest's agent is at work while its trainer's thread is still making this. */
static struct gpu *started_gpu(const reknit *job) {
    return job->has_started ? job->gpu : NULL;
}

/* The reducer knows only membership.stall, so another limit is told as all or nothing. */
static uint64_t trainer_busy_ms(const reknit *job) {
    uint64_t since_ms = job->busy_since_ms, patience_ms = job->patience_ms;
    uint64_t busy_ms = since_ms ? clock_ms() - since_ms : 0;
    if (!patience_ms)
        return busy_ms;
    return busy_ms >= patience_ms ? UINT64_MAX : 0;
}

void reknit_allow(reknit *job, uint64_t patience_ms) {
    job->busy_since_ms = clock_ms();
    job->patience_ms = patience_ms;
}

void session_attend(reknit *job, bool pulse_is_due) {
    if (!job->core)
        return;
    struct gpu *gpu = started_gpu(job);
    if (gpu)
        gpu_attend(gpu, job->core);
    bool is_news = atomic_exchange(&job->asked_to_leave, false);
    if (is_news)
        worker_leave(job->core);
    if (is_news || pulse_is_due) {
        uint64_t trainer_ms = trainer_busy_ms(job);
        uint64_t device_ms = gpu ? gpu_busy_ms(gpu) : 0;
        worker_pulse(job->core, MAX(trainer_ms, device_ms));
    }
}

void reknit_leave(reknit *job) {
    if (!job || !job->agent)
        return;
    job->asked_to_leave = true;
    agent_wake(job->agent);
}

static void send_to_reducer(void *context, const Message *message, struct block *image) {
    reknit *job = context;
    agent_send(job->agent, message, &image, image != NULL);
}

static void halt(void *context, Report *report) {
    gpu_halt(started_gpu(context), report);
}

static void planned(void *context, const Plan *plan, const struct assignment *assignment,
                    const struct hand *hands) {
    reknit *job = context;
    if (job->drilled)
        drilled_planned(job, plan);
    gpu_planned(job->gpu, plan, assignment, hands);
}

static void direct(void *context, const Message *message) {
    gpu_direct(((reknit *)context)->gpu, message);
}

static bool is_quiet(void *context) {
    return gpu_is_quiet(((reknit *)context)->gpu);
}

void session_introduce(reknit *job, struct worker_setup *setup) {
    setup->attempt = job->attempt;
    setup->host_worker_count = job->host_worker_count;
    setup->has_fixed_rank = setup->settings->workers.on_failure == ON_FAILURE_REPLACE &&
                            (!setup->notes || job->schedule.is_per_worker);
    const struct worker_ports ports = {job, send_to_reducer, halt, planned, direct, is_quiet};
    pthread_mutex_lock(&job->lock);
    job->has_started = setup->notes;
    if (job->core)
        worker_enrol(job->core, setup);
    else
        job->core = worker_new(&ports, setup);
    session_attach(job);
    pthread_mutex_unlock(&job->lock);
    agent_wake(job->agent);
}

void session_become_guest(reknit *job) {
    if (!job->core)
        session_introduce(job, &(struct worker_setup){.id = job->id,
                                                      .name = job->name,
                                                      .compute = "",
                                                      .gpu = "",
                                                      .settings = &job->assignment.settings});
}
