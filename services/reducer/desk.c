#include <stdlib.h>
#include <sys/pidfd.h>
#include <unistd.h>

#include "common/io/channel.h"
#include "common/io/clock.h"
#include "common/io/files.h"
#include "common/io/log.h"
#include "common/io/shared_memory.h"
#include "common/io/vigil.h"
#include "common/model/arena.h"
#include "services/reducer/shell.h"

/* A process that has opened the library. */
struct visitor {
    struct shell *shell;
    struct visitor *next;
    struct channel *channel;
    int socket, process, gpu_memory; /* descriptors, or -1 */
    struct block *control;           /* holds the sign that the vigil waits on */
    struct vigil *vigil;
    pid_t process_group;
    bool has_other_version;
    struct watch *channel_watch, *process_watch;
};

static void free_visitor(struct visitor *visitor) {
    struct visitor **link = &visitor->shell->visitors;
    while (*link != visitor)
        link = &(*link)->next;
    *link = visitor->next;
    watch_end(visitor->channel_watch);
    watch_end(visitor->process_watch);
    vigil_end(visitor->vigil);
    block_drop(visitor->control);
    channel_free(visitor->channel);
    close_if_open(visitor->process);
    close_if_open(visitor->gpu_memory);
    free(visitor);
}

static int take_descriptor(struct delivery *delivery, size_t index) {
    int descriptor = index < delivery->descriptor_count ? delivery->descriptors[index] : -1;
    delivery->descriptors[index] = -1;
    return descriptor;
}

/* Without one a death is only seen later. */
static void begin_vigil(struct visitor *visitor, struct block *control) {
    if (visitor->control || !control || control->bytes < sizeof(struct arena_notes))
        return;
    struct error error;
    struct arena_notes *notes = arena_notes(&(struct arena){.control = control->data});
    visitor->control = block_hold(control);
    visitor->vigil = vigil_begin(&notes->sign_of_life, visitor->socket, &error);
    if (!visitor->vigil)
        log_line("%s", error.text);
}

static void report_rejection(const struct visitor *visitor, char *reason) {
    WorkerRejection *rejection =
        PART(WorkerRejection, worker_rejection, .process_group = (uint32_t)visitor->process_group,
             .reason = reason, .was_notified = !visitor->has_other_version);
    service_tell_supervisor(&visitor->shell->service,
                            WIRE(WORKER_REJECTION, worker_rejection, rejection, 0, 0));
}

/* Such a library discards every message of ours, so the supervisor has to end its process. */
static void reject_wire_version(struct visitor *visitor, uint32_t version) {
    if (visitor->has_other_version)
        return;
    visitor->has_other_version = true;
    struct error reason;
    wire_describe_library_mismatch(version, WIRE_VERSION, &reason);
    report_rejection(visitor, reason.text);
}

static void deliver(struct visitor *visitor, struct delivery *delivery) {
    if (delivery->message->version != WIRE_VERSION) {
        reject_wire_version(visitor, delivery->message->version);
        delivery_close(delivery);
        return;
    }
    bool is_attach = delivery->message->body_case == MESSAGE__BODY_ATTACH;
    struct block *blocks[2] = {NULL, NULL};
    for (size_t i = 0; i < MIN(delivery->descriptor_count, COUNT_OF(blocks)); i++) {
        struct error error;
        int descriptor = take_descriptor(delivery, i);
        blocks[i] = is_attach ? shared_memory_map(descriptor, &error)
                              : shared_memory_view(descriptor, &error);
        if (!blocks[i])
            log_line("%s", error.text);
    }
    if (is_attach)
        begin_vigil(visitor, blocks[0]);
    if (is_attach) {
        close_if_open(visitor->gpu_memory);
        visitor->gpu_memory = take_descriptor(delivery, 2);
    }
    delivery_close(delivery);
    reducer_from_worker(visitor->shell->core, visitor, delivery->message, blocks, clock_ms());
    block_drop(blocks[0]);
    block_drop(blocks[1]);
}

static enum channel_state read_channel(struct visitor *visitor) {
    struct delivery delivery;
    enum channel_state state;
    while ((state = channel_receive(visitor->channel, &delivery)) == CHANNEL_DELIVERED)
        deliver(visitor, &delivery);
    return state;
}

/* Its last words may be the only image of the state. */
static void on_gone(void *context) {
    struct visitor *visitor = context;
    read_channel(visitor);
    reducer_worker_gone(visitor->shell->core, visitor);
    free_visitor(visitor);
}

static void on_channel(void *context) {
    struct visitor *visitor = context;
    watch_writable(visitor->channel_watch, channel_flush(visitor->channel));
    if (read_channel(visitor) == CHANNEL_CLOSED)
        on_gone(visitor);
}

static void on_knock(void *context) {
    struct shell *shell = context;
    pid_t pid = 0;
    int descriptor = channel_accept(shell->desk, &pid);
    if (descriptor < 0)
        return;
    struct visitor *visitor = allocate(1, sizeof *visitor);
    /* A child that the worker forked may hold the channel open, so its process is watched too. */
    *visitor = (struct visitor){.shell = shell,
                                .next = shell->visitors,
                                .channel = channel_new(descriptor),
                                .socket = descriptor,
                                .process = pidfd_open(pid, 0),
                                .process_group = getpgid(pid),
                                .gpu_memory = -1};
    shell->visitors = visitor;
    visitor->channel_watch = loop_watch(shell->service.loop, descriptor, on_channel, visitor);
    if (visitor->process >= 0)
        visitor->process_watch =
            loop_watch(shell->service.loop, visitor->process, on_gone, visitor);
    reducer_worker_connected(shell->core, visitor, clock_ms());
}

static void to_worker(void *context, void *handle, const Message *message, struct block *image) {
    struct visitor *visitor = handle;
    struct shell *shell = context;
    if (message->body_case == MESSAGE__BODY_END && message->end->outcome == OUTCOME__REFUSED)
        report_rejection(visitor, message->end->reason);
    channel_send(visitor->channel, message, image ? &image->descriptor : NULL, image != NULL);
    watch_writable(visitor->channel_watch, channel_flush(visitor->channel));
    /* Only for the history: the protocol has no need to know when a transfer ends. */
    if (message->body_case == MESSAGE__BODY_IMAGE)
        link_send(shell->membership, message, NULL);
}

int desk_take_gpu_descriptor(void *handle) {
    struct visitor *visitor = handle;
    int descriptor = visitor->gpu_memory;
    visitor->gpu_memory = -1;
    return descriptor;
}

void desk_fill_ports(struct reducer_ports *ports) {
    ports->to_worker = to_worker;
}

bool desk_open(struct shell *shell, struct error *error) {
    if (!shell->service.channel_name)
        return fail(error, "--channel is missing");
    /* Only one process can hold the name, so an earlier reducer is dead and cannot write again. */
    shell->desk = channel_listen(shell->service.channel_name, error);
    if (shell->desk < 0)
        return false;
    shell->desk_watch = loop_watch(shell->service.loop, shell->desk, on_knock, shell);
    return true;
}

void desk_close(struct shell *shell) {
    for (struct visitor *visitor = shell->visitors, *next; visitor; visitor = next) {
        next = visitor->next;
        free_visitor(visitor);
    }
    watch_end(shell->desk_watch);
    close(shell->desk);
}
