/* The membership core's doors: events in, and words for the outside world out. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/model/layout.h"
#include "common/model/policies.h"
#include "services/membership/internal.h"

struct membership *membership_new(const struct membership_ports *ports,
                                  const struct membership_setup *setup, uint64_t now_ms) {
    struct membership *m = allocate(1, sizeof *m);
    m->ports = *ports;
    m->settings = *setup->settings;
    m->is_minimum_explicit = settings_is_explicit(setup->settings, "workers.min");
    m->tag = setup->tag;
    m->highest_number =
        MAX(setup->generation_ceiling, generation_number(setup->position.generation));
    m->position = setup->position;
    m->now_ms = m->started_ms = m->audited_ms = m->last_checkpoint_ms = now_ms;
    m->doubt_until_ms = now_ms + m->settings.membership.lease_ms;
    m->phase = SWAPPING;
    m->metrics = wire_copy(PART(Prepared, prepared, .n_metrics = 0));
    absent_hosts_load(m);
    settings_log_load(m);
    return m;
}

void membership_forget_model(struct membership *m) {
    for (size_t i = 0; i < COUNT_OF(m->compute); i++) {
        free(m->compute[i]);
        m->compute[i] = NULL;
    }
    wire_free(m->model);
    wire_free(m->ready_order);
    wire_free(m->last_word);
    wire_free(m->evaluation);
    m->model = NULL;
    m->ready_order = NULL;
    m->last_word = NULL;
    m->evaluation = NULL;
    m->model_digest = m->audit_cursor = m->failed_checkpoint_step = 0;
    m->schedule = (struct schedule){0};
    m->final_state = (struct stamp){0};
    m->digest[0] = m->export_failure.text[0] = '\0';
}

void membership_free(struct membership *m) {
    if (!m)
        return;
    while (m->peer_count)
        roster_remove(m, m->peers[0]);
    free(m->peers);
    absent_hosts_free(m);
    settings_log_free(m);
    free(m->audit.hashes);
    wire_free(m->metrics);
    meetings_forget(m);
    membership_forget_model(m);
    free(m);
}

uint64_t membership_dropped(const struct membership *m) {
    return m->dropped;
}

void membership_send(struct membership *m, const struct peer *peer, const Message *message) {
    m->ports.send(m->ports.context, peer->route, message);
}

void membership_tell_workers(struct membership *m, const Message *message) {
    for (size_t i = 0; i < m->peer_count; i++)
        if (m->peers[i]->asked)
            membership_send(m, m->peers[i], message);
}

void membership_record(struct membership *m, const char *event, const char *json_format, ...) {
    va_list arguments;
    va_start(arguments, json_format);
    json_t *fields = json_vpack_ex(NULL, 0, json_format, arguments);
    va_end(arguments);
    /* Text that is not UTF-8 costs the line its fields, but the event is still on record. */
    m->ports.record(m->ports.context, event, fields ? fields : json_object());
}

static void show_progress(struct membership *m, char *notice) {
    Progress *progress =
        PART(Progress, progress, .steps = schedule_known_steps(&m->schedule), .workers = m->members,
             .n_metrics = m->metrics->n_metrics, .metrics = m->metrics->metrics, .notice = notice,
             .has_loss_step = m->schedule.is_per_worker && !m->ranks.is_fixed,
             .loss_step = m->loss_step, .epilogue_loss = m->epilogue_loss.text);
    for (size_t i = 0; m->phase == ENDED && i < m->peer_count; i++)
        progress->untold += !m->peers[i]->card->is_buffers;
    m->ports.tell_supervisor(m->ports.context,
                             WIRE(PROGRESS, progress, progress, m->generation, m->position.step));
}

void membership_notify(struct membership *m, const char *format, ...) {
    char notice[ERROR_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(notice, sizeof notice, format, arguments);
    va_end(arguments);
    show_progress(m, notice);
}

void membership_send_heartbeats(struct membership *m, char *notice) {
    for (size_t i = 0; i < m->peer_count; i++)
        roster_confirm_lease(m, m->peers[i]);
    show_progress(m, notice);
}

uint64_t membership_get_lease_ms(const struct membership *m) {
    return m->settings.membership.lease_ms;
}

static void send_end(struct membership *m, uint64_t route) {
    /* Until its first plan, a restarted membership does not know what state the workers hold. */
    bool is_saved =
        m->has_planned && (checkpoint_holds(m, m->position) || !checkpoint_is_enabled(m));
    End *end = PART(End, end, .outcome = m->outcome, .reason = m->verdict.text,
                    .has_needs_no_checkpoint = true,
                    .needs_no_checkpoint = is_saved || m->is_state_invalid);
    const Message *message = WIRE(END, end, end, m->generation, m->position.step);
    if (route)
        m->ports.send(m->ports.context, route, message);
    else
        m->ports.tell_supervisor(m->ports.context, message);
}

void membership_end(struct membership *m, Outcome outcome, const char *reason) {
    static const char *const events[] = {"done", "stopped", "failed", "failed"};
    checkpoint_drop_draft(m);
    m->phase = ENDED;
    absent_hosts_handle_end(m);
    m->outcome = outcome;
    SET_TEXT(m->verdict.text, reason);
    membership_record(m, events[outcome], "{sI ss}", "step", (json_int_t)m->position.step, "reason",
                      m->verdict.text);
    show_progress(m, "");
    for (size_t i = 0; i < m->peer_count; i++)
        send_end(m, m->peers[i]->route);
    send_end(m, 0);
}

static void answer_reload(struct membership *m, uint64_t route, char *refusal, uint64_t step) {
    Reloaded *reloaded = PART(Reloaded, reloaded, .refusal = refusal);
    m->ports.send(m->ports.context, route, WIRE(RELOADED, reloaded, reloaded, m->generation, step));
}

static bool accept_reload(struct membership *m, const Reload *reload, struct error *error) {
    if (m->phase == ENDED || m->phase == RESTING)
        return fail(error, "the job is ending");
    if (m->reload.route)
        return fail(error, "another reload is waiting for the end of the step");
    if (!settings_parse(&m->reload.settings, reload->settings, error))
        return false;
    if (!settings_agree(&m->settings, &m->reload.settings, SCOPE_FIXED | SCOPE_HOST, error))
        return fail_within(error, "a setting that is not live has changed");
    return model_check_reload(m->model, &m->settings, &m->reload.settings, error);
}

static void take_reload(struct membership *m, uint64_t route, const Reload *reload) {
    struct error error;
    if (!accept_reload(m, reload, &error)) {
        answer_reload(m, route, error.text, 0);
        return;
    }
    m->reload.route = route;
    swap_request(m, URGENCY__AT_BOUNDARY, "the settings were reloaded");
}

void membership_apply_reload(struct membership *m, uint64_t first_step) {
    if (!m->reload.route)
        return;
    m->settings = m->reload.settings;
    roster_renew_leases(m);
    char *text = settings_dump(&m->settings);
    membership_record(m, "reload", "{sI ss}", "step", (json_int_t)first_step, "settings", text);
    m->ports.tell_supervisor(
        m->ports.context,
        WIRE(RELOAD, reload, PART(Reload, reload, .settings = text), m->generation, first_step));
    free(text);
    answer_reload(m, m->reload.route, "", first_step);
    m->reload.route = 0;
}

static bool take_ready_order(struct membership *m, const ReadyOrder *order) {
    if (!ready_order_fits(m->model, order->tensors, order->n_tensors) ||
        (m->ready_order && order->n_tensors < m->ready_order->n_tensors))
        return false;
    wire_free(m->ready_order);
    m->ready_order = wire_copy(order);
    membership_record(m, "rebuild", "{sI}", "seen_in_step", (json_int_t)m->position.step + 1);
    swap_request(m, URGENCY__AT_BOUNDARY, "the buckets are rebuilt in the order of backward");
    return true;
}

static bool take_from_host(struct membership *m, struct peer *host, const Message *message) {
    /* A file may take longer to write than a generation lasts. */
    if (message->body_case == MESSAGE__BODY_SAVED) {
        safekeeping_take_saved(m, host, message->saved);
        return true;
    }
    if (message->generation != m->generation)
        return false;
    bool for_this_step =
        host->planned && m->phase != SWAPPING && message->step == m->position.step + 1;
    if (message->body_case == MESSAGE__BODY_HOST_REPORT && m->phase == SWAPPING && host->asked &&
        !host->report)
        swap_take_report(m, host, message->host_report);
    else if (message->body_case == MESSAGE__BODY_PREPARED && for_this_step && host->awaited)
        commit_take_prepared(m, host, message->prepared);
    else if (message->body_case == MESSAGE__BODY_AUDIT && for_this_step &&
             message->audit->is_declined)
        safekeeping_handle_decline(m, message->audit->worker);
    else if (message->body_case == MESSAGE__BODY_AUDIT && for_this_step && m->audit.awaited)
        safekeeping_take_audit(m, message->audit);
    else if (message->body_case == MESSAGE__BODY_NON_FINITE && for_this_step)
        return non_finite_handle_report(m, message->non_finite);
    else if (message->body_case == MESSAGE__BODY_READY_ORDER && for_this_step)
        return take_ready_order(m, message->ready_order);
    else if (message->body_case == MESSAGE__BODY_MOTION)
        meetings_take_motion(m, message->motion);
    else if (message->body_case == MESSAGE__BODY_MINUTES)
        meetings_take_minutes(m, message->minutes);
    else if (message->body_case == MESSAGE__BODY_NO_IMAGE && host->planned)
        safekeeping_take_no_image(m, message->no_image);
    else if (message->body_case == MESSAGE__BODY_GROUP_ID && for_this_step) {
        for (size_t i = 0; i < m->peer_count; i++)
            if (m->peers[i]->awaited)
                membership_send(m, m->peers[i], message);
    } else
        return false;
    return true;
}

void membership_receive(struct membership *m, uint64_t route, const Message *message,
                        uint64_t now_ms) {
    m->now_ms = now_ms;
    if (message->body_case == MESSAGE__BODY_RELOAD) {
        take_reload(m, route, message->reload);
    } else if (message->body_case == MESSAGE__BODY_END) {
        membership_route_lost(m, route, now_ms);
    } else if (m->phase == ENDED) {
        send_end(m, route);
    } else if (message->body_case == MESSAGE__BODY_HEARTBEAT) {
        roster_heartbeat(m, route, message);
    } else {
        struct peer *host = roster_find(m, route);
        if (host)
            host->heard_ms = now_ms;
        if (!host || host->card->is_buffers || !take_from_host(m, host, message))
            m->dropped++;
    }
}

void membership_route_lost(struct membership *m, uint64_t route, uint64_t now_ms) {
    m->now_ms = now_ms;
    struct peer *peer = roster_find(m, route);
    if (peer)
        roster_lose(m, peer, "is gone");
    if (peer && m->phase == ENDED)
        show_progress(m, "");
}

void membership_wind_up(struct membership *m, Outcome outcome, const char *reason) {
    if (m->stopping || m->phase == ENDED)
        return;
    m->stopping = true;
    m->outcome = outcome;
    SET_TEXT(m->verdict.text, reason);
    if (m->phase == RUNNING)
        swap_request(m, URGENCY__AT_ONCE, "%s", reason);
}

void membership_stop(struct membership *m, uint64_t now_ms) {
    m->now_ms = now_ms;
    membership_wind_up(m, OUTCOME__STOPPED, "the job was asked to stop");
}

uint64_t membership_tick(struct membership *m, uint64_t now_ms) {
    m->now_ms = now_ms;
    if (pace_overslept(&m->pace, now_ms, m->settings.membership.lease_ms))
        roster_renew_leases(m);
    uint64_t next_ms = m->phase == ENDED ? UINT64_MAX : roster_expire_leases(m);
    commit_if_ready(m);
    gathering_check_start(m);
    if (m->phase == SWAPPING)
        swap_try_to_finish(m);
    meetings_conclude(m);
    checkpoint_stall_update(m);
    if (pace_beat(&m->pace, now_ms, m->settings.membership.lease_ms))
        show_progress(m, "");
    return MIN(next_ms, pace_next_beat_ms(&m->pace, m->settings.membership.lease_ms));
}
