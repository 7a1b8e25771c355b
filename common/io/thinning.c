#include "common/io/thinning.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/basics.h"

#define OPENING(event) "{\"event\":\"" event "\","
#define STEP_FIELD ",\"step\":"

uint64_t thinning_stride(uint64_t amount, uint64_t most) {
    uint64_t stride = 1;
    while (amount / stride > most)
        stride *= 2;
    return stride;
}

static bool begins_with(const char *text, const char *opening) {
    return strncmp(text, opening, strlen(opening)) == 0;
}

static uint64_t step_of(const char *text) {
    const char *field = strstr(text, STEP_FIELD);
    return field ? strtoull(field + strlen(STEP_FIELD), NULL, 10) : 0;
}

static void release_held(struct thinning *thinning) {
    if (thinning->held_bytes)
        thinning->take(thinning->context, thinning->held, thinning->held_bytes);
    thinning->held_bytes = 0;
}

/* After a fall back to a checkpoint, the first step gained is where the recovery ends. */
static void add_commit(struct thinning *thinning, const char *text, size_t bytes) {
    uint64_t step = step_of(text);
    bool is_regained = thinning->has_fallen_back && step > thinning->highest_step;
    bool is_kept = !thinning->is_calm || is_regained ||
                   step / thinning->stride != thinning->last_step / thinning->stride;
    thinning->is_calm = true;
    thinning->has_fallen_back = step <= thinning->highest_step;
    thinning->highest_step = MAX(thinning->highest_step, step);
    thinning->last_step = step;
    thinning->held_bytes = is_kept ? 0 : bytes;
    if (is_kept) {
        thinning->take(thinning->context, text, bytes);
    } else {
        thinning->held = reserve(thinning->held, &thinning->held_capacity, bytes + 1, 1);
        memcpy(thinning->held, text, bytes + 1);
    }
}

static bool keeps_other(struct thinning *thinning, const char *text) {
    if (begins_with(text, OPENING("history")))
        return !thinning->has_begun;
    if (!begins_with(text, OPENING("checkpoint"))) {
        thinning->is_calm = false;
        return true;
    }
    uint64_t previous = thinning->checkpoint_step;
    thinning->checkpoint_step = step_of(text);
    return !previous || thinning->checkpoint_step / thinning->stride != previous / thinning->stride;
}

void thinning_add(struct thinning *thinning, const char *text, size_t bytes) {
    if (thinning->stride > 1 && begins_with(text, OPENING("commit"))) {
        add_commit(thinning, text, bytes);
    } else if (thinning->stride <= 1 || keeps_other(thinning, text)) {
        release_held(thinning);
        thinning->take(thinning->context, text, bytes);
    }
    thinning->has_begun = true;
}

void thinning_finish(struct thinning *thinning) {
    release_held(thinning);
    free(thinning->held);
}
