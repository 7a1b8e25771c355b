/* Saves the state that this machine's workers hold when the run fails without a checkpoint of it.
 * It depends on no service, and falls back to a temporary directory if the run directory fails. */
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/text.h"
#include "common/base/thread.h"
#include "common/io/checkpoint_files.h"
#include "common/io/clock.h"
#include "common/io/files.h"
#include "common/io/history_tail.h"
#include "services/cli/snapshot_collector.h"

enum {
    POLL_INTERVAL_MS = 10,
    RETRY_INTERVAL_MS = 1000,
    /* With no progress in the run directory for this long, the fallback is written as well. */
    FALLBACK_DELAY_MS = 10000,
};

/* A thread that is blocked on storage may use this until the process exits. */
struct checkpoint_writer {
    char run_directory[PATH_MAX];
    bool is_template; /* `run_directory` is still a template for mkdtemp */
    struct block *snapshot;
    struct stamp stamp;
    _Atomic enum { IDLE, WRITING, WRITE_FAILED, WRITTEN } state;
    _Atomic uint64_t last_progress_ms;
    struct error error;
};

bool emergency_poll_until(struct supervisor *s, uint64_t deadline_ms) {
    screen_flush(&s->display.screen);
    loop_turn(s->loop, POLL_INTERVAL_MS);
    deaths_reap(s);
    return !s->is_force_stopped && clock_ms() < deadline_ms;
}

/* ---- Writing */

static bool write_checkpoint(struct checkpoint_writer *writer, struct error *error) {
    char *directory = file_path(writer->run_directory, CHECKPOINT_FOLDER);
    char *temporary_path = checkpoint_temporary_path(directory, writer->stamp);
    char *path = checkpoint_path(directory, writer->stamp.step);
    bool is_written =
        checkpoint_write_temporary(directory, writer->stamp, writer->snapshot,
                                   &writer->last_progress_ms, error) &&
        (rename(temporary_path, path) == 0 || fail_errno(error, "cannot rename to %s", path)) &&
        directory_sync(directory, error) && directory_sync(writer->run_directory, error);
    free(path);
    free(temporary_path);
    free(directory);
    return is_written;
}

static bool create_directory(struct checkpoint_writer *writer, struct error *error) {
    char path[PATH_MAX];
    SET_TEXT(path, writer->run_directory);
    if (!mkdtemp(path))
        return fail_errno(error, "cannot make the directory %s", writer->run_directory);
    SET_TEXT(writer->run_directory, path);
    writer->is_template = false;
    return true;
}

static void *run_writer(void *argument) {
    struct checkpoint_writer *writer = argument;
    bool is_written = (!writer->is_template || create_directory(writer, &writer->error)) &&
                      write_checkpoint(writer, &writer->error);
    writer->last_progress_ms = clock_ms();
    writer->state = is_written ? WRITTEN : WRITE_FAILED;
    return NULL;
}

static void start_writer(struct checkpoint_writer *writer) {
    writer->state = WRITING;
    writer->last_progress_ms = clock_ms();
    pthread_t thread;
    if (thread_start(&thread, run_writer, writer, &writer->error))
        pthread_detach(thread);
    else
        run_writer(writer);
}

static bool has_been_idle(const struct checkpoint_writer *writer, uint64_t duration_ms) {
    return clock_ms() >= writer->last_progress_ms + duration_ms;
}

static void remove_fallback(const struct checkpoint_writer *fallback) {
    char *directory = file_path(fallback->run_directory, CHECKPOINT_FOLDER);
    char *path = checkpoint_path(directory, fallback->stamp.step);
    unlink(path);
    rmdir(directory);
    rmdir(fallback->run_directory);
    free(path);
    free(directory);
}

/* TMPDIR may not outlast a container, so a write to the run directory that is only slow gets its
 * time. Returns the directory that has the checkpoint. */
static const char *wait_for_primary(struct supervisor *s, const struct checkpoint_writer *primary,
                                    const struct checkpoint_writer *fallback) {
    if (primary->state == WRITING)
        display_line(&s->display, "Saved step %" PRIu64 " in %s. Still writing it to %s.",
                     fallback->stamp.step, fallback->run_directory, primary->run_directory);
    while (primary->state == WRITING && !has_been_idle(primary, s->settings.membership.stall_ms) &&
           emergency_poll_until(s, UINT64_MAX))
        continue;
    if (primary->state != WRITTEN)
        return fallback->run_directory;
    remove_fallback(fallback);
    return primary->run_directory;
}

/* The workers hold the only copy, so it retries until a write succeeds or the user forces a stop.
 * Returns the run directory that has the checkpoint, or NULL. */
static const char *write_to_any_directory(struct supervisor *s, struct block *snapshot,
                                          struct stamp stamp) {
    static struct checkpoint_writer primary, fallback;
    const char *temporary_directory = getenv("TMPDIR");
    SET_TEXT(primary.run_directory, s->directory.path);
    snprintf(fallback.run_directory, sizeof fallback.run_directory, "%s/reknit-XXXXXX",
             temporary_directory && *temporary_directory ? temporary_directory : "/var/tmp");
    fallback.is_template = true;
    primary.snapshot = fallback.snapshot = snapshot;
    primary.stamp = fallback.stamp = stamp;

    start_writer(&primary);
    if (s->is_stop_blocked)
        start_writer(&fallback);
    for (bool has_warned = false; emergency_poll_until(s, UINT64_MAX);) {
        if (fallback.state == WRITTEN)
            return wait_for_primary(s, &primary, &fallback);
        if (primary.state == WRITTEN)
            return primary.run_directory;
        if (fallback.state == WRITE_FAILED && !has_warned) {
            has_warned = true;
            display_line(&s->display,
                         "Step %" PRIu64 " cannot be saved in %s, nor in TMPDIR: %s. "
                         "Retrying until Ctrl-C forces a stop.",
                         stamp.step, s->directory.path, fallback.error.text);
        }
        if (fallback.state == IDLE
                ? primary.state == WRITE_FAILED || has_been_idle(&primary, FALLBACK_DELAY_MS)
                : fallback.state == WRITE_FAILED && has_been_idle(&fallback, RETRY_INTERVAL_MS))
            start_writer(&fallback);
        if (primary.state == WRITE_FAILED && has_been_idle(&primary, RETRY_INTERVAL_MS))
            start_writer(&primary);
    }
    return NULL;
}

/* ---- Deciding */

static const End *get_host_end(const struct supervisor *s, const struct host *host) {
    return host->reducer->end || !s->membership ? host->reducer->end : s->membership->end;
}

bool emergency_is_pending(const struct supervisor *s, const struct host *host) {
    const End *end = get_host_end(s, host);
    return end && end->outcome >= OUTCOME__FAILED && !end->needs_no_checkpoint;
}

static bool may_hold_unsaved_state(const struct supervisor *s) {
    uint64_t history_step = 0;
    if (s->membership)
        history_tail(s->directory.path, &history_step, &(uint64_t){0});
    bool has_committed = s->headway.commits > 0 || history_step > s->step;
    for (const struct host *host = s->hosts; host < s->hosts + s->host_count; host++) {
        bool is_pending = emergency_is_pending(s, host);
        /* A reducer knows better than the last progress message. */
        bool may_hold = host->reducer->end
                            ? is_pending
                            : has_committed && (is_pending || !get_host_end(s, host));
        for (size_t i = 0; may_hold && i < host->worker_count; i++)
            if (host->workers[i]->state == CHILD_RUNNING)
                return true;
    }
    return false;
}

/* A scheduler sends SIGKILL long before a blocked write times out. Fixed ranks keep waiting,
 * because they may be unable to export their state without the services. */
void emergency_check_blocked_stop(struct supervisor *s) {
    if (s->over || !s->is_stop_requested || !s->membership || s->membership->end ||
        ranks_are_fixed(s))
        return;
    bool is_blocked = false;
    for (size_t i = 0; i < s->child_count; i++)
        is_blocked |= s->children[i]->state == CHILD_RUNNING &&
                      s->children[i]->life.storage_blocked_ms >= FALLBACK_DELAY_MS;
    if (!is_blocked || s->verdict.reached || !may_hold_unsaved_state(s))
        return;
    struct error reason;
    error_set(&reason, "a write to %s made no progress for %g s during the stop", s->directory.path,
              FALLBACK_DELAY_MS / 1e3);
    s->is_stop_blocked = true;
    ending_abort(s, EXIT_JOB_FAILED, &reason);
}

static bool has_checkpoint(const struct supervisor *s, uint64_t step) {
    char *directory = file_path(s->directory.path, CHECKPOINT_FOLDER);
    char *path = checkpoint_path(directory, step);
    bool exists = access(path, F_OK) == 0;
    free(path);
    free(directory);
    return exists;
}

/* A worker with an older state is asked only if those with a newer one fail. */
static struct block *export_best_state(struct supervisor *s, struct snapshot_collector *collector,
                                       struct stamp *stamp, struct error *error) {
    struct block *snapshot = NULL;
    while (!snapshot && !s->is_force_stopped) {
        *stamp = snapshot_collector_get_best_stamp(collector);
        if (!stamp->step || has_checkpoint(s, stamp->step))
            break;
        snapshot = snapshot_collector_export(collector, error);
    }
    return snapshot;
}

void emergency_save_checkpoint(struct supervisor *s) {
    /* Where all ranks restart, the script writes its own checkpoints. */
    if (s->verdict.status == EXIT_OK || s->is_force_stopped ||
        s->ranks.mode == RECOVERY_MODE__RESTART_ALL_RANKS || !may_hold_unsaved_state(s))
        return;
    struct snapshot_collector *collector = snapshot_collector_new(s);
    struct stamp stamp = {0};
    struct error error = {""};
    /* Never dropped, because a writer may still be blocked on it. */
    struct block *snapshot = export_best_state(s, collector, &stamp, &error);
    const char *directory = snapshot ? write_to_any_directory(s, snapshot, stamp) : NULL;
    struct error *reason = &s->verdict.reason;
    bool is_in_run_directory = directory ? strcmp(directory, s->directory.path) == 0
                                         : stamp.step && has_checkpoint(s, stamp.step);
    if (s->is_stop_blocked && is_in_run_directory) {
        s->verdict.outcome = OUTCOME__STOPPED;
        s->verdict.status = EXIT_OK;
        error_set(reason, "stopped with step %" PRIu64 " in a checkpoint", stamp.step);
    } else if (directory) {
        s->emergency_checkpoint_step = stamp.step;
        error_prefix(reason,
                     "saved step %" PRIu64 " in %s (resume with that as --dir%s) after a failure",
                     stamp.step, directory, s->launch->join ? " and no --join" : "");
    } else if (*error.text) {
        text_append(reason->text, sizeof reason->text, "; no checkpoint was written: %s",
                    error.text);
    }
    snapshot_collector_free(collector);
}
