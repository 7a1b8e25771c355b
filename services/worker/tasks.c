/* What a worker's trainer does next, and what comes of it. */
#include "services/worker/core_private.h"

bool worker_take_image(struct worker_core *core, const struct task *task, const char *flaw) {
    if (!is_current(core, task->generation))
        return false;
    if (flaw) {
        core->bad_image = task->stamp;
        SET_TEXT(core->bad_image_cause.text, flaw);
        worker_trouble(core, task->generation, "it was given a damaged state");
        return false;
    }
    move_stamp(core, task->stamp);
    core->setup.initial_hash = core->stint->initial_hash;
    core->stint->is_joiner = core->is_mid_iteration = false;
    attendance_caught_up(core->attendance);
    return true;
}

void worker_computed(struct worker_core *core) {
    core->stack.finished++;
}

void worker_abandon(struct worker_core *core, const struct task *task) {
    core->stack.is_stale = true;
    worker_trouble(core, task->generation, "it abandoned a share");
}

void worker_became_quiet(struct worker_core *core) {
    struct stint_step *step = core->stint ? &core->stint->step : NULL;
    if (!step || core->stint->trouble.text[0] || step->buckets_offered == step->buckets_ready ||
        !core->ports.is_quiet(core->ports.context))
        return;
    step->buckets_offered = step->buckets_ready;
    Offer *offer = PART(Offer, offer, .buckets = step->buckets_offered,
                        .has_requests_checkpoint = core->requests_checkpoint,
                        .requests_checkpoint = core->requests_checkpoint);
    worker_send(core, WIRE(OFFER, offer, offer, core->generation, core->stamp.step + 1), NULL);
}

void worker_offer(struct worker_core *core, uint64_t generation, uint64_t step, uint32_t buckets) {
    if (!is_current(core, generation) || step != core->stamp.step + 1)
        return;
    core->stint->step.buckets_ready = MAX(core->stint->step.buckets_ready, buckets);
    worker_became_quiet(core);
}

/* Keeps the finished shares if the new hand begins with the same ones. */
static void restack(struct worker_core *core, const struct hand *hand) {
    bool keep = !core->stack.is_stale && core->stack.finished <= hand->shares;
    for (uint32_t i = 0; keep && i < core->stack.finished; i++)
        keep = hand_share(hand, i) == hand_share(&core->stack.hand, i);
    core->stack.hand = *hand;
    core->stack.finished = keep ? core->stack.finished : 0;
    core->stack.is_stale = false;
}

static struct task next_share(struct worker_core *core, struct task task) {
    struct stint_step *step = &core->stint->step;
    if (step->values_sent < core->stack.finished) {
        task.kind = TASK_SEND_VALUES;
        task.index = step->values_sent++;
    } else if (core->stack.finished < core->stack.hand.shares) {
        task.kind = TASK_COMPUTE;
        task.index = core->stack.finished;
        core->is_mid_step = true;
    } else {
        task.kind = TASK_OFFER;
        step->stage = TO_COMMIT;
        attendance_move(core->attendance, core->stamp.step, STAGE__COMMITTING);
    }
    return task;
}

/* A rest waits for the audits of those who had begun the step, and they may be waiting for this
 * trainer at a meeting inside it. So it is given its share, in no generation. */
static struct task next_in_rest(struct worker_core *core, struct task task) {
    if (!attendance_is_called(core->attendance))
        return task;
    /* REKNIT_INTERRUPTED discards a fixed rank's share, and its trainer asks for it again. */
    bool has_share = core->is_mid_step && !(core->setup.has_fixed_rank && !core->stack.finished);
    if (core->stint->step.order.evaluate || has_share || !core->stack.hand.shares) {
        attendance_decline(core->attendance);
        return task;
    }
    task.generation = 0;
    return next_share(core, task);
}

static struct task next_in_step(struct worker_core *core, struct task task) {
    struct stint_step *step = &core->stint->step;
    const Order *order = &step->order;
    bool is_deputy = order->deputy == core->setup.id;
    task.rests = order->rest;
    task.is_past_last_step = order->evaluate;
    task.audit_offset = order->audit_offset;
    task.audit_bytes = order->audit_bytes;
    for (; task.kind == TASK_WAIT && step->stage < TO_COMPUTE; step->stage++) {
        if (step->stage == TO_BEGIN) {
            core->stack.is_stale |= task.is_past_last_step; /* its slots are given back */
            restack(core, &core->stint->hand);
            task.kind = TASK_BEGIN;
            attendance_move(core->attendance, core->stamp.step, STAGE__COMPUTING);
        } else if (step->stage == TO_EXPORT && core->is_mid_iteration) {
            worker_decline_state_tasks(core, core->generation);
        } else if (step->stage == TO_EXPORT && is_deputy && order->export) {
            task.kind = TASK_EXPORT;
        } else if (step->stage == TO_EVALUATE && is_deputy && order->evaluate) {
            task.kind = TASK_EVALUATE;
        } else if (step->stage == TO_AUDIT && order->audit_bytes) {
            task.kind = TASK_AUDIT;
            task.follows_export = is_deputy && order->export && !order->evaluate;
        }
    }
    if (task.kind != TASK_WAIT || step->stage != TO_COMPUTE)
        return task;
    return order->rest ? next_in_rest(core, task) : next_share(core, task);
}

struct task worker_next(struct worker_core *core) {
    struct stint *stint = core->stint;
    struct task task = {.kind = TASK_WAIT, .generation = core->generation, .stamp = core->stamp};
    bool finishes = attendance_finishes(core->attendance);
    if (core->update_is_due) {
        core->update_is_due = false;
        task.kind = TASK_UPDATE;
        attendance_move(core->attendance, core->stamp.step, STAGE__UPDATING);
    } else if (core->ended) {
        task.kind = TASK_END;
        task.outcome = core->outcome;
        task.verdict = core->verdict.text;
    } else if (core->has_adjourned && !finishes) {
        task.kind = TASK_END;
        task.outcome = OUTCOME__FINISHED;
        attendance_move(core->attendance, core->stamp.step, STAGE__EPILOGUE);
    } else if (stint && stint->assignment) {
        task.kind = TASK_ADOPT;
        task.assignment = stint->assignment;
        stint->assignment = NULL;
    } else if (stint && stint->is_joiner && stint->image) {
        task.kind = TASK_IMPORT;
        task.stamp = stint->start;
        task.image = stint->image;
        stint->image = NULL;
    } else if (stint && !stint->is_joiner && !stint->trouble.text[0] &&
               (!finishes || stint->step.order.rest)) {
        task = next_in_step(core, task);
    }
    return task;
}
