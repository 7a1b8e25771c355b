/* What a worker makes of swaps, plans and commits. */
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "services/worker/core_private.h"

struct worker_core *worker_new(const struct worker_ports *ports, const struct worker_setup *setup) {
    struct worker_core *core = allocate(1, sizeof *core);
    core->ports = *ports;
    core->attendance = attendance_new(
        &(struct attendance_setup){ports->context, ports->send, setup->id, setup->name});
    worker_enrol(core, setup);
    return core;
}

void worker_enrol(struct worker_core *core, const struct worker_setup *setup) {
    core->setup = *setup;
    core->settings = *setup->settings;
    attendance_set_fixed_ranks(core->attendance, setup->has_fixed_rank);
    if (setup->notes)
        attendance_move(core->attendance, 0, STAGE__UPDATING);
}

struct attendance *worker_attendance(struct worker_core *core) {
    return core->attendance;
}

bool worker_has_ended(const struct worker_core *core) {
    return core->ended;
}

void assignment_release(struct assignment *assignment) {
    wire_free(assignment->ready_order);
    free(assignment->members);
}

static void free_stint(struct worker_core *core) {
    if (!core->stint)
        return;
    if (core->stint->assignment)
        assignment_release(core->stint->assignment);
    free(core->stint->assignment);
    block_drop(core->stint->image);
    free(core->stint);
    core->stint = NULL;
}

void worker_free(struct worker_core *core) {
    if (!core)
        return;
    free_stint(core);
    attendance_free(core->attendance);
    free(core->job_settings);
    free(core);
}

uint64_t worker_generation(const struct worker_core *core) {
    return core->generation;
}

void worker_send(struct worker_core *core, const Message *message, struct block *image) {
    if (is_current(core, message->generation))
        core->ports.send(core->ports.context, message, image);
}

static void end_generation(struct worker_core *core, Report *report) {
    free_stint(core);
    core->awaits_plan = false;
    attendance_link(core->attendance, 0);
    core->ports.halt(core->ports.context, report);
}

void worker_disconnected(struct worker_core *core) {
    end_generation(core, &(Report){.id = 0});
}

static void end(struct worker_core *core, Outcome outcome, const char *reason) {
    worker_disconnected(core);
    core->ended = true;
    core->outcome = outcome;
    SET_TEXT(core->verdict.text, reason);
}

void worker_fail(struct worker_core *core, const char *cause) {
    if (!core->ended)
        end(core, OUTCOME__FAILED, cause);
}

void worker_pulse(struct worker_core *core, uint64_t busy_ms) {
    Pulse *pulse = PART(Pulse, pulse, .busy_ms = busy_ms, .leaving = core->leaving,
                        .trouble = core->stint ? core->stint->trouble.text : "");
    core->ports.send(core->ports.context, WIRE(PULSE, pulse, pulse, core->generation, 0), NULL);
}

void worker_leave(struct worker_core *core) {
    core->leaving = true;
}

void worker_defer_joiners(struct worker_core *core, bool defers) {
    core->defers_joiners = defers;
}

void worker_trouble(struct worker_core *core, uint64_t generation, const char *cause) {
    if (!is_current(core, generation) || core->stint->trouble.text[0])
        return;
    SET_TEXT(core->stint->trouble.text, cause);
    worker_pulse(core, 0);
}

static struct stamp prepared_stamp(const struct worker_core *core) {
    if (!core->setup.notes)
        return (struct stamp){0};
    uint64_t generation = core->setup.notes->prepared_generation;
    return (struct stamp){generation, core->setup.notes->prepared_step};
}

/* The reducer drained before it passed the swap on, so the note will not change now. */
static void take_swap(struct worker_core *core, uint64_t generation) {
    const struct worker_setup *setup = &core->setup;
    struct stamp prepared = prepared_stamp(core);
    FixedRank fixed_rank;
    Report *report =
        PART(Report, report, .fixed_rank = worker_get_fixed_rank(core, &fixed_rank),
             .id = setup->id, .name = (char *)setup->name, .stamp = STAMP_PART(core->stamp),
             .prepared = prepared.generation ? STAMP_PART(prepared) : NULL,
             .initial_hash = setup->initial_hash, .model_digest = setup->model_digest,
             .has_data_hash = true, .data_hash = setup->data_hash,
             .compute = (char *)setup->compute, .gpu = (char *)setup->gpu, .leaving = core->leaving,
             .bad_image = core->bad_image_cause.text[0] ? STAMP_PART(core->bad_image) : NULL,
             .bad_image_cause = core->bad_image_cause.text, .is_guest = !setup->notes,
             .is_mid_step = core->is_mid_step || core->defers_joiners,
             .has_adjourned = core->has_adjourned);
    attendance_report(core->attendance, report);
    end_generation(core, report);
    core->generation = generation;
    core->awaits_plan = setup->notes;
    core->ports.send(core->ports.context, WIRE(REPORT, report, report, generation, 0), NULL);
    core->bad_image_cause.text[0] = '\0';
    attendance_link(core->attendance, generation);
}

/* Applies the prepared result if it is the one that was committed, and forgets it either way. */
static bool settle_prepared(struct worker_core *core, struct stamp committed) {
    bool applies = committed.generation && stamp_equal(prepared_stamp(core), committed);
    core->setup.notes->prepared_generation = 0;
    if (applies) {
        move_stamp(core, committed);
        core->update_is_due = true;
        core->is_mid_iteration = core->setup.has_fixed_rank;
    }
    return applies;
}

static void await_step(struct stint *stint, const Order *order) {
    stint->step = (struct stint_step){.order = *order};
}

static const Member *find_self(const struct worker_core *core, const Plan *plan, uint32_t *rank) {
    *rank = 0;
    for (size_t i = 0; i < plan->n_hosts; i++)
        for (size_t j = 0; j < plan->hosts[i]->n_members; j++, ++*rank)
            if (plan->hosts[i]->members[j]->id == core->setup.id)
                return plan->hosts[i]->members[j];
    return NULL;
}

static bool adopt_settings(struct worker_core *core, const char *text, struct error *error) {
    if (core->job_settings && strcmp(core->job_settings, text) == 0)
        return true;
    free(core->job_settings);
    core->job_settings = copy_text(text);
    core->stack.is_stale = true;
    if (!settings_adopt(&core->settings, text, error))
        return false;
    if (core->setup.model)
        model_apply_proposals(core->setup.model, &core->settings);
    return true;
}

/* Gradients lie in their slots in this order. */
static void note_ready_order(struct worker_core *core, const ReadyOrder *order) {
    uint64_t hash =
        order ? XXH3_64bits(order->tensors, order->n_tensors * sizeof *order->tensors) : 0;
    core->stack.is_stale |= hash != core->stack.order_hash;
    core->stack.order_hash = hash;
}

static uint64_t *list_members(const Plan *plan, uint32_t count) {
    uint64_t *members = allocate(count, sizeof *members), *next = members;
    for (size_t i = 0; i < plan->n_hosts; i++)
        for (size_t j = 0; j < plan->hosts[i]->n_members; j++)
            *next++ = plan->hosts[i]->members[j]->id;
    return members;
}

static bool has_only_joiners(const Plan *plan) {
    for (size_t i = 0; i < plan->n_hosts; i++)
        for (size_t j = 0; j < plan->hosts[i]->n_members; j++)
            if (!plan->hosts[i]->members[j]->joiner)
                return false;
    return true;
}

/* A finish that is not everybody's leaves this worker without a job. */
static void check_finish(struct worker_core *core, bool was_finishing) {
    if (!was_finishing || attendance_finishes(core->attendance))
        return;
    struct error error = {"the job has gone on without this worker"};
    attendance_outcome(core->attendance, &(reknit_meeting){0}, &error);
    end(core, OUTCOME__FAILED, error.text);
}

/* In the middle of an iteration the trainer needs every rank to reach its end. So it would never
 * get there while a rank is missing, or waits for this worker's state. One that has called
 * reknit_finish exports only for the last checkpoint. */
static void decline_if_blocked(struct worker_core *core, const Plan *plan, const Member *self) {
    FixedRank fixed_rank;
    if (self->joiner || !worker_get_fixed_rank(core, &fixed_rank))
        return;
    bool is_rank_missing = core->stint->assignment->workers < fixed_rank.world_size;
    bool is_donor = plan->order->deputy == self->id && plan->order->export && !plan->order->rest;
    if (core->is_mid_iteration ? is_rank_missing || is_donor
                               : is_donor && attendance_finishes(core->attendance))
        worker_decline_state_tasks(core, core->generation);
}

static void take_plan(struct worker_core *core, const Plan *plan) {
    uint32_t rank = 0;
    const Member *self = find_self(core, plan, &rank);
    struct error error = {"the plan leaves this worker out"};
    if (!self || !adopt_settings(core, plan->settings, &error)) {
        end(core, OUTCOME__FAILED, error.text);
        return;
    }
    settle_prepared(core, stamp_of(plan->start));
    note_ready_order(core, plan->ready_order);

    struct deal *deal = deal_new(plan, core->settings.batch.mode == BATCH_PER_WORKER
                                           ? ONE_SHARE_EACH
                                           : (uint32_t)core->settings.batch.shares);
    struct stint *stint = core->stint = allocate(1, sizeof *stint);
    stint->hand = deal->workers[rank];
    stint->assignment = allocate(1, sizeof *stint->assignment);
    *stint->assignment =
        (struct assignment){.generation = core->generation,
                            .settings = core->settings,
                            .path = plan->path,
                            .rests = plan->order->rest,
                            .is_resume = has_only_joiners(plan),
                            .rank = rank,
                            .workers = deal->worker_count,
                            .shares = deal->shares,
                            .members = list_members(plan, deal->worker_count),
                            .hand = stint->hand,
                            .ready_order = plan->ready_order ? wire_copy(plan->ready_order) : NULL};
    stint->is_joiner = self->joiner;
    stint->start = stamp_of(plan->start);
    stint->initial_hash = plan->initial_hash;
    await_step(stint, plan->order);
    core->awaits_plan = false;
    core->ports.planned(core->ports.context, plan, stint->assignment, deal->workers);
    deal_free(deal);
    decline_if_blocked(core, plan, self);
    attendance_plan(core->attendance, self->joiner, plan->start->step);
}

static void take_adjournment(struct worker_core *core, struct stamp last) {
    if (!core->awaits_plan || !stamp_equal(core->stamp, last))
        return;
    core->has_adjourned = true;
    attendance_adjourn(core->attendance, last.step);
}

static void take_in_stint(struct worker_core *core, const Message *message, struct block *image) {
    struct stint *stint = core->stint;
    switch (message->body_case) {
    case MESSAGE__BODY_COMMIT:
        if (settle_prepared(core, (struct stamp){message->generation, message->step}))
            await_step(stint, message->commit);
        else
            worker_trouble(core, core->generation, "it was not prepared for a commit");
        break;
    case MESSAGE__BODY_IMAGE:
        if (!image)
            end(core, OUTCOME__FAILED, "the job's state could not be mapped");
        else if (stint->is_joiner && !stint->image)
            stint->image = block_hold(image);
        break;
    case MESSAGE__BODY_LAUNCH:
    case MESSAGE__BODY_GROUP_ID:
        core->ports.direct(core->ports.context, message);
        break;
    default:
        break;
    }
}

void worker_receive(struct worker_core *core, const Message *message, struct block *image) {
    if (core->ended)
        return;
    bool was_finishing = attendance_finishes(core->attendance);
    bool is_for_meeting =
        message->body_case == MESSAGE__BODY_CALL || message->body_case == MESSAGE__BODY_MINUTES;
    if (message->body_case == MESSAGE__BODY_END)
        end(core, message->end->outcome, message->end->reason);
    else if (message->body_case == MESSAGE__BODY_SWAP && message->generation > core->generation)
        take_swap(core, message->generation);
    else if (message->body_case == MESSAGE__BODY_PLAN && message->generation == core->generation &&
             core->awaits_plan)
        take_plan(core, message->plan);
    else if (is_for_meeting && message->generation == core->generation)
        attendance_receive(core->attendance, message);
    else if (message->body_case == MESSAGE__BODY_ADJOURN && message->generation == core->generation)
        take_adjournment(core, stamp_of(message->adjourn));
    else if (is_current(core, message->generation))
        take_in_stint(core, message, image);
    check_finish(core, was_finishing);
}
