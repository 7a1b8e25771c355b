#include <stdlib.h>

#include "services/cli/supervision.h"

/* Loading a program from a cold disk, beside many others, can take longer than a lease. */
enum { FIRST_MESSAGE_GRACE_MS = 10000 };

static void note_readable(void *context) {
    struct life *life = context;
    life->readable = true;
}

void lifeline_open(struct supervisor *s, struct child *child, int descriptor) {
    child->life.lifeline = channel_new(descriptor);
    child->life.watch = loop_watch(s->loop, descriptor, note_readable, &child->life);
    child->life.overdue_ms = s->now_ms + s->settings.membership.lease_ms + FIRST_MESSAGE_GRACE_MS;
}

void lifeline_close(struct child *child) {
    watch_end(child->life.watch);
    channel_free(child->life.lifeline);
    child->life.watch = NULL;
    child->life.lifeline = NULL;
}

/* The one service whose word is taken for how the job stands. */
static const struct child *narrator(const struct supervisor *s) {
    if (s->membership)
        return s->membership;
    if (s->buffers)
        return s->buffers;
    size_t i = 0;
    while (i + 1 < s->host_count && s->hosts[i].reducer->end)
        i++;
    return s->hosts[i].reducer;
}

void note_step(struct supervisor *s, uint64_t step) {
    if (step == 0)
        return; /* from a service that has just been replaced, and knows nothing yet */
    if (step > s->step) {
        s->headway.commits++;
        s->headway.highest_step = MAX(s->headway.highest_step, step);
        s->highest_committed_step = MAX(s->highest_committed_step, step);
        s->headway_ms = s->now_ms;
        s->crash.text[0] = '\0';
    }
    s->step = step;
}

static void take_progress(struct supervisor *s, struct child *child, const Message *message) {
    const Progress *progress = message->progress;
    child->life.storage_blocked_ms = progress->storage_blocked_ms;
    s->contacted |= progress->contacted > 0;
    if (child->host && !s->over)
        ranks_handle_progress(s, child, progress);
    if (child != narrator(s) || s->over)
        return;
    note_step(s, message->step);
    s->job_workers = progress->workers;
    s->untold_hosts = progress->untold;
    s->loss_step = MAX(s->loss_step, progress->loss_step);
    error_set(&s->epilogue_loss, "%s", progress->epilogue_loss ? progress->epilogue_loss : "");
    if (*progress->notice && ranks_should_show_notice(s, progress->notice))
        display_line(&s->display, "%s", progress->notice);
    if (!s->launch_output.is_plain)
        display_progress(&s->display, message->step, progress);
}

static void take_reload(struct supervisor *s, const char *text) {
    struct settings settings;
    struct error error;
    if (!settings_parse(&settings, text, &error)) {
        display_line(&s->display, "The job's new settings cannot be read: %s", error.text);
        return;
    }
    /* A host that joins keeps the count that it came with until the job's changes. */
    bool resized = s->job_settings_known && settings.workers.count != s->settings.workers.count;
    s->job_settings_known = s->in_job = true;
    s->settings = settings;
    free(s->settings_text);
    s->settings_text = copy_text(text);
    if (resized)
        children_resize(s, settings.workers.count);
    /* A service keeps its old pace until it hears of the new lease, so the longer one counts. */
    for (size_t i = 0; i < s->child_count; i++) {
        struct life *life = &s->children[i]->life;
        life->overdue_ms = MAX(life->overdue_ms, s->now_ms + settings.membership.lease_ms);
    }
}

static void take_message(struct supervisor *s, struct child *child, const Message *message) {
    if (message->body_case == MESSAGE__BODY_PROGRESS) {
        take_progress(s, child, message);
    } else if (message->body_case == MESSAGE__BODY_RELOAD && child == narrator(s)) {
        note_step(s, MAX(message->step, 1) - 1);
        take_reload(s, message->reload->settings);
    } else if (message->body_case == MESSAGE__BODY_PING && child == narrator(s)) {
        s->settings.membership.lease_ms = message->ping->lease_ms;
        s->answered_ms = s->now_ms;
    } else if (message->body_case == MESSAGE__BODY_WORKER_REJECTION) {
        deaths_record_rejection(s, message->worker_rejection);
    } else if (message->body_case == MESSAGE__BODY_END && !message->end->worker && !child->end) {
        child->end = wire_copy(message->end);
        child->end_ms = s->now_ms;
    }
}

void lifeline_read(struct supervisor *s, struct child *child) {
    struct life *life = &child->life;
    life->readable = false;
    if (!life->lifeline)
        return;
    struct delivery delivery;
    enum channel_state state;
    while ((state = channel_receive(life->lifeline, &delivery)) == CHANNEL_DELIVERED) {
        life->heard = true;
        life->heard_ms = s->now_ms;
        take_message(s, child, delivery.message);
        life->overdue_ms = s->now_ms + s->settings.membership.lease_ms;
        delivery_close(&delivery);
    }
    if (state == CHANNEL_CLOSED)
        lifeline_close(child);
}

void lifeline_check_silence(struct supervisor *s, struct child *child) {
    if (child->life.doomed || services_have_ended(s) || !deadline_passed(s, child->life.overdue_ms))
        return;
    child_kill(child);
    display_line(&s->display, "%s has been silent for too long", child->name);
}
