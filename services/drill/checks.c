#include "services/drill/checks.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

#include "common/report/report.h"
#include "common/settings/scalars.h"

enum status { PASSED, FAILED, SKIPPED };
static const char *const status_names[] = {"passed", "failed", "skipped"};

struct hearing {
    const struct dossier *dossier;
    const struct evidence *run, *reference;
    const struct expectations *expect;
    json_t *faults, *goodput;
    struct error detail;
};

PRINTF_LIKE(3, 4)
static enum status rule(struct hearing *hearing, enum status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(hearing->detail.text, sizeof hearing->detail.text, format, arguments);
    va_end(arguments);
    return status;
}

static enum status passed_if(bool holds) {
    return holds ? PASSED : FAILED;
}

json_t *lenient_string(const char *text) {
    json_t *string = json_string(text);
    if (string)
        return string;
    char *plain = copy_text(text);
    for (char *byte = plain; *byte; byte++)
        *byte = *byte & 0x80 ? '?' : *byte;
    string = json_string(plain);
    free(plain);
    return string;
}

/* ---- The faults, as the report lists them */

static json_t *describe_fault(const struct fault *fault, const struct strike *strike,
                              json_t *recovery) {
    const char *target = strike ? strike->target : fault->target;
    return json_pack("{so? so? ss so sI ss so?}", "time", strike ? json_real(strike->time) : NULL,
                     "end_time", strike && strike->end_time ? json_real(strike->end_time) : NULL,
                     "do", action_names[fault->action], "target", lenient_string(target), "step",
                     (json_int_t)(strike ? strike->step : fault->at.step), "phase",
                     fault->at.phase == PHASE_NONE ? "" : phase_names[fault->at.phase], "recovery",
                     recovery);
}

static bool has_fired(const struct performance *performance, size_t fault) {
    for (size_t i = 0; i < performance->strike_count; i++)
        if (performance->strikes[i].fault == fault && !performance->strikes[i].is_void)
            return true;
    return false;
}

static json_t *list_faults(const struct scenario *scenario, const struct evidence *run) {
    const struct performance *performance = &run->performance;
    json_t *faults = json_array();
    for (size_t i = 0; i < performance->strike_count; i++) {
        const struct strike *strike = &performance->strikes[i];
        double next_time = i + 1 < performance->strike_count ? strike[1].time : INFINITY;
        json_t *recovery = recovery_split(&run->timeline, strike->time, next_time);
        if (!recovery)
            recovery = recovery_without_swap(&run->timeline, strike->time, strike->end_time);
        json_array_append_new(faults,
                              describe_fault(&scenario->faults[strike->fault], strike, recovery));
    }
    for (size_t i = 0; i < scenario->fault_count; i++) {
        bool is_listed = false;
        for (size_t j = 0; j < performance->strike_count; j++)
            is_listed |= performance->strikes[j].fault == i;
        if (!is_listed)
            json_array_append_new(faults, describe_fault(&scenario->faults[i], NULL, NULL));
    }
    return faults;
}

/* From the first commit to the last. */
static double training_seconds(const struct timeline *timeline) {
    double first = INFINITY, last = 0;
    for (size_t i = 0; i < timeline->count; i++)
        if (timeline->events[i].kind == EVENT_COMMIT) {
            last = timeline->events[i].time;
            first = MIN(first, last);
        }
    return last - first;
}

static json_t *measure_goodput(const struct dossier *dossier) {
    double seconds = training_seconds(&dossier->run.timeline);
    if (!evidence_has_finished(&dossier->run) || !evidence_has_finished(&dossier->control) ||
        seconds <= 0)
        return json_null();
    return json_real(training_seconds(&dossier->control.timeline) / seconds);
}

/* ---- The checks */

static enum status check_stop(struct hearing *hearing) {
    const struct evidence *run = hearing->run;
    const char *reason = "";
    for (size_t i = 0; i < run->timeline.count; i++)
        if (event_ends_job(&run->timeline.events[i]))
            reason = event_text(&run->timeline.events[i], "reason");
    int wait_status = run->performance.wait_status;
    bool is_clean = !run->performance.timed_out && WIFEXITED(wait_status) &&
                    WEXITSTATUS(wait_status) <= EXIT_JOB_FAILED && !run->summary;
    if (is_clean && strstr(reason, hearing->expect->stop))
        return rule(hearing, PASSED, "it stopped: %s", reason);
    struct error end;
    evidence_explain_end(run, &end);
    return rule(hearing, FAILED, "it was to stop with \"%s\", but %s", hearing->expect->stop,
                end.text);
}

static enum status check_outcome(struct hearing *hearing) {
    if (*hearing->expect->stop)
        return check_stop(hearing);
    if (evidence_has_finished(hearing->run))
        return rule(hearing, PASSED, "it finished after step %" PRIu64, hearing->run->last_step);
    evidence_explain_end(hearing->run, &hearing->detail);
    return FAILED;
}

static enum status check_faults(struct hearing *hearing) {
    const struct scenario *scenario = hearing->dossier->scenario;
    const struct performance *performance = &hearing->run->performance;
    for (size_t i = 0; i < scenario->fault_count; i++)
        if (!has_fired(performance, i))
            return rule(hearing, FAILED, "fault %zu (%s) never fired, or was not carried through",
                        i + 1, action_names[scenario->faults[i].action]);
    return rule(hearing, PASSED, "%zu in all", performance->strike_count);
}

/* Then each worker loads its own data, and the result depends on the faults. */
static bool is_per_worker(const struct hearing *hearing) {
    return hearing->run->ledger.schedule.is_per_worker;
}

static enum status skip_for_mode(struct hearing *hearing) {
    return rule(hearing, SKIPPED, "batch.mode: per_worker does not promise this");
}

static bool is_erratic(const struct dossier *dossier) {
    return evidence_has_finished(&dossier->control) &&
           !evidence_matches(&dossier->control, &dossier->reference);
}

static enum status check_determinism(struct hearing *hearing) {
    const struct dossier *dossier = hearing->dossier;
    if (is_per_worker(hearing))
        return skip_for_mode(hearing);
    if (is_erratic(dossier))
        return rule(hearing, FAILED,
                    "the trainer is not deterministic: with no fault at all, it gives other bits "
                    "than the reference; %s",
                    dossier->control.ledger.departure.what.text);
    if (evidence_has_finished(&dossier->control))
        return rule(hearing, PASSED, "with no fault, the same workers give the reference's bits");
    if (evidence_matches(hearing->run, hearing->reference))
        return rule(hearing, PASSED, "two runs gave the same bits");
    return rule(hearing, SKIPPED, "there are no two finished runs to compare");
}

static enum status check_digest(struct hearing *hearing) {
    const struct evidence *run = hearing->run;
    const char *departure = run->ledger.departure.what.text;
    if (is_per_worker(hearing))
        return skip_for_mode(hearing);
    if (*hearing->expect->stop)
        return rule(hearing, SKIPPED, "the job is to stop before its end");
    if (is_erratic(hearing->dossier))
        return rule(hearing, SKIPPED, "it says nothing about a trainer that is not deterministic");
    if (evidence_matches(run, hearing->reference))
        return rule(hearing, PASSED, "the same bits as the reference, after every step");
    if (*departure)
        return rule(hearing, FAILED, "not the reference's bits: %s", departure);
    if (!evidence_has_finished(run))
        return rule(hearing, SKIPPED, "the job did not finish");
    return rule(hearing, FAILED,
                "the workers' states, the summary's %s and the reference's %s "
                "do not all agree",
                evidence_digest(run), evidence_digest(hearing->reference));
}

static enum status check_replicas(struct hearing *hearing) {
    const struct ledger *ledger = &hearing->run->ledger;
    const struct performance *performance = &hearing->run->performance;
    for (size_t i = 0; *hearing->expect->stop && i < performance->strike_count; i++)
        if (hearing->dossier->scenario->faults[performance->strikes[i].fault].action ==
                ACTION_FLIP_BIT &&
            ledger->replicas.step >= performance->strikes[i].step)
            return rule(hearing, PASSED, "they agree until the flip: %s",
                        ledger->replicas.what.text);
    if (ledger->replicas.step)
        return rule(hearing, FAILED, "%s", ledger->replicas.what.text);
    return rule(hearing, PASSED, "%" PRIu64 " states of %zu tensors compared", ledger->state_count,
                json_array_size(ledger->tensors));
}

static enum status check_samples(struct hearing *hearing) {
    const struct ledger *ledger = &hearing->run->ledger;
    if (is_per_worker(hearing))
        return skip_for_mode(hearing);
    if (ledger->samples.step)
        return rule(hearing, FAILED, "%s", ledger->samples.what.text);
    return rule(hearing, PASSED,
                "%" PRIu64 " samples, none twice in an epoch; shares computed again: %" PRIu64,
                ledger->sample_count,
                ledger->share_count - ledger->last_step * ledger->schedule.shares);
}

/* A step may be done again only after a `resume` line has given it up. Stops at the first commit
 * that is out of turn, and returns it; or NULL. */
static const struct event *follow_commits(const struct timeline *timeline, uint64_t *position,
                                          uint64_t *steps_lost) {
    *position = *steps_lost = 0;
    for (size_t i = 0; i < timeline->count; i++) {
        const struct event *event = &timeline->events[i];
        if (event->kind == EVENT_COMMIT && event->step != *position + 1)
            return event;
        if (event->kind == EVENT_RESUME && event->step < *position)
            *steps_lost += *position - event->step;
        if (event->kind == EVENT_COMMIT || event->kind == EVENT_RESUME)
            *position = event->step;
    }
    return NULL;
}

static enum status check_commits(struct hearing *hearing) {
    uint64_t position, steps_lost;
    const struct event *stray = follow_commits(&hearing->run->timeline, &position, &steps_lost);
    if (stray)
        return rule(hearing, FAILED, "step %" PRIu64 " was committed after step %" PRIu64,
                    stray->step, position);
    if (evidence_has_finished(hearing->run) && !is_per_worker(hearing) &&
        position != hearing->reference->last_step)
        return rule(hearing, FAILED, "the job finished after step %" PRIu64 " of %" PRIu64,
                    position, hearing->reference->last_step);
    return rule(hearing, PASSED, "steps 1 to %" PRIu64 ", each once", position);
}

static enum status check_steps_lost(struct hearing *hearing) {
    uint64_t position, steps_lost, most = hearing->expect->steps_lost;
    follow_commits(&hearing->run->timeline, &position, &steps_lost);
    if (most == UNLIMITED)
        return rule(hearing, SKIPPED, "%" PRIu64 "; no limit is set", steps_lost);
    return rule(hearing, passed_if(steps_lost <= most), "%" PRIu64 "; the limit is %" PRIu64,
                steps_lost, most);
}

static enum status check_recovery(struct hearing *hearing) {
    const json_t *slowest = NULL;
    double slowest_ms = 0;
    for (size_t i = 0; i < json_array_size(hearing->faults); i++) {
        const json_t *fault = json_array_get(hearing->faults, i);
        double ms =
            json_number_value(json_object_get(json_object_get(fault, "recovery"), "total_ms"));
        if (ms > slowest_ms) {
            slowest = fault;
            slowest_ms = ms;
        }
    }
    uint64_t most_ms = hearing->expect->recovery_ms;
    if (!slowest)
        return rule(hearing, SKIPPED, "there was none to measure");
    rule(hearing, PASSED, "the slowest took %.1f ms, after %s at step %lld; ", slowest_ms,
         check_text(slowest, "do"), json_integer_value(json_object_get(slowest, "step")));
    bool is_limited = most_ms != UNLIMITED;
    text_append(hearing->detail.text, sizeof hearing->detail.text, "%s%s",
                is_limited ? "the limit is " : "no limit is set",
                is_limited ? scalar_spell_whole(most_ms, MEASURE_DURATION).text : "");
    return is_limited ? passed_if(slowest_ms <= (double)most_ms) : SKIPPED;
}

static enum status check_goodput(struct hearing *hearing) {
    double least = hearing->expect->goodput, goodput = json_number_value(hearing->goodput);
    if (!json_is_number(hearing->goodput))
        return rule(hearing, FAILED, "there are no two finished runs to compare");
    return rule(hearing, passed_if(goodput >= least),
                "%.1f%% of the undisturbed run's; the least is %g%%", 100 * goodput, 100 * least);
}

static enum status check_floor(struct hearing *hearing, const struct metric_floor *floor) {
    const json_t *value = json_object_get(hearing->run->summary, floor->name);
    if (!json_is_number(value))
        return rule(hearing, FAILED, "the summary has no such number");
    return rule(hearing, passed_if(json_number_value(value) >= floor->least),
                "%.4g; the least is %g", json_number_value(value), floor->least);
}

static enum status check_processes(struct hearing *hearing) {
    const struct performance *performance = &hearing->run->performance;
    if (performance->timed_out)
        return rule(hearing, SKIPPED, "the drill had to kill them");
    if (performance->left_processes)
        return rule(hearing, FAILED, "some outlived reknit run, and the drill killed them");
    return rule(hearing, PASSED, "none is left");
}

/* ---- The verdict */

static void add_check(json_t *checks, const struct hearing *hearing, const char *name,
                      enum status status) {
    json_array_append_new(checks, json_pack("{so ss so}", "name", lenient_string(name), "status",
                                            status_names[status], "detail",
                                            lenient_string(hearing->detail.text)));
}

static void hear(struct hearing *hearing, json_t *checks) {
    static const struct {
        const char *name;
        enum status (*make)(struct hearing *);
    } all[] = {
        {"outcome", check_outcome},       {"deterministic", check_determinism},
        {"digest", check_digest},         {"replicas", check_replicas},
        {"samples", check_samples},       {"commits", check_commits},
        {"steps lost", check_steps_lost}, {"recovery", check_recovery},
        {"processes", check_processes},
    };
    for (size_t i = 0; i < COUNT_OF(all); i++)
        add_check(checks, hearing, all[i].name, all[i].make(hearing));
    if (hearing->expect->goodput > 0)
        add_check(checks, hearing, "goodput", check_goodput(hearing));
    for (size_t i = 0; i < hearing->expect->floor_count; i++) {
        const struct metric_floor *floor = &hearing->expect->floors[i];
        add_check(checks, hearing, floor->name, check_floor(hearing, floor));
    }
    /* Last, as whatever ends a job early also keeps faults from firing. */
    add_check(checks, hearing, FAULTS_CHECK, check_faults(hearing));
}

json_t *checks_judge(const struct dossier *dossier) {
    struct hearing hearing = {.dossier = dossier,
                              .run = &dossier->run,
                              .reference = &dossier->reference,
                              .expect = &dossier->scenario->expect,
                              .faults = list_faults(dossier->scenario, &dossier->run),
                              .goodput = measure_goodput(dossier)};
    json_t *checks = json_array();
    if (dossier->has_run) {
        hear(&hearing, checks);
    } else {
        evidence_explain_end(hearing.reference, &hearing.detail);
        error_prefix(&hearing.detail, "even with no fault, on one worker");
        add_check(checks, &hearing, "reference", FAILED);
    }
    json_t *verdict = json_pack(
        "{si so sb so so so so so}", "format", VERDICT_FORMAT, "name",
        lenient_string(dossier->scenario->name), "passed", true, "checks", checks, "faults",
        hearing.faults, "digest", json_string(evidence_digest(hearing.run)), "reference_digest",
        json_string(evidence_digest(hearing.reference)), "goodput", hearing.goodput);
    json_object_set_new(verdict, "passed", json_boolean(!verdict_first_failure(verdict)));
    return verdict;
}

const char *check_text(const json_t *check, const char *field) {
    const char *text = json_string_value(json_object_get(check, field));
    return text ? text : "";
}

const json_t *verdict_first_failure(const json_t *verdict) {
    const json_t *checks = json_object_get(verdict, "checks");
    for (size_t i = 0; i < json_array_size(checks); i++)
        if (strcmp(check_text(json_array_get(checks, i), "status"), status_names[FAILED]) == 0)
            return json_array_get(checks, i);
    return NULL;
}
