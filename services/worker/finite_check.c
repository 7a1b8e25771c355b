#include "services/worker/finite_check.h"

#include <stdlib.h>

#include "common/io/clock.h"
#include "common/model/non_finite.h"
#include "services/worker/state.h"

enum {
    /* 20 MB/s, for a scan that runs at several GB/s. */
    CPU_NS_PER_BYTE = 50,
    CPU_MIN_VISIT_BYTES = 4 * KIB,
    /* Each visit waits for the trainer's stream, so a GPU gets about one a second. */
    GPU_NS_PER_BYTE = 4000,
    GPU_MIN_VISIT_BYTES = 256 * KIB,
};

struct trained_tensor {
    uint32_t index;
    unsigned rejected_values; /* a mask of enum non_finite */
    size_t next_offset;
};

struct finite_check {
    uint32_t *untrained_indices;
    struct trained_tensor *trained;
    size_t untrained_count, trained_count, next_trained_index;
    uint64_t last_sample_ns;
};

static struct finite_check *create_check(const Model *model) {
    struct finite_check *check = allocate(1, sizeof *check);
    check->untrained_indices = allocate(model->n_tensors, sizeof *check->untrained_indices);
    check->trained = allocate(model->n_tensors, sizeof *check->trained);
    check->last_sample_ns = clock_ns();
    for (uint32_t i = 0; i < model->n_tensors; i++)
        if (tensor_is_state(model->tensors[i]) && tensor_bytes(model->tensors[i]))
            check->untrained_indices[check->untrained_count++] = i;
    return check;
}

void finite_check_free(struct finite_check *check) {
    if (!check)
        return;
    free(check->untrained_indices);
    free(check->trained);
    free(check);
}

bool finite_check_register_trained(reknit *job, struct error *error) {
    if (!job->finite_check)
        job->finite_check = create_check(&job->model);
    struct finite_check *check = job->finite_check;
    size_t remaining_count = 0;
    for (size_t i = 0; i < check->untrained_count; i++) {
        uint32_t index = check->untrained_indices[i];
        unsigned found = 0;
        if (!reknit_result(job, (int)index))
            check->untrained_indices[remaining_count++] = index;
        else if (state_find_non_finite(job->state, index, 0,
                                       tensor_bytes(job->model.tensors[index]), &found, error))
            check->trained[check->trained_count++] = (struct trained_tensor){
                .index = index, .rejected_values = HAS_NAN | (~found & HAS_INFINITY)};
        else
            return false;
    }
    check->untrained_count = remaining_count;
    return true;
}

/* Returns true if `found` has a value that the tensor must not hold. */
static bool report_if_rejected(reknit *job, const struct trained_tensor *tensor, unsigned found) {
    if (!(found & tensor->rejected_values))
        return false;
    NonFinite *report = PART(NonFinite, non_finite, .worker = job->id, .tensor = tensor->index,
                             .has_nan = (found & HAS_NAN) != 0);
    session_send(
        job, WIRE(NON_FINITE, non_finite, report, job->task.generation, job->task.stamp.step + 1),
        NULL);
    return true;
}

static bool check_range(reknit *job, const struct trained_tensor *tensor, size_t offset,
                        size_t bytes, struct error *error) {
    unsigned found = 0;
    if (!state_find_non_finite(job->state, tensor->index, offset, bytes, &found, error))
        return false;
    report_if_rejected(job, tensor, found);
    return true;
}

/* Round robin, so that one large tensor does not delay the others. */
bool finite_check_sample(reknit *job, struct error *error) {
    struct finite_check *check = job->finite_check;
    if (!check)
        return true;
    size_t min_visit_bytes = job->gpu ? GPU_MIN_VISIT_BYTES : CPU_MIN_VISIT_BYTES;
    uint64_t now_ns = clock_ns();
    size_t budget_bytes =
        (now_ns - check->last_sample_ns) / (job->gpu ? GPU_NS_PER_BYTE : CPU_NS_PER_BYTE);
    /* On a CPU the minimum takes under a microsecond, so every step can afford it. */
    if (!job->gpu)
        budget_bytes = MAX(budget_bytes, min_visit_bytes);
    for (size_t i = 0; i < check->trained_count && budget_bytes >= min_visit_bytes; i++) {
        struct trained_tensor *tensor = &check->trained[check->next_trained_index];
        check->next_trained_index = (check->next_trained_index + 1) % check->trained_count;
        check->last_sample_ns = now_ns;
        size_t total_bytes = tensor_bytes(job->model.tensors[tensor->index]);
        size_t bytes =
            MIN(total_bytes - tensor->next_offset, budget_bytes - budget_bytes % min_visit_bytes);
        if (!check_range(job, tensor, tensor->next_offset, bytes, error))
            return false;
        tensor->next_offset = (tensor->next_offset + bytes) % total_bytes;
        budget_bytes -= MAX(bytes, min_visit_bytes);
    }
    return true;
}

bool finite_check_all(reknit *job, struct error *error) {
    const struct finite_check *check = job->finite_check;
    for (size_t i = 0; check && i < check->trained_count; i++) {
        const struct trained_tensor *tensor = &check->trained[i];
        if (!check_range(job, tensor, 0, tensor_bytes(job->model.tensors[tensor->index]), error))
            return false;
    }
    return true;
}

bool finite_check_snapshot(reknit *job) {
    const struct finite_check *check = job->finite_check;
    for (size_t i = 0; check && i < check->trained_count; i++) {
        const struct trained_tensor *tensor = &check->trained[i];
        if (report_if_rejected(job, tensor,
                               state_get_exported_non_finite(job->state, tensor->index)))
            return false;
    }
    return true;
}
