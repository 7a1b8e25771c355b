#include "services/cli/snapshot_collector.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/io/clock.h"
#include "common/io/history_tail.h"
#include "common/io/shared_memory.h"
#include "common/model/model.h"

enum {
    SERVICE_EXIT_TIMEOUT_MS = 10000,
    /* A worker redials every 100 ms, unless it is frozen or has not opened the library yet. */
    REPORT_TIMEOUT_MS = 3000,
    FIRST_REPORT_TIMEOUT_MS = 10000,
    WORKER_EXIT_TIMEOUT_MS = 10000,
};

struct worker_connection {
    struct snapshot_collector *collector;
    struct channel *channel;
    struct watch *watch; /* NULL once the worker has disconnected */
    Attach *attach;
    uint64_t generation;
    bool has_reported, was_asked;
    struct stamp stamp;
    uint64_t initial_hash;
    Motion *pending_request; /* of an all-gather that its trainer is waiting in, or NULL */

    struct block *snapshot;
    bool has_audited;
    struct error failure;
};

struct channel_listener {
    struct snapshot_collector *collector;
    int descriptor; /* or -1 */
    struct watch *watch;
};

struct snapshot_collector {
    struct supervisor *supervisor;
    struct stamp last_commit; /* in the history; zero on a host that joined */
    struct channel_listener *listeners;
    struct worker_connection **workers;
    size_t worker_count, worker_capacity;
};

/* ---- One worker */

static void send_message(struct worker_connection *worker, const Message *message) {
    if (!worker->watch)
        return;
    channel_send(worker->channel, message, NULL, 0);
    watch_writable(worker->watch, channel_flush(worker->channel));
}

/* The result is that of a job whose other workers have died. Fixed ranks never get such a one. */
static void answer_pending_request(struct worker_connection *worker) {
    Motion *request = worker->pending_request;
    if (!request || !worker->was_asked || worker->attach->fixed_rank)
        return;
    Minutes *result = PART(Minutes, minutes, .occasion = request->occasion,
                           .held_in = worker->generation, .motions = &request, .n_motions = 1);
    send_message(worker, WIRE(MINUTES, minutes, result, worker->generation, 0));
    wire_free(request);
    worker->pending_request = NULL;
}

static void handle_attach(struct worker_connection *worker, const Message *message) {
    wire_free(worker->attach);
    worker->attach = wire_copy(message->attach);
    if (worker->generation)
        return;
    worker->generation = generation_make(generation_number(message->generation) + 1, 0);
    send_message(worker,
                 WIRE(SWAP, swap, PART(Swap, swap, .model_digest = 0), worker->generation, 0));
}

static void handle_report(struct worker_connection *worker, const Report *report) {
    struct stamp last_commit = worker->collector->last_commit;
    bool has_committed_result =
        report->prepared && stamp_equal(stamp_of(report->prepared), last_commit);
    worker->stamp = has_committed_result ? last_commit : stamp_of(report->stamp);
    worker->initial_hash = report->initial_hash;
    worker->has_reported = true;
}

static void handle_pulse(struct worker_connection *worker, const Pulse *pulse) {
    if (*pulse->trouble)
        error_set(&worker->failure, "%s", pulse->trouble);
    else if (worker->was_asked &&
             pulse->busy_ms >= worker->collector->supervisor->settings.membership.stall_ms)
        error_set(&worker->failure, "it has made no progress for membership.stall");
}

static void handle_message(struct worker_connection *worker, struct delivery *delivery) {
    const Message *message = delivery->message;
    if (message->body_case == MESSAGE__BODY_ATTACH)
        handle_attach(worker, message);
    if (!worker->attach || message->generation != worker->generation)
        return;
    switch (message->body_case) {
    case MESSAGE__BODY_REPORT:
        handle_report(worker, message->report);
        break;
    case MESSAGE__BODY_PULSE:
        handle_pulse(worker, message->pulse);
        break;
    case MESSAGE__BODY_MOTION:
        wire_free(worker->pending_request);
        worker->pending_request =
            message->motion->stance == STANCE__ATTENDS ? wire_copy(message->motion) : NULL;
        answer_pending_request(worker);
        break;
    case MESSAGE__BODY_IMAGE:
        if (!worker->snapshot && delivery->descriptor_count) {
            worker->snapshot = shared_memory_view(delivery->descriptors[0], &worker->failure);
            delivery->descriptors[0] = -1;
        }
        break;
    case MESSAGE__BODY_NO_IMAGE:
        error_set(&worker->failure, "%s", message->no_image->failure);
        break;
    case MESSAGE__BODY_NON_FINITE:
        error_set(&worker->failure, "a parameter is not finite");
        break;
    case MESSAGE__BODY_AUDIT:
        worker->has_audited = true;
        if (message->audit->is_declined)
            error_set(&worker->failure, "it is in the middle of an iteration");
        break;
    default:
        break;
    }
}

static void read_worker(void *context) {
    struct worker_connection *worker = context;
    watch_writable(worker->watch, channel_flush(worker->channel));
    struct delivery delivery;
    enum channel_state state;
    while ((state = channel_receive(worker->channel, &delivery)) == CHANNEL_DELIVERED) {
        handle_message(worker, &delivery);
        delivery_close(&delivery);
    }
    if (state == CHANNEL_CLOSED) {
        watch_end(worker->watch);
        worker->watch = NULL;
    }
}

static void accept_worker(void *context) {
    const struct channel_listener *listener = context;
    struct snapshot_collector *collector = listener->collector;
    int descriptor = channel_accept(listener->descriptor, &(pid_t){0});
    if (descriptor < 0)
        return;
    struct worker_connection *worker = allocate(1, sizeof *worker);
    *worker = (struct worker_connection){
        .collector = collector,
        .channel = channel_new(descriptor),
        .watch = loop_watch(collector->supervisor->loop, descriptor, read_worker, worker)};
    collector->workers = reserve(collector->workers, &collector->worker_capacity,
                                 collector->worker_count + 1, sizeof *collector->workers);
    collector->workers[collector->worker_count++] = worker;
}

static void send_export_plan(struct worker_connection *worker) {
    const Attach *attach = worker->attach;
    Member *member = PART(Member, member, .id = attach->id, .name = attach->name);
    Host *host = PART(Host, host, .name = "", .address = "", .token = "", .members = &member,
                      .n_members = 1);
    Order *order = PART(Order, order, .audit_bytes = AUDIT_EVERYTHING, .deputy = attach->id,
                        .export = true, .checkpoint = true, .rest = true);
    Plan *plan = PART(Plan, plan, .start = STAMP_PART(worker->stamp),
                      .settings = worker->collector->supervisor->settings_text, .hosts = &host,
                      .n_hosts = 1, .path = PATH__HOST_MEMORY, .order = order,
                      .initial_hash = worker->initial_hash, .ready_order = attach->ready_order);
    send_message(worker, WIRE(PLAN, plan, plan, worker->generation, worker->stamp.step + 1));
}

/* ---- All of them */

static size_t count_running(const struct supervisor *s, bool counts_services) {
    size_t running_count = 0;
    for (size_t i = 0; i < s->child_count; i++) {
        const struct child *child = s->children[i];
        running_count += child->state == CHILD_RUNNING &&
                         (counts_services ? is_service(child) : child->role == ROLE_WORKER);
    }
    return running_count;
}

static bool has_running_reducer(const struct supervisor *s) {
    for (size_t i = 0; i < s->host_count; i++)
        if (s->hosts[i].reducer->state == CHILD_RUNNING)
            return true;
    return false;
}

static void kill_services(struct supervisor *s) {
    for (size_t i = 0; i < s->child_count; i++)
        if (is_service(s->children[i]))
            child_kill(s->children[i]);
    uint64_t deadline_ms = clock_ms() + SERVICE_EXIT_TIMEOUT_MS;
    while (count_running(s, true) && emergency_poll_until(s, deadline_ms))
        continue;
    /* A reducer in an uninterruptible write keeps its workers' sockets open until that returns. */
    while (has_running_reducer(s) &&
           emergency_poll_until(s, deadline_ms + s->settings.membership.stall_ms))
        continue;
}

static void listen_for_workers(struct snapshot_collector *collector) {
    struct supervisor *s = collector->supervisor;
    collector->listeners = allocate(s->host_count, sizeof *collector->listeners);
    for (size_t i = 0; i < s->host_count; i++) {
        struct channel_listener *listener = &collector->listeners[i];
        struct error error;
        listener->collector = collector;
        listener->descriptor = channel_listen(s->hosts[i].channel, &error);
        if (listener->descriptor >= 0)
            listener->watch = loop_watch(s->loop, listener->descriptor, accept_worker, listener);
        else
            display_line(&s->display, "The workers of %s cannot be reached: %s",
                         s->hosts[i].reducer->name, error.text);
    }
}

static size_t count_reports(const struct snapshot_collector *collector) {
    size_t report_count = 0;
    for (size_t i = 0; i < collector->worker_count; i++)
        report_count += collector->workers[i]->watch && collector->workers[i]->has_reported;
    return report_count;
}

struct snapshot_collector *snapshot_collector_new(struct supervisor *s) {
    struct snapshot_collector *collector = allocate(1, sizeof *collector);
    collector->supervisor = s;
    kill_services(s);
    if (s->membership)
        history_tail_position(s->directory.path, &collector->last_commit, &(uint64_t){0});
    listen_for_workers(collector);
    uint64_t start_ms = clock_ms();
    while (count_reports(collector) < count_running(s, false)) {
        bool has_state = snapshot_collector_get_best_stamp(collector).step;
        if (!emergency_poll_until(s, start_ms +
                                         (has_state ? REPORT_TIMEOUT_MS : FIRST_REPORT_TIMEOUT_MS)))
            break;
    }
    return collector;
}

static struct worker_connection *find_best_worker(const struct snapshot_collector *collector) {
    struct worker_connection *best = NULL;
    for (size_t i = 0; i < collector->worker_count; i++) {
        struct worker_connection *worker = collector->workers[i];
        if (worker->watch && worker->has_reported && !worker->was_asked &&
            (!best || stamp_before(best->stamp, worker->stamp) ||
             (best->pending_request && stamp_equal(best->stamp, worker->stamp))))
            best = worker;
    }
    return best;
}

struct stamp snapshot_collector_get_best_stamp(const struct snapshot_collector *collector) {
    const struct worker_connection *best = find_best_worker(collector);
    return best ? best->stamp : (struct stamp){0};
}

struct block *snapshot_collector_export(struct snapshot_collector *collector, struct error *error) {
    struct supervisor *s = collector->supervisor;
    struct worker_connection *worker = find_best_worker(collector);
    worker->was_asked = true;
    send_export_plan(worker);
    answer_pending_request(worker);
    uint64_t deadline_ms = clock_ms() + s->settings.membership.stall_ms;
    while (worker->watch && !worker->has_audited && !*worker->failure.text &&
           emergency_poll_until(s, deadline_ms))
        continue;
    if (worker->snapshot && worker->has_audited && !*worker->failure.text)
        return block_hold(worker->snapshot);
    error_set(error, "%s could not export step %" PRIu64 ": %s", worker->attach->name,
              worker->stamp.step,
              *worker->failure.text ? worker->failure.text
              : worker->watch       ? "it did not answer"
                                    : "it exited");
    return NULL;
}

static void end_workers(struct snapshot_collector *collector) {
    struct supervisor *s = collector->supervisor;
    Outcome outcome = s->verdict.status == EXIT_OK ? OUTCOME__STOPPED : OUTCOME__FAILED;
    End *end = PART(End, end, .outcome = outcome, .reason = s->verdict.reason.text);
    size_t running_count = count_running(s, false);
    size_t unconnected_count = running_count - MIN(count_reports(collector), running_count);
    for (size_t i = 0; i < collector->worker_count; i++)
        send_message(collector->workers[i],
                     WIRE(END, end, end, collector->workers[i]->generation, 0));
    uint64_t deadline_ms = clock_ms() + WORKER_EXIT_TIMEOUT_MS;
    while (count_running(s, false) > unconnected_count && emergency_poll_until(s, deadline_ms))
        continue;
}

void snapshot_collector_free(struct snapshot_collector *collector) {
    end_workers(collector);
    for (size_t i = 0; i < collector->worker_count; i++) {
        struct worker_connection *worker = collector->workers[i];
        watch_end(worker->watch);
        channel_free(worker->channel);
        wire_free(worker->attach);
        wire_free(worker->pending_request);
        block_drop(worker->snapshot);
        free(worker);
    }
    for (size_t i = 0; i < collector->supervisor->host_count; i++) {
        watch_end(collector->listeners[i].watch);
        if (collector->listeners[i].descriptor >= 0)
            close(collector->listeners[i].descriptor);
    }
    free(collector->listeners);
    free(collector->workers);
    free(collector);
}
