#include "services/worker/agent.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/base/pace.h"
#include "common/base/thread.h"
#include "common/io/channel.h"
#include "common/io/clock.h"
#include "common/io/loop.h"
#include "common/io/shared_memory.h"
#include "common/io/vigil.h"

enum { FIRST_REDIAL_MS = 1, LAST_REDIAL_MS = 100 };

struct agent {
    reknit *job;
    char *channel_name;
    pthread_t thread;
    struct loop *loop;
    int doorbell;
    struct watch *doorbell_watch;
    atomic_bool stopping;

    /* Changed only by the thread, with the job's lock held. */
    struct channel *channel;
    struct watch *channel_watch;

    uint64_t lease_ms, lost_ms;
    struct error version_mismatch; /* empty unless the reducer has another wire version */
    struct pace pace;
};

void agent_wake(struct agent *agent) {
    eventfd_write(agent->doorbell, 1);
}

static void on_doorbell(void *context) {
    struct agent *agent = context;
    eventfd_t rings = 0;
    eventfd_read(agent->doorbell, &rings);
}

void agent_send(struct agent *agent, const Message *message, struct block *const *blocks,
                size_t block_count) {
    if (!agent->channel)
        return;
    int descriptors[CHANNEL_MAX_DESCRIPTORS];
    for (size_t i = 0; i < block_count; i++)
        descriptors[i] = blocks[i]->descriptor;
    channel_send(agent->channel, message, descriptors, block_count);
    watch_writable(agent->channel_watch, channel_flush(agent->channel));
}

static void hang_up(struct agent *agent) {
    watch_end(agent->channel_watch);
    channel_free(agent->channel);
    agent->channel = NULL;
    agent->channel_watch = NULL;
    agent->lost_ms = clock_ms();
}

static void deliver(struct agent *agent, struct delivery *delivery) {
    const Message *message = delivery->message;
    struct block *image = NULL;
    struct error error;
    if (delivery->descriptor_count) {
        image = shared_memory_view(delivery->descriptors[0], &error);
        delivery->descriptors[0] = -1;
    }
    delivery_close(delivery);
    if (message->version != WIRE_VERSION)
        wire_describe_library_mismatch(WIRE_VERSION, message->version, &agent->version_mismatch);
    else if (message->body_case == MESSAGE__BODY_PING)
        agent->lease_ms = message->ping->lease_ms;
    else
        session_receive(agent->job, message, image);
    block_drop(image);
}

static void on_channel(void *context) {
    struct agent *agent = context;
    reknit *job = agent->job;
    pthread_mutex_lock(&job->lock);
    watch_writable(agent->channel_watch, channel_flush(agent->channel));
    struct delivery delivery;
    enum channel_state state;
    while ((state = channel_receive(agent->channel, &delivery)) == CHANNEL_DELIVERED)
        deliver(agent, &delivery);
    if (state == CHANNEL_CLOSED) {
        hang_up(agent);
        session_disconnected(job);
    }
    pthread_mutex_unlock(&job->lock);
    pthread_cond_signal(&job->changed);
}

static void dial(struct agent *agent) {
    struct error ignored;
    int descriptor = channel_connect(agent->channel_name, &ignored);
    if (descriptor < 0)
        return;
    agent->channel = channel_new(descriptor);
    agent->channel_watch = loop_watch(agent->loop, descriptor, on_channel, agent);
    session_attach(agent->job);
}

static int sleep_ms(const struct agent *agent, uint64_t now_ms) {
    if (agent->channel)
        return (int)(pace_next_beat_ms(&agent->pace, agent->lease_ms) - now_ms);
    /* A replacement is usually there within milliseconds, so the first tries come quickly. */
    return (int)MIN(FIRST_REDIAL_MS + (now_ms - MIN(now_ms, agent->lost_ms)) / 8, LAST_REDIAL_MS);
}

static void *run(void *argument) {
    struct agent *agent = argument;
    bool has_given_sign = false;
    while (!agent->stopping) {
        uint64_t now_ms = clock_ms();
        pthread_mutex_lock(&agent->job->lock);
        if (!agent->channel)
            dial(agent);
        if (agent->job->has_started && !has_given_sign) {
            vigil_give_sign(&arena_notes(&agent->job->arena)->sign_of_life);
            has_given_sign = true;
        }
        if (agent->job->core && *agent->version_mismatch.text) {
            worker_fail(agent->job->core, agent->version_mismatch.text);
            pthread_cond_signal(&agent->job->changed);
        }
        session_attend(agent->job, pace_beat(&agent->pace, now_ms, agent->lease_ms));
        pthread_mutex_unlock(&agent->job->lock);
        loop_turn(agent->loop, sleep_ms(agent, now_ms));
    }
    return NULL;
}

void agent_free(struct agent *agent) {
    watch_end(agent->doorbell_watch);
    loop_free(agent->loop);
    if (agent->doorbell >= 0)
        close(agent->doorbell);
    free(agent->channel_name);
    free(agent);
}

struct agent *agent_start(reknit *job, const char *channel_name, struct error *error) {
    struct agent *agent = allocate(1, sizeof *agent);
    agent->job = job;
    agent->channel_name = copy_text(channel_name);
    agent->lease_ms = job->assignment.settings.membership.lease_ms;
    agent->lost_ms = clock_ms();
    agent->doorbell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (agent->doorbell < 0)
        error_set_errno(error, "cannot make an eventfd");
    else
        agent->loop = loop_new(error);
    if (agent->loop)
        agent->doorbell_watch = loop_watch(agent->loop, agent->doorbell, on_doorbell, agent);
    if (agent->loop && thread_start(&agent->thread, run, agent, error))
        return agent;
    agent_free(agent);
    return NULL;
}

void agent_stop(struct agent *agent) {
    agent->stopping = true;
    agent_wake(agent);
    pthread_join(agent->thread, NULL);
    hang_up(agent);
}
