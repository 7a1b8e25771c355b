/* The reducer's dealings with membership, and the life of its rounds. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/settings/patience.h"
#include "services/reducer/round.h"

enum { DRAIN_TIMEOUT_LEASES = 3 };

struct reducer *reducer_new(const struct reducer_ports *ports, const struct reducer_setup *setup,
                            uint64_t now_ms) {
    struct reducer *r = allocate(1, sizeof *r);
    r->ports = *ports;
    r->id = setup->id;
    SET_TEXT(r->name, setup->name);
    SET_TEXT(r->address, setup->address);
    r->token = copy_text(setup->token);
    r->keeps_checkpoints = setup->keeps_checkpoints;
    r->only_keeps = setup->only_keeps;
    r->host_queue = setup->host_queue;
    r->settings = *setup->settings;
    r->own_settings = settings_dump(&r->settings);
    r->now_ms = now_ms;
    r->uplink = uplink_new(r->settings.membership.lease_ms, now_ms);
    r->early_end = &r->early;
    return r;
}

void reducer_free(struct reducer *r) {
    if (!r)
        return;
    reducer_drop_round(r);
    workers_free(r);
    contacts_free(r);
    wire_free(r->survivors);
    wire_free(r->model);
    free(r->token);
    free(r->own_settings);
    free(r->job_settings);
    free(r);
}

const struct settings *reducer_get_settings(const struct reducer *r) {
    return &r->settings;
}

uint64_t reducer_dropped(const struct reducer *r) {
    return r->dropped;
}

void reducer_send_up(struct reducer *r, const Message *message) {
    r->ports.to_membership(r->ports.context, message);
}

void reducer_send_progress(struct reducer *r, char *notice) {
    Progress *progress =
        PART(Progress, progress, .steps = schedule_known_steps(&r->schedule),
             .workers = r->job_workers, .contacted = r->contacted, .notice = notice);
    char *names[MAX_WORKERS_PER_HOST];
    workers_describe_recovery(r, progress, names);
    r->ports.tell_supervisor(r->ports.context,
                             WIRE(PROGRESS, progress, progress, r->generation, r->committed_step));
}

void reducer_want_swap(struct reducer *r, Urgency urgency, const char *format, ...) {
    if (urgency <= r->urgency || r->ended)
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(r->reason.text, sizeof r->reason.text, format, arguments);
    va_end(arguments);
    r->urgency = urgency;
    contacts_send_heartbeat(r);
    if (urgency == URGENCY__AT_ONCE)
        reducer_send_progress(r, r->reason.text);
}

static struct parcel *take_early(struct reducer *r) {
    struct parcel *parcels = r->early;
    r->early = NULL;
    r->early_end = &r->early;
    return parcels;
}

void reducer_drop_round(struct reducer *r) {
    round_free(r->round);
    r->round = NULL;
    if (r->stage == PLANNED)
        r->stage = BETWEEN_PLANS;
    parcels_release(take_early(r));
}

void reducer_from_peer(struct reducer *r, uint64_t route, struct parcel *parcel, uint64_t now_ms) {
    r->now_ms = now_ms;
    const Message *message = parcel->message;
    bool is_current = message->generation == r->generation;
    if (message->body_case == MESSAGE__BODY_PING) {
        contacts_take_ping(r, route, message->ping);
        parcel->release(parcel);
    } else if (is_current &&
               (r->stage == AWAITING_PLAN || (r->round && message->step == r->round->step + 1))) {
        parcel->next = NULL;
        *r->early_end = parcel;
        r->early_end = &parcel->next;
    } else if (!is_current || !r->round || !round_from_peer(r->round, parcel)) {
        r->dropped++;
        parcel->release(parcel);
    }
}

static void replay_early(struct reducer *r) {
    for (struct parcel *parcel = take_early(r), *next; parcel; parcel = next) {
        next = parcel->next;
        reducer_from_peer(r, 0, parcel, r->now_ms);
    }
}

static bool may_hold_state(const struct reducer *r) {
    /* Workers that have outlived their reducer know a generation that this one took no part in. */
    bool may_hold = r->committed_step || r->highest_generation > r->generation;
    for (size_t i = 0; i < r->worker_count; i++)
        may_hold |= r->workers[i]->report && r->workers[i]->report->stamp->step;
    return may_hold;
}

static void end_host(struct reducer *r, Outcome outcome, const char *reason,
                     bool needs_no_checkpoint) {
    if (r->ended)
        return;
    r->ended = true;
    r->outcome = outcome;
    r->retains_workers = outcome >= OUTCOME__FAILED && !needs_no_checkpoint && may_hold_state(r);
    SET_TEXT(r->verdict.text, reason);
    reducer_drop_round(r);

    End *end = PART(End, end, .outcome = outcome, .reason = r->verdict.text,
                    .told = allocate(r->worker_count, sizeof(char *)),
                    .has_needs_no_checkpoint = true, .needs_no_checkpoint = !r->retains_workers);
    for (size_t i = 0; i < r->worker_count && !r->retains_workers; i++) {
        struct worker *worker = r->workers[i];
        bool has_finished = outcome != OUTCOME__FINISHED || worker_takes_part(worker);
        if (worker->card && !worker->evicted && has_finished)
            end->told[end->n_told++] = worker->card->name;
        workers_end(r, worker, outcome, r->verdict.text);
    }
    reducer_send_progress(r, "");
    r->ports.tell_supervisor(r->ports.context,
                             WIRE(END, end, end, r->generation, r->committed_step));
    free(end->told);
    /* Membership stays until it has heard this, because what it has not yet written dies with it.
     */
    reducer_send_up(
        r, WIRE(END, end, PART(End, end, .outcome = outcome, .reason = ""), r->generation, 0));
}

void reducer_end(struct reducer *r, Outcome outcome, const char *reason) {
    end_host(r, outcome, reason, false);
}

void reducer_drain(struct reducer *r) {
    r->draining = true;
    if (!r->uplink.answered && !r->worker_count)
        reducer_end(r, OUTCOME__STOPPED, "stopped before it had joined");
    reducer_want_swap(r, URGENCY__AT_BOUNDARY, "%s is draining", r->name);
}

void reducer_saved(struct reducer *r, struct stamp stamp, const char *failure) {
    r->saves--;
    Saved *saved = PART(Saved, saved, .stamp = STAMP_PART(stamp), .failure = (char *)failure);
    reducer_send_up(r, WIRE(SAVED, saved, saved, r->generation, stamp.step));
}

static bool take_swap(struct reducer *r, const Message *message) {
    if (message->generation <= r->highest_generation) {
        /* A membership that has lost its directory starts low, and must be told. */
        contacts_send_heartbeat(r);
        return false;
    }
    reducer_drop_round(r);
    r->generation = r->highest_generation = message->generation;
    r->known_model_digest = message->swap->model_digest;
    r->urgency = URGENCY__CONTENT;
    r->stage = REPORTING;
    if (message->swap->attempt > r->attempt) {
        r->attempt = message->swap->attempt;
        r->is_resize = message->swap->is_resize;
        reducer_send_progress(r, "");
    }
    workers_ask_for_reports(r, message);
    report_if_complete(r);
    return true;
}

static bool adopt_settings(struct reducer *r, const char *text, struct error *error) {
    if (r->job_settings && strcmp(r->job_settings, text) == 0)
        return true;
    if (!settings_adopt(&r->settings, text, error))
        return false;
    free(r->job_settings);
    r->job_settings = copy_text(text);
    Reload *reload = PART(Reload, reload, .settings = settings_dump(&r->settings));
    r->ports.tell_supervisor(r->ports.context, WIRE(RELOAD, reload, reload, r->generation, 0));
    free(reload->settings);
    return true;
}

static bool adopt_model(struct reducer *r, const Plan *plan, struct error *error) {
    if (plan->model) {
        if (!model_check(plan->model, error))
            return false;
        wire_free(r->model);
        r->model = wire_copy(plan->model);
        r->model_digest = model_digest(r->model);
    }
    if (!r->model || r->model_digest != plan->model_digest)
        return fail(error, "it names an unknown model");
    const ReadyOrder *order = plan->ready_order;
    if (order && !ready_order_fits(r->model, order->tensors, order->n_tensors))
        return fail(error, "its ready order is not of the model");
    model_apply_proposals(r->model, &r->settings);
    return schedule_init(&r->schedule, &r->settings, r->model->samples, error);
}

/* Contacts are kept by id, and memory on a GPU cannot be sent to a peer. */
static bool check_hosts(const Plan *plan, struct error *error) {
    size_t working_hosts = 0;
    for (size_t i = 0; i < plan->n_hosts; i++) {
        const Host *host = plan->hosts[i];
        bool repeats = plan->buffers && plan->buffers->id == host->id;
        for (size_t j = 0; j < i; j++)
            repeats |= plan->hosts[j]->id == host->id;
        if (repeats)
            return fail(error, "it names %s twice", host->name);
        working_hosts += host->n_members > 0;
    }
    return plan->path == PATH__HOST_MEMORY || plan->path == PATH__NCCL ||
           (plan->path == PATH__SHARED_GPU && working_hosts <= 1) ||
           fail(error, "its path does not suit its hosts");
}

static void take_plan(struct reducer *r, const Message *message) {
    const Plan *plan = message->plan;
    struct error error;
    if (!check_hosts(plan, &error) || !adopt_settings(r, plan->settings, &error) ||
        !adopt_model(r, plan, &error)) {
        error_prefix(&error, "membership sent a bad plan");
        reducer_end(r, OUTCOME__FAILED, error.text);
        return;
    }
    r->stage = PLANNED;
    r->plans = plan->ordinal;
    r->committed_step = plan->start->step;
    r->job_workers = 0;
    for (size_t i = 0; i < plan->n_hosts; i++)
        r->job_workers += (uint32_t)plan->hosts[i]->n_members;
    contacts_follow_plan(r, plan);
    r->round = round_new(r, message);
    replay_early(r);
}

static void take_end(struct reducer *r, const End *end) {
    struct worker *worker = end->worker ? workers_find_id(r, end->worker) : NULL;
    if (worker)
        workers_end(r, worker, end->outcome, end->reason);
    else if (!end->worker)
        end_host(r, end->outcome, end->reason, end->needs_no_checkpoint);
}

static bool take_from_membership(struct reducer *r, const Message *message) {
    if (message->body_case == MESSAGE__BODY_END)
        take_end(r, message->end);
    if (message->body_case == MESSAGE__BODY_END || message->body_case == MESSAGE__BODY_PING)
        return true;
    if (message->body_case == MESSAGE__BODY_SWAP)
        return take_swap(r, message);
    if (message->generation != r->generation)
        return false;
    if (message->body_case == MESSAGE__BODY_CALL || message->body_case == MESSAGE__BODY_MINUTES ||
        message->body_case == MESSAGE__BODY_ADJOURN) {
        workers_send_to_all(r, message);
        return true;
    }
    if (message->body_case == MESSAGE__BODY_PLAN && r->stage == AWAITING_PLAN) {
        take_plan(r, message);
        return true;
    }
    if (message->body_case == MESSAGE__BODY_COMMIT)
        r->committed_step = message->step;
    if (!r->round || !round_from_membership(r->round, message))
        return false;
    replay_early(r);
    return true;
}

void reducer_from_membership(struct reducer *r, const Message *message, uint64_t now_ms) {
    r->now_ms = now_ms;
    uint64_t lease_ms = r->uplink.lease_ms;
    uplink_hear(&r->uplink, message, now_ms);
    if (r->uplink.lease_ms != lease_ms) {
        workers_tell_lease(r);
        contacts_watch(r, true);
    }
    if (!r->ended && !take_from_membership(r, message))
        r->dropped++;
}

void reducer_membership_connected(struct reducer *r) {
    contacts_send_heartbeat(r);
}

bool reducer_work(struct reducer *r) {
    if (r->round && r->urgency == URGENCY__AT_ONCE)
        reducer_drop_round(r);
    struct error error;
    error.text[0] = '\0';
    bool more = r->round && round_work(r->round, &error);
    if (error.text[0]) {
        /* The workers are sound, and may be all the replicas, so the job ends with a checkpoint. */
        error_set(&r->failure, "%s: %s", r->name, error.text);
        reducer_drop_round(r);
        contacts_send_heartbeat(r);
    }
    return more;
}

static void watch_membership(struct reducer *r) {
    struct uplink *uplink = &r->uplink;
    /* On the run directory's machine, membership may still be opening slow storage. */
    uint64_t patience_ms =
        membership_patience_ms(&r->settings, uplink->answered || r->keeps_checkpoints);
    /* SIGTERM is soon followed by SIGKILL, and the emergency checkpoint must come before that. */
    if (r->draining && !r->keeps_checkpoints && may_hold_state(r))
        patience_ms = MIN(patience_ms, DRAIN_TIMEOUT_LEASES * uplink->lease_ms);
    if (r->now_ms - uplink->heard_ms > patience_ms) {
        struct error error;
        error_set(&error, "membership has not answered for %g s", (double)patience_ms / 1000);
        reducer_end(r, OUTCOME__FAILED, error.text);
    } else if (should_redial(uplink->heard_ms, &uplink->dialed_ms, r->now_ms, uplink->lease_ms)) {
        r->ports.redial_membership(r->ports.context);
    }
}

uint64_t reducer_tick(struct reducer *r, uint64_t now_ms) {
    r->now_ms = now_ms;
    struct uplink *uplink = &r->uplink;
    bool overslept = pace_overslept(&uplink->pace, now_ms, uplink->lease_ms);
    if (overslept)
        uplink->heard_ms = now_ms;
    uint64_t next_ms = UINT64_MAX;
    if (!r->ended) {
        next_ms = workers_expire_leases(r, overslept);
        uint64_t contacts_ms = contacts_watch(r, overslept);
        next_ms = MIN(next_ms, contacts_ms);
        survivors_expire(r, overslept);
        watch_membership(r);
    }
    if (pace_beat(&uplink->pace, now_ms, uplink->lease_ms)) {
        contacts_send_heartbeat(r);
        contacts_ping(r);
        reducer_send_progress(r, "");
    }
    return MIN(next_ms, pace_next_beat_ms(&uplink->pace, uplink->lease_ms));
}
