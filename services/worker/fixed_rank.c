/* The part of a worker's core that only a fixed rank uses. */
#include "services/worker/core_private.h"

FixedRank *worker_get_fixed_rank(const struct worker_core *core, FixedRank *storage) {
    const struct worker_setup *setup = &core->setup;
    if (!setup->has_fixed_rank)
        return NULL;
    *storage = *PART(FixedRank, fixed_rank, .attempt = setup->attempt,
                     .host_worker_count = setup->host_worker_count,
                     .has_extras = setup->model && model_uses(setup->model, FEATURE_EXTRAS));
    attendance_get_rank(core->attendance, storage);
    return storage;
}

void worker_set_consistent(struct worker_core *core, bool is_consistent) {
    core->is_mid_iteration = core->setup.has_fixed_rank && !is_consistent;
}

bool worker_is_consistent(const struct worker_core *core) {
    return !core->is_mid_iteration;
}

void worker_request_checkpoint(struct worker_core *core) {
    core->requests_checkpoint = true;
}

bool worker_has_state_tasks(const struct worker_core *core) {
    const struct stint_step *step = core->stint ? &core->stint->step : NULL;
    if (!core->setup.has_fixed_rank || !step || step->stage != TO_BEGIN || core->update_is_due)
        return false;
    return step->order.audit_bytes || (step->order.export && step->order.deputy == core->setup.id);
}

reknit_state_task worker_get_state_task(const struct worker_core *core) {
    const Order *order = core->stint ? &core->stint->step.order : NULL;
    if (!order || !order->audit_bytes)
        return REKNIT_NO_STATE_TASK;
    return order->checkpoint ? REKNIT_CHECKPOINT_STATE : REKNIT_AUDIT_STATE;
}

void worker_decline_state_tasks(struct worker_core *core, uint64_t generation) {
    if (!is_current(core, generation))
        return;
    Order *order = &core->stint->step.order;
    if (!order->audit_bytes && !(order->export && order->deputy == core->setup.id))
        return;
    order->audit_bytes = 0;
    order->export = false;
    Audit *audit =
        PART(Audit, audit, .worker = core->setup.id, .has_is_declined = true, .is_declined = true);
    worker_send(core, WIRE(AUDIT, audit, audit, generation, core->stamp.step + 1), NULL);
}
