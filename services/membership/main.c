/* reknit-membership: gives the core a socket, a clock and the run directory. */
#include <signal.h>
#include <stdlib.h>

#include "common/io/clock.h"
#include "common/io/fault_point.h"
#include "common/io/keepalive.h"
#include "common/io/log.h"
#include "common/io/service.h"
#include "services/membership/checkpoints.h"
#include "services/membership/core.h"
#include "services/membership/documents.h"
#include "services/membership/history.h"
#include "services/membership/monitor/monitor.h"
#include "services/membership/summary.h"

#define WRITING_HISTORY "writing history.jsonl"

enum { STALL_NOTICE_PERIOD_MS = 60000 };

struct shell {
    struct service service;
    struct history *history;
    struct checkpoints *checkpoints;
    struct documents *documents;
    struct listener *listener;
    struct membership *core;
    struct tally tally;
    struct monitor *monitor;
    struct keepalive *keepalive;
    uint64_t next_stall_notice_ms;
    uint64_t storage_blocked_ms; /* 0 except while the keepalive thread sends heartbeats */
    bool has_committed;
    uint64_t claimed_generation;
};

static void send_message(void *context, uint64_t route, const Message *message) {
    struct shell *shell = context;
    listener_send(shell->listener, route, message);
}

static void tell_supervisor(void *context, const Message *message) {
    struct shell *shell = context;
    if (message->body_case == MESSAGE__BODY_PROGRESS) {
        shell->tally.steps = message->progress->steps;
        message->progress->has_storage_blocked_ms = true;
        message->progress->storage_blocked_ms = shell->storage_blocked_ms;
    }
    service_tell_supervisor(&shell->service, message);
}

/* On the keepalive thread. The ports below are synchronous, because a commit's line must be in the
 * history before any worker applies it. */
static void on_storage_blocked(void *context, const char *operation, uint64_t elapsed_ms) {
    struct shell *shell = context;
    struct error reason = {""};
    if (elapsed_ms >= STORAGE_STALL_MS)
        error_set(&reason, "waiting for storage: %s has taken %.0f s", operation,
                  (double)elapsed_ms / 1e3);
    char *notice = "";
    if (*reason.text && clock_ms() >= shell->next_stall_notice_ms) {
        shell->next_stall_notice_ms = clock_ms() + STALL_NOTICE_PERIOD_MS;
        notice = reason.text;
    }
    if (!shell->core) {
        Progress *progress = PART(Progress, progress, .notice = notice);
        service_tell_supervisor(&shell->service, WIRE(PROGRESS, progress, progress, 0, 0));
        return;
    }
    shell->storage_blocked_ms = elapsed_ms;
    membership_send_heartbeats(shell->core, notice);
    shell->storage_blocked_ms = 0;
    if (*reason.text)
        monitor_report_stall(shell->monitor, reason.text);
}

static bool claim_generation(void *context, uint64_t number, struct error *error) {
    struct shell *shell = context;
    shell->claimed_generation = number;
    keepalive_begin(shell->keepalive, "syncing generation-ceiling");
    bool is_claimed = history_claim_generation(shell->history, number, error);
    keepalive_end(shell->keepalive);
    return is_claimed;
}

static void record_commit(void *context, struct stamp stamp, const Prepared *prepared) {
    struct shell *shell = context;
    /* A finished job that is given more steps is no longer what its summary says. */
    struct error error;
    keepalive_begin(shell->keepalive, WRITING_HISTORY);
    if (!shell->has_committed && !summary_remove(shell->service.directory, &error))
        log_line("%s", error.text);
    shell->has_committed = true;
    history_commit(shell->history, stamp, prepared->metrics, prepared->n_metrics);
    keepalive_end(shell->keepalive);
    tally_commit(&shell->tally, prepared, clock_ms());
    fault_point(POINT_COMMIT, stamp.step, 0);
}

static void record_resume(void *context, struct stamp stamp, uint64_t steps_lost) {
    struct shell *shell = context;
    shell->tally.steps_lost += steps_lost;
    keepalive_begin(shell->keepalive, WRITING_HISTORY);
    history_resume(shell->history, stamp, steps_lost);
    keepalive_end(shell->keepalive);
}

static void record(void *context, const char *event, json_t *fields) {
    struct shell *shell = context;
    tally_event(&shell->tally, event, fields);
    keepalive_begin(shell->keepalive, WRITING_HISTORY);
    history_event(shell->history, event, fields);
    keepalive_end(shell->keepalive);
}

/* Late news is dropped: readers take the last generation in the history for the latest. */
static void record_transfer(struct shell *shell, const Message *message) {
    if (generation_number(message->generation) == shell->claimed_generation)
        record(shell, "transferred",
               json_pack("{sI sI}", "generation", (json_int_t)shell->claimed_generation,
                         "after_step", (json_int_t)message->image->step));
}

static bool has_commit(void *context, struct stamp stamp) {
    struct shell *shell = context;
    keepalive_begin(shell->keepalive, "reading history.jsonl");
    bool is_found = history_has_commit(shell->history, stamp);
    keepalive_end(shell->keepalive);
    return is_found;
}

static bool summarize(void *context, const struct summary *summary, struct error *error) {
    struct shell *shell = context;
    keepalive_begin(shell->keepalive, "writing summary.json");
    bool is_written = summary_write(shell->service.directory, summary, error);
    keepalive_end(shell->keepalive);
    return is_written;
}

static const struct image_label *best_checkpoint(void *context) {
    struct shell *shell = context;
    return checkpoints_best(shell->checkpoints);
}

static bool all_checkpoints_agree(void *context, const struct image_label *ours,
                                  struct error *error) {
    struct shell *shell = context;
    return checkpoints_agree(shell->checkpoints, ours, error);
}

static bool adopt_checkpoint(void *context, const struct image_label *label, uint64_t keep,
                             struct error *error) {
    struct shell *shell = context;
    keepalive_begin(shell->keepalive, "renaming a checkpoint");
    bool is_adopted = checkpoints_adopt(shell->checkpoints, label, keep, error);
    keepalive_end(shell->keepalive);
    return is_adopted;
}

static void abandon_checkpoint(void *context, struct stamp stamp) {
    struct shell *shell = context;
    keepalive_begin(shell->keepalive, "removing a temporary checkpoint");
    checkpoints_abandon(shell->checkpoints, stamp);
    keepalive_end(shell->keepalive);
}

static void discard_checkpoint(void *context, struct stamp stamp, const char *cause) {
    struct shell *shell = context;
    keepalive_begin(shell->keepalive, "renaming a damaged checkpoint");
    checkpoints_discard(shell->checkpoints, stamp, cause);
    keepalive_end(shell->keepalive);
}

static json_t *load_document(void *context, const char *file_name) {
    struct shell *shell = context;
    keepalive_begin(shell->keepalive, "reading the run directory");
    json_t *document = documents_load(shell->documents, file_name);
    keepalive_end(shell->keepalive);
    return document;
}

static void store_document(void *context, const char *file_name, const json_t *document) {
    struct shell *shell = context;
    documents_store(shell->documents, file_name, document);
}

static void on_damaged(void *context, const char *file, const char *cause) {
    struct shell *shell = context;
    history_event(shell->history, "checkpoint_damaged",
                  json_pack("{ss ss}", "file", file, "reason", cause));
    struct error notice;
    error_set(&notice, "%s is damaged, and has been set aside: %s", file, cause);
    Progress *progress = PART(Progress, progress, .notice = notice.text);
    /* This is called from inside a storage operation. */
    const char *operation = keepalive_end(shell->keepalive);
    service_tell_supervisor(&shell->service, WIRE(PROGRESS, progress, progress, 0, 0));
    keepalive_begin(shell->keepalive, operation);
}

static void on_received(void *context, uint64_t route, struct parcel *parcel) {
    struct shell *shell = context;
    if (parcel->message->body_case == MESSAGE__BODY_HOST_REPORT)
        fault_point(POINT_SWAP, 0, 0);
    if (parcel->message->body_case == MESSAGE__BODY_HEARTBEAT)
        tally_heartbeat(&shell->tally, parcel->message, clock_ms());
    if (parcel->message->body_case == MESSAGE__BODY_IMAGE)
        record_transfer(shell, parcel->message);
    else
        membership_receive(shell->core, route, parcel->message, clock_ms());
    parcel->release(parcel);
}

static void on_lost(void *context, uint64_t route) {
    struct shell *shell = context;
    membership_route_lost(shell->core, route, clock_ms());
}

static void on_terminate(void *context, int signal) {
    struct shell *shell = context;
    (void)signal;
    membership_stop(shell->core, clock_ms());
}

static bool open_run(struct shell *shell, struct error *error) {
    const struct service *service = &shell->service;
    if (!service->directory)
        return fail(error, "--dir is missing");
    shell->history = history_open(service->directory, error);
    if (!shell->history || !history_limit(shell->history, service->settings.history.max_bytes,
                                          service->settings.history.keep, error))
        return false;
    shell->checkpoints = checkpoints_open(service->directory, on_damaged, shell, error);
    if (!shell->checkpoints)
        return false;
    shell->documents = documents_open(service->directory, error);
    if (!shell->documents)
        return false;
    fault_point(POINT_LISTEN, 0, service->membership.port);
    const struct listener_events events = {on_received, on_lost, shell};
    shell->listener = listener_open(service->network, service->membership.host,
                                    service->membership.port, BY_SECRET, &events, error);
    if (shell->listener)
        shell->monitor = monitor_open(service, &shell->tally, error);
    return shell->monitor;
}

static bool take_turn(struct shell *shell) {
    uint64_t deadline_ms = membership_tick(shell->core, clock_ms());
    keepalive_set_lease(shell->keepalive, membership_get_lease_ms(shell->core));
    monitor_tick(shell->monitor, shell->core);
    return service_wait(&shell->service, deadline_ms);
}

int main(int argc, char **argv) {
    static struct shell shell;
    service_start(&shell.service, argc, argv, "Owns a job's roster, swaps, commits and history.");
    loop_signal(shell.service.loop, SIGTERM, on_terminate, &shell);
    struct error error;
    shell.keepalive = keepalive_new(on_storage_blocked, &shell,
                                    shell.service.settings.membership.lease_ms, &error);
    if (!shell.keepalive)
        service_give_up(&shell.service, OUTCOME__FAILED, &error);
    keepalive_begin(shell.keepalive, "opening the run directory");
    bool is_open = open_run(&shell, &error);
    keepalive_end(shell.keepalive);
    if (!is_open)
        service_give_up(&shell.service, OUTCOME__REFUSED, &error);

    const struct membership_ports ports = {
        .context = &shell,
        .send = send_message,
        .tell_supervisor = tell_supervisor,
        .claim_generation = claim_generation,
        .record_commit = record_commit,
        .record_resume = record_resume,
        .record = record,
        .has_commit = has_commit,
        .summarize = summarize,
        .best_checkpoint = best_checkpoint,
        .checkpoints_agree = all_checkpoints_agree,
        .adopt_checkpoint = adopt_checkpoint,
        .abandon_checkpoint = abandon_checkpoint,
        .discard_checkpoint = discard_checkpoint,
        .load_document = load_document,
        .store_document = store_document,
    };
    const struct membership_setup setup = {
        .settings = &shell.service.settings,
        .tag = (uint32_t)random_id(),
        .generation_ceiling = history_generation_ceiling(shell.history),
        .position = history_position(shell.history),
    };
    shell.core = membership_new(&ports, &setup, clock_ms());
    while (take_turn(&shell))
        ;

    service_log_dropped(&shell.service, membership_dropped(shell.core));
    keepalive_free(shell.keepalive);
    monitor_close(shell.monitor);
    tally_release(&shell.tally);
    membership_free(shell.core);
    listener_close(shell.listener);
    documents_close(shell.documents);
    checkpoints_free(shell.checkpoints);
    history_close(shell.history);
    service_finish(&shell.service);
    return EXIT_OK;
}
