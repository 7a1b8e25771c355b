/* reknit_start, and the memory that training needs. */
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/io/shared_memory.h"
#include "services/worker/drilled.h"
#include "services/worker/extras.h"
#include "services/worker/finite_check.h"
#include "services/worker/gpu.h"
#include "services/worker/readiness.h"
#include "services/worker/sigterm.h"
#include "services/worker/state.h"
#include "services/worker/values.h"

/* Pages for the result, and for the slots that a hand of this many shares fills. */
static bool populate_slots(reknit *job, uint32_t shares, struct error *error) {
    const char *top = arena_slot(&job->arena, 31 - (uint32_t)__builtin_clz(MAX(shares, 1)));
    size_t bytes = (size_t)(top - job->arena.tensors) + job->map.leaf_bytes;
    return shared_memory_populate_to(job->host_tensors, &job->populated_bytes, bytes, error);
}

/* To fail for want of memory would pass the shares to the next survivor, and so on until no replica
 * was left. A dead neighbour's memory comes free in a moment, and a swap lets in a replacement. */
static void await_slots(reknit *job, uint32_t shares) {
    enum { PATIENCE_MS = 1000, PAUSE_MS = 10 };
    struct error error;
    for (int waited_ms = 0; waited_ms < PATIENCE_MS; waited_ms += PAUSE_MS) {
        if (populate_slots(job, shares, &error))
            return;
        usleep(PAUSE_MS * 1000);
    }
    error_prefix(&error, "it has no slots for %" PRIu32 " shares", shares);
    session_redo(job, error.text);
}

void session_fit_memory(reknit *job) {
    if (job->gpu)
        return;
    if (job->task.is_past_last_step) {
        /* Room for the last checkpoint's image. A trainer may still look at the last result. */
        shared_memory_vacate(job->host_tensors, &job->populated_bytes, job->map.leaf_bytes);
    } else if (!job->task.rests) {
        await_slots(job, job->assignment.hand.shares);
    }
}

static bool reserve_arena(reknit *job, struct error *error) {
    const struct settings *settings = &job->assignment.settings;
    job->max_shares = (uint32_t)divide_up(job->schedule.shares, settings->workers.min);
    job->layout = layout_new(&job->model, settings->reducer.bucket_bytes);
    arena_map_init(&job->map, &job->model, job->layout, job->max_shares);
    job->control = shared_memory_reserve("reknit-control", job->map.control_bytes, error);
    if (!job->control)
        return false;
    job->arena = (struct arena){.map = &job->map, .control = job->control->data};

    job->host_tensors = shared_memory_new("reknit-slots", job->map.tensor_bytes, error);
    if (!job->host_tensors)
        return false;
    /* A GPU worker's host memory gets its pages only if a plan stages through it. */
    if (job->device->index >= 0) {
        job->gpu = gpu_new(job, &job->map, error);
        job->arena.tensors = job->gpu ? gpu_tensors(job->gpu)->data : NULL;
        return job->gpu;
    }
    /* With one share each, the slots for others' shares would be most of a worker's memory. They
     * stay empty until a fault, but it is better to learn now that they would not fit. */
    bool has_one_share = job->schedule.shares <= settings_count_workers(settings);
    job->arena.tensors = job->host_tensors->data;
    return shared_memory_fits(job->host_tensors, job->map.tensor_bytes, error) &&
           populate_slots(job, has_one_share ? 1 : job->max_shares, error);
}

static bool reserve_memory(reknit *job, struct error *error) {
    if (!reserve_arena(job, error))
        return fail_within(error, "cannot reserve the result and %" PRIu32 " gradient slots",
                           job->map.slot_count);
    job->samples = allocate(schedule_share_capacity(&job->schedule), sizeof *job->samples);
    job->hashes = allocate(job->model.n_tensors + 1, sizeof *job->hashes);
    job->extras = model_uses(&job->model, FEATURE_EXTRAS) ? extras_new() : NULL;
    job->readiness = readiness_new(&job->model);
    job->state = state_new(&job->model, job->data, job->device, job->queue, error);
    if (job->state)
        job->values = values_new(job, error);
    return job->values;
}

reknit_status reknit_start(reknit *job, uint64_t dataset_size) {
    if (!job->agent || !job->queue || job->layout)
        return session_refuse(job, REKNIT_INVALID, "reknit_start comes once, after reknit_open");
    const struct settings *settings = &job->assignment.settings;
    job->model.samples = dataset_size;
    if (!declarations_close(job, &job->error) ||
        !schedule_init(&job->schedule, settings, dataset_size, &job->error))
        return REKNIT_INVALID;

    bool has_fixed_rank =
        job->schedule.is_per_worker && settings->workers.on_failure == ON_FAILURE_REPLACE;
    if (has_fixed_rank && model_uses(&job->model, FEATURE_EPILOGUE))
        return session_refuse(job, REKNIT_INVALID,
                              "reknit_start: REKNIT_EPILOGUE cannot be used with "
                              "workers.on_failure replace; meet before reknit_finish instead");
    if (has_fixed_rank && !job->core)
        return session_refuse(job, REKNIT_INVALID,
                              "reknit_start: with workers.on_failure replace, call reknit_meet "
                              "first, which assigns the ranks");

    struct worker_setup setup = {.id = job->id,
                                 .model_digest = model_digest(&job->model),
                                 .name = job->name,
                                 .compute = job->compute ? job->compute : "",
                                 .data_hash = job->data_hash,
                                 .gpu = job->device->uuid,
                                 .settings = settings,
                                 .model = &job->model};
    if (!reserve_memory(job, &job->error) || !drilled_start(job, &job->error) ||
        !duty_hash_initial_state(job, &setup.initial_hash, &job->error))
        return REKNIT_FAILED;
    setup.notes = arena_notes(&job->arena);
    sigterm_install_handler(job);
    session_introduce(job, &setup);
    return REKNIT_OK;
}

void session_release_memory(reknit *job) {
    if (job->errand >= ERRAND_LOAD)
        block_drop(job->task.image);
    drilled_free(job->drilled);
    finite_check_free(job->finite_check);
    values_free(job->values);
    state_free(job->state);
    block_drop(job->control);
    block_drop(job->host_tensors);
    arena_map_release(&job->map);
    layout_free(job->layout);
    wire_free(job->arena_order);
    assignment_release(&job->assignment);
    extras_free(job->extras);
    free(job->samples);
    free(job->peeked_samples);
    free(job->hashes);
    readiness_free(job->readiness);
    duty_forget_summary(job);
    free(job->summary);
    declarations_free(job);
}
