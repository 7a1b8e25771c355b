/* What a trainer reads in REKNIT_UPDATE. */
#include <math.h>
#include <string.h>

#include "services/worker/session.h"

static bool is_updating(const reknit *job, int id, Kind kind) {
    return job->task.kind == TASK_UPDATE && session_has(job, id, kind);
}

void *reknit_result(reknit *job, int id) {
    if (job->task.kind != TASK_UPDATE || !session_has_slot(job, id))
        return NULL;
    uint32_t entry = job->layout->entry_of[id];
    return arena_result_presence(&job->arena)[entry]
               ? job->arena.tensors + layout_offset(job->layout, entry)
               : NULL;
}

void reknit_results(reknit *job, size_t count, const int *ids, void **results) {
    for (size_t i = 0; i < count; i++)
        results[i] = reknit_result(job, ids[i]);
}

double reknit_metric(reknit *job, int id) {
    double value = NAN;
    if (is_updating(job, id, KIND__METRIC) && *arena_value_flag(&job->arena, id))
        memcpy(&value, arena_value(&job->arena, id), sizeof value);
    return value;
}

const char *reknit_named_metric(reknit *job, size_t index, double *value) {
    const struct numbers *numbers =
        job->task.kind == TASK_UPDATE ? arena_numbers(&job->arena) : NULL;
    if (!numbers || index >= numbers->count)
        return NULL;
    *value = numbers->items[index].value;
    return numbers->items[index].name;
}
