#include "services/buffers/plugin_host.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

#include "common/io/channel.h"
#include "services/buffers/poll.h"
#include "services/buffers/reknit_policy.h"

#define POLICY_SYMBOL "reknit_policy_v1"

/* All its memory is kept from step to step. */
struct host {
    struct channel *channel;
    const reknit_policy *policy;
    void *state;

    struct poll poll;
    struct decoder decoders[MAX_SHARES];
    double weights[MAX_SHARES];
    uint8_t *packed;
    size_t packed_capacity;

    reknit_policy_buffer *buffers;
    const void **ballots; /* by buffer, then share */
    uint8_t *outputs;
    size_t buffer_capacity, ballot_capacity, output_capacity;

    Value *values;
    Value **pointers;
    size_t value_capacity, pointer_capacity;
};

static short await_channel(short events, int timeout_ms) {
    struct pollfd wanted = {.fd = PLUGIN_HOST_CHANNEL, .events = events};
    poll(&wanted, 1, timeout_ms);
    return wanted.revents;
}

static void say(struct host *host, const Message *message) {
    channel_send(host->channel, message, NULL, 0);
    while (channel_flush(host->channel))
        await_channel(POLLOUT, -1);
}

/* NULL once the service has hung up. */
static const Message *hear(struct host *host) {
    struct delivery delivery;
    enum channel_state state;
    while ((state = channel_receive(host->channel, &delivery)) == CHANNEL_EMPTY)
        await_channel(POLLIN, -1);
    return state == CHANNEL_DELIVERED ? delivery.message : NULL;
}

/* A channel's message lasts only until the next one. */
static void keep_share(struct host *host, const Message *message) {
    const ShareValues *given = message->share_values;
    size_t bytes = message__get_packed_size(message);
    host->packed = reserve(host->packed, &host->packed_capacity, bytes, 1);
    message__pack(message, host->packed);
    const Message *copy = wire_decode(&host->decoders[given->share], host->packed, bytes);
    if (!copy)
        abort();
    host->poll.share_count = given->shares;
    host->poll.shares[given->share] = copy->share_values;
    host->weights[given->share] = given->weight;
}

static void make_room(struct host *host, const ShareValues *leads) {
    size_t count = leads->n_values;
    host->outputs = reserve(host->outputs, &host->output_capacity, poll_room_bytes(&host->poll), 1);
    host->buffers = reserve(host->buffers, &host->buffer_capacity, count, sizeof *host->buffers);
    host->ballots = reserve(host->ballots, &host->ballot_capacity, count * host->poll.share_count,
                            sizeof *host->ballots);
    host->values = reserve(host->values, &host->value_capacity, count, sizeof *host->values);
    host->pointers = reserve(host->pointers, &host->pointer_capacity, count, sizeof(Value *));
}

static reknit_policy_buffer describe(const struct poll *poll, const Value *lead,
                                     const void **ballots, void *output) {
    const ValueRule *rule = lead->rule;
    reknit_policy_buffer buffer = {.name = rule->name,
                                   .dtype = (reknit_dtype)rule->dtype,
                                   .ndim = (int)rule->n_shape,
                                   .elements = lead_elements(lead),
                                   .bytes = lead_bytes(lead),
                                   .changed = poll_is_changed(poll, lead),
                                   .committed = rule->committed.data,
                                   .shares = ballots,
                                   .merged = output};
    for (size_t i = 0; i < rule->n_shape; i++)
        buffer.shape[i] = (int64_t)rule->shape[i];
    for (uint32_t share = 0; share < poll->share_count; share++)
        ballots[share] = poll_ballot(poll, share, lead);
    memcpy(output, buffer.committed, buffer.bytes);
    return buffer;
}

static bool merge(struct host *host, uint64_t step, struct error *error) {
    const struct poll *poll = &host->poll;
    const ShareValues *leads = poll->shares[0];
    make_room(host, leads);
    Values *answer = PART(Values, values, .values = host->pointers);
    uint8_t *output = host->outputs;
    for (size_t i = 0; i < leads->n_values; i++) {
        const Value *lead = leads->values[i];
        host->buffers[i] = describe(poll, lead, host->ballots + i * poll->share_count, output);
        host->values[i] =
            *PART(Value, value, .tensor = lead->tensor, .data = {lead_bytes(lead), output});
        if (host->buffers[i].changed)
            answer->values[answer->n_values++] = &host->values[i];
        output += lead_room_bytes(lead);
    }
    const char *complaint = host->policy->merge(
        host->state, &(reknit_policy_step){step, poll->share_count, host->weights, leads->n_values,
                                           host->buffers});
    if (complaint)
        return fail(error, "it failed: %s", complaint);
    say(host, WIRE(VALUES, values, answer, 0, step));
    return true;
}

static bool serve(struct host *host, struct error *error) {
    for (const Message *message; (message = hear(host));) {
        keep_share(host, message);
        bool is_last = message->share_values->share + 1 == message->share_values->shares;
        if (is_last && !merge(host, message->step, error))
            return false;
    }
    if (host->policy->close)
        host->policy->close(host->state);
    return true;
}

static bool load(struct host *host, const char *path, const char *argument, struct error *error) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return fail(error, "it cannot be loaded: %s", dlerror());
    host->policy = dlsym(library, POLICY_SYMBOL);
    if (!host->policy || !host->policy->merge)
        return fail(error, "it defines no " POLICY_SYMBOL " with a merge function");
    const char *complaint = host->policy->open ? host->policy->open(argument, &host->state) : NULL;
    return !complaint || fail(error, "it failed to open: %s", complaint);
}

int plugin_host_run(const char *path, const char *argument) {
    prctl(PR_SET_NAME, "reknit-plugin");
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    /* The service may have died before that was asked for. */
    if (await_channel(0, 0) || fcntl(PLUGIN_HOST_CHANNEL, F_SETFD, FD_CLOEXEC) != 0)
        return EXIT_BAD_INPUT;

    static struct host host; /* freed by the end of the process */
    host.channel = channel_new(PLUGIN_HOST_CHANNEL);
    struct error error;
    if (load(&host, path, argument, &error) && serve(&host, &error))
        return EXIT_OK;
    error.text[strcspn(error.text, "\n")] = '\0';
    End *end = PART(End, end, .outcome = OUTCOME__FAILED, .reason = error.text);
    say(&host, WIRE(END, end, end, 0, 0));
    return EXIT_JOB_FAILED;
}
