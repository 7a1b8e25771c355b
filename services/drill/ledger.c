#include "services/drill/ledger.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "common/io/fault_point.h"
#include "common/io/files.h"

struct entry {
    uint64_t step, generation;
    const char *worker;
    const json_t *line;
};

PRINTF_LIKE(3, 4)
static void find(struct finding *finding, uint64_t step, const char *format, ...) {
    if (finding->step && finding->step <= step)
        return;
    finding->step = step;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(finding->what.text, sizeof finding->what.text, format, arguments);
    va_end(arguments);
}

static uint64_t number_at(const json_t *array, size_t index) {
    return (uint64_t)json_integer_value(json_array_get(array, index));
}

static uint64_t number_named(const json_t *line, const char *key) {
    return (uint64_t)json_integer_value(json_object_get(line, key));
}

static void take_model(struct ledger *ledger, const json_t *line, const struct settings *job) {
    struct schedule *schedule = &ledger->schedule;
    struct error ignored;
    struct settings proposed = *job;
    proposed.named = 0;
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(json_object_get(line, "proposals"), key, value) {
        if (json_is_string(value))
            settings_propose(&proposed, key, json_string_value(value), &ignored);
    }
    if (ledger->tensors ||
        !schedule_init(schedule, &proposed, number_named(line, "dataset_size"), &ignored))
        return;
    ledger->tensors = json_incref(json_object_get(line, "tensors"));
    ledger->last_step = MIN(ledger->last_step, schedule->steps);
    uint64_t epochs = schedule_epoch(schedule, MAX(ledger->last_step, 1)) + 1;
    ledger->states = allocate(ledger->last_step + 1, sizeof *ledger->states);
    ledger->shares = allocate((ledger->last_step + 1) * schedule->shares, sizeof *ledger->shares);
    ledger->trained = allocate(epochs * schedule->samples / CHAR_BIT + 1, 1);
}

/* ---- States */

/* The name of the first tensor that differs, or NULL. */
static const char *first_difference(const struct ledger *known, uint64_t step,
                                    const json_t *hashes) {
    const uint64_t *wanted =
        step <= known->last_step && known->states ? known->states[step].hashes : NULL;
    for (size_t i = 0; wanted && i < json_array_size(known->tensors); i++)
        if (number_at(hashes, i) != wanted[i])
            return json_string_value(json_array_get(known->tensors, i));
    return NULL;
}

static void take_state(struct ledger *ledger, const struct entry *entry,
                       const struct ledger *reference) {
    const json_t *hashes = json_object_get(entry->line, "hashes");
    struct state_entry *state = &ledger->states[entry->step];
    ledger->state_count++;
    const char *tensor = reference ? first_difference(reference, entry->step, hashes) : NULL;
    if (tensor)
        find(&ledger->departure, entry->step,
             "the first difference is in %s after step %" PRIu64 ", on %s", tensor, entry->step,
             entry->worker);

    /* A step that was given up and done again is another state. */
    if (state->hashes && state->generation == entry->generation) {
        tensor = first_difference(ledger, entry->step, hashes);
        if (tensor)
            find(&ledger->replicas, entry->step,
                 "after step %" PRIu64 ", %s differs between %s and %s", entry->step, tensor,
                 state->worker, entry->worker);
        return;
    }
    size_t count = json_array_size(ledger->tensors);
    if (!state->hashes)
        state->hashes = allocate(count, sizeof *state->hashes);
    for (size_t i = 0; i < count; i++)
        state->hashes[i] = number_at(hashes, i);
    state->generation = entry->generation;
    SET_TEXT(state->worker, entry->worker);
}

/* ---- Shares */

static void mark_trained(struct ledger *ledger, uint64_t step, const json_t *samples) {
    uint64_t size = ledger->schedule.samples, epoch = schedule_epoch(&ledger->schedule, step);
    ledger->sample_count += json_array_size(samples);
    for (size_t i = 0; size && i < json_array_size(samples); i++) {
        uint64_t sample = number_at(samples, i), bit = epoch * size + sample;
        if (sample >= size)
            find(&ledger->samples, step, "step %" PRIu64 " has sample %" PRIu64 " of only %" PRIu64,
                 step, sample, size);
        else if (ledger->trained[bit / CHAR_BIT] & 1U << bit % CHAR_BIT)
            find(&ledger->samples, step,
                 "step %" PRIu64 " has sample %" PRIu64 " for the second time in epoch %" PRIu64,
                 step, sample, epoch);
        else
            ledger->trained[bit / CHAR_BIT] |= 1U << bit % CHAR_BIT;
    }
}

static uint64_t hash_samples(const json_t *samples) {
    uint64_t hash = 1;
    for (size_t i = 0; i < json_array_size(samples); i++)
        hash = XXH3_64bits_withSeed(&(uint64_t){number_at(samples, i)}, sizeof(uint64_t), hash);
    return hash | 1;
}

/* A share may be given again after a swap, but only as it was. */
static void take_share(struct ledger *ledger, const struct entry *entry) {
    const json_t *samples = json_object_get(entry->line, "samples");
    uint64_t index = number_named(entry->line, "share"), step = entry->step;
    if (index >= ledger->schedule.shares) {
        find(&ledger->samples, step, "step %" PRIu64 " has a share %" PRIu64, step, index);
        return;
    }
    struct share_entry *share = &ledger->shares[step * ledger->schedule.shares + index];
    const struct share_entry given = {entry->generation, hash_samples(samples)};
    const char *flaw = NULL;
    if (!share->samples_hash)
        mark_trained(ledger, step, samples);
    else if (share->samples_hash != given.samples_hash)
        flaw = "was given again with other samples";
    else if (share->generation == given.generation)
        flaw = "was given twice in one generation";
    if (json_array_size(samples) != schedule_share_size(&ledger->schedule, step, (uint32_t)index))
        flaw = "has the wrong number of samples";
    if (flaw)
        find(&ledger->samples, step, "share %" PRIu64 " of step %" PRIu64 " %s, on %s", index, step,
             flaw, entry->worker);
    *share = given;
    ledger->share_count++;
}

/* With every share there, of the right size, and no sample twice, a whole epoch has them all. */
static void find_missing_shares(struct ledger *ledger) {
    if (!ledger->shares && ledger->last_step)
        find(&ledger->samples, 1, "no worker has kept a ledger");
    for (uint64_t step = 1; ledger->shares && step <= ledger->last_step; step++)
        for (uint32_t index = 0; index < ledger->schedule.shares; index++)
            if (!ledger->shares[step * ledger->schedule.shares + index].samples_hash)
                find(&ledger->samples, step,
                     "step %" PRIu64 " was committed, but nobody computed its share %" PRIu32, step,
                     index);
}

static void take_line(struct ledger *ledger, const json_t *line, const struct settings *job,
                      const struct ledger *reference) {
    const char *worker = json_string_value(json_object_get(line, "worker"));
    const struct entry entry = {number_named(line, "step"), number_named(line, "generation"),
                                worker ? worker : "a worker", line};
    if (json_object_get(line, "tensors"))
        take_model(ledger, line, job);
    else if (!ledger->states || !entry.step || entry.step > ledger->last_step)
        return;
    else if (json_object_get(line, "hashes"))
        take_state(ledger, &entry, reference);
    else if (!ledger->schedule.is_per_worker)
        take_share(ledger, &entry);
}

void ledger_load(struct ledger *ledger, const char *run_directory, const struct settings *job,
                 uint64_t last_step, const struct ledger *reference) {
    *ledger = (struct ledger){.last_step = last_step};
    char *path = file_path(run_directory, LEDGER_FILE), *text = NULL;
    FILE *file = fopen(path, "re");
    for (size_t capacity = 0; file && getline(&text, &capacity, file) > 0;) {
        json_t *line = json_loads(text, 0, NULL); /* one that a kill cut short is no JSON */
        if (line)
            take_line(ledger, line, job, reference);
        json_decref(line);
    }
    if (file)
        fclose(file);
    free(text);
    free(path);
    if (!ledger->schedule.is_per_worker)
        find_missing_shares(ledger);
}

void ledger_release(struct ledger *ledger) {
    for (uint64_t step = 0; ledger->states && step <= ledger->last_step; step++)
        free(ledger->states[step].hashes);
    free(ledger->states);
    free(ledger->shares);
    free(ledger->trained);
    json_decref(ledger->tensors);
    *ledger = (struct ledger){0};
}
