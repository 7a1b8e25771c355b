#include "services/drill/evidence.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/command/run_directory.h"
#include "common/io/files.h"

static void forget_files(struct evidence *evidence) {
    timeline_release(&evidence->timeline);
    ledger_release(&evidence->ledger);
    json_decref(evidence->summary);
    *evidence = (struct evidence){.performance = evidence->performance};
}

bool evidence_read(struct evidence *evidence, const char *run_directory, const struct settings *job,
                   const struct evidence *reference, struct error *error) {
    forget_files(evidence);
    const struct timeline *timeline = &evidence->timeline;
    if (!timeline_load(&evidence->timeline, run_directory, error))
        return false;
    for (size_t i = 0; i < timeline->count; i++)
        if (timeline->events[i].kind == EVENT_COMMIT || timeline->events[i].kind == EVENT_RESUME)
            evidence->last_step = timeline->events[i].step;
    ledger_load(&evidence->ledger, run_directory, job, evidence->last_step,
                reference ? &reference->ledger : NULL);
    evidence->summary = run_file_load(run_directory, SUMMARY_FILE);
    return true;
}

void evidence_release(struct evidence *evidence) {
    forget_files(evidence);
    free(evidence->performance.strikes);
    *evidence = (struct evidence){0};
}

const char *evidence_digest(const struct evidence *evidence) {
    const char *digest = json_string_value(json_object_get(evidence->summary, "digest"));
    return digest ? digest : "";
}

bool evidence_has_finished(const struct evidence *evidence) {
    const struct performance *performance = &evidence->performance;
    return !performance->timed_out && performance->wait_status == 0 && *evidence_digest(evidence);
}

void evidence_explain_end(const struct evidence *evidence, struct error *explanation) {
    const struct performance *performance = &evidence->performance;
    char fate[NAME_BYTES];
    wait_status_describe(performance->wait_status, fate, sizeof fate);
    if (performance->timed_out)
        error_set(explanation, "the deadline passed after step %" PRIu64, evidence->last_step);
    else
        error_set(explanation, "reknit run %s after step %" PRIu64 "%s%s", fate,
                  evidence->last_step, *performance->last_line ? ": " : "", performance->last_line);
}

bool evidence_matches(const struct evidence *evidence, const struct evidence *reference) {
    const struct ledger *ledger = &evidence->ledger;
    bool has_last_state = ledger->states && evidence->last_step == reference->last_step &&
                          ledger->states[ledger->last_step].hashes;
    return has_last_state && !ledger->departure.step &&
           strcmp(evidence_digest(evidence), evidence_digest(reference)) == 0;
}
