/* Round N of a seed always has the same faults. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "common/io/clock.h"
#include "common/io/files.h"
#include "common/io/history_tail.h"
#include "common/report/report.h"
#include "services/drill/checks.h"
#include "services/drill/folders.h"
#include "services/drill/trial.h"

enum {
    MOST_FAULTS_IN_A_ROUND = 6,
    DRAWS_FOR_A_FAULT = 1000,
    LONGEST_DELAY_MS = 20,
    /* A failure may need a race to go its way. */
    TRIES_TO_REPRODUCE = 2,
};

/* Those after which a job should finish, as often as each is to be drawn. */
static const enum action drawn_actions[] = {
    ACTION_KILL,
    ACTION_KILL,
    ACTION_KILL,
    ACTION_KILL,
    ACTION_TERMINATE,
    ACTION_FREEZE,
    ACTION_CRASH_LOOP,
    ACTION_HANG,
    ACTION_SLOW,
    ACTION_ERROR,
    ACTION_PARTITION,
    ACTION_DELAY,
    ACTION_RESET,
    ACTION_JOIN,
    ACTION_RELOAD,
    ACTION_KILL_ALL,
    ACTION_TEAR_CHECKPOINT,
};

struct search {
    struct trial trial;
    struct display quiet, *display;
    struct scenario failing, candidate;
    char minimal_file[PATH_MAX];
    uint64_t dice, steps;
    uint64_t rounds, faults_fired;
    json_t *verdict; /* of the latest trial */
};

static uint64_t roll(struct search *search, uint64_t sides) {
    search->dice = XXH3_64bits(&search->dice, sizeof search->dice);
    return search->dice % sides;
}

/* Silences fall on both sides of the lease. */
static void draw_options(struct search *search, struct fault *fault) {
    const struct settings *job = &search->failing.job;
    enum action action = fault->action;
    if (action == ACTION_FREEZE || action == ACTION_HANG || action == ACTION_SLOW ||
        action == ACTION_PARTITION || action == ACTION_DELAY)
        fault->for_ms = 1 + roll(search, 2 * job->membership.lease_ms);
    if (action == ACTION_SLOW || action == ACTION_DELAY)
        fault->by_ms = 1 + roll(search, LONGEST_DELAY_MS);
    if (action == ACTION_PARTITION || action == ACTION_DELAY)
        fault->direction = (int)roll(search, DIRECTION_OUT + 1);
    if (action_is_on_links(action) && job->hosts > 1 && roll(search, 2))
        snprintf(fault->peer, sizeof fault->peer, "host-%" PRIu64, roll(search, job->hosts));
    if (action == ACTION_RELOAD)
        snprintf(fault->set, sizeof fault->set, "workers.count=%" PRIu64,
                 job->workers.count + roll(search, 2));
}

/* Whether a swap and a transfer are sure to follow the last fault so far. */
static bool brings_joiner(const struct scenario *round) {
    if (!round->fault_count)
        return false;
    const struct fault *last = &round->faults[round->fault_count - 1];
    char unused[NAME_BYTES];
    enum target_role role = target_parse(last->target, unused);
    bool ends_process = last->action == ACTION_KILL || last->action == ACTION_TERMINATE ||
                        last->action == ACTION_CRASH_LOOP;
    bool hits_worker = role == TARGET_WORKER || role == TARGET_DONOR || role == TARGET_JOINER;
    return last->action == ACTION_JOIN ||
           (ends_process && hits_worker && round->job.workers.restart);
}

/* Draws until the parts go together. Steps bunch up, so that faults meet each other's recovery. */
static bool draw_fault(struct search *search, struct fault *fault, uint64_t step) {
    enum action action = drawn_actions[roll(search, COUNT_OF(drawn_actions))];
    for (int draw = 0; draw < DRAWS_FOR_A_FAULT; draw++) {
        *fault = BLANK_FAULT;
        fault->action = action;
        fault->at.step = step;
        fault->at.phase = (int)roll(search, PHASE_CHECKPOINT + 1);
        enum target_role role = (int)roll(search, TARGET_JOINER + 2) - 1;
        SET_TEXT(fault->target, role == TARGET_NONE ? "" : target_names[role]);
        draw_options(search, fault);
        /* SIGTERM asks these to stop the job, or to leave it for good. */
        bool ends_job = action == ACTION_TERMINATE && role != TARGET_WORKER;
        bool needs_cause = fault->at.phase == PHASE_SWAP || fault->at.phase == PHASE_TRANSFER;
        if (needs_cause && search->failing.fault_count)
            fault->at.step = fault[-1].at.step;
        const char *key;
        struct error ignored;
        if (!ends_job && (!needs_cause || brings_joiner(&search->failing)) &&
            fault_settle(fault, 1, &search->failing.job, &key, &ignored))
            return true;
    }
    return false;
}

static void draw_round(struct search *search, uint64_t seed) {
    struct scenario *round = &search->failing;
    search->dice = XXH3_64bits_withSeed(&search->rounds, sizeof search->rounds, seed);
    round->fault_count = 0;
    uint64_t last_step = MAX(search->steps / 2, 1), step = 1 + roll(search, last_step);
    for (uint64_t wanted = 1 + roll(search, MOST_FAULTS_IN_A_ROUND); wanted > 0; wanted--) {
        uint64_t later = roll(search, 2) ? roll(search, last_step - step + 1) : 0;
        if (draw_fault(search, &round->faults[round->fault_count], step + later))
            step = round->faults[round->fault_count++].at.step;
    }
}

static enum exit_status try_scenario(struct search *search, const struct scenario *scenario,
                                     struct error *error) {
    json_decref(search->verdict);
    search->trial.scenario = scenario;
    return trial_run(&search->trial, &search->verdict, error);
}

/* A drawn fault may find nothing to strike, which is no finding. */
static const json_t *finding_of(const json_t *verdict) {
    const json_t *check = verdict_first_failure(verdict);
    return check && strcmp(check_text(check, "name"), FAULTS_CHECK) != 0 ? check : NULL;
}

static bool fails_alike(struct search *search, const struct scenario *scenario, const char *name) {
    for (int attempt = 0; attempt < TRIES_TO_REPRODUCE; attempt++) {
        struct error ignored;
        try_scenario(search, scenario, &ignored);
        if (strcmp(check_text(finding_of(search->verdict), "name"), name) == 0)
            return true;
    }
    return false;
}

static bool write_drill(const struct scenario *scenario, const char *path, struct error *error) {
    char *text = scenario_dump(scenario);
    bool written = file_replace(path, text, strlen(text), error);
    free(text);
    return written;
}

/* The drill's directory is left with the smallest failure so far, and the file that replays it. */
static bool keep_trial(const struct search *search, const char *directory, struct error *error) {
    static const char *const names[] = {DRILL_RUN_FOLDER, DRILL_REFERENCE_FOLDER};
    bool kept = true;
    for (size_t i = 0; kept && i < COUNT_OF(names); i++) {
        char *from = file_path(search->trial.directory, names[i]);
        char *to = file_path(directory, names[i]);
        kept = tree_remove(to, error) && (access(from, F_OK) != 0 || rename(from, to) == 0 ||
                                          fail_errno(error, "cannot move %s", from));
        free(from);
        free(to);
    }
    return kept;
}

static bool keep_failure(struct search *search, const char *directory, json_t **verdict,
                         struct error *error) {
    json_decref(*verdict);
    *verdict = json_incref(search->verdict);
    return write_drill(&search->failing, search->minimal_file, error) &&
           keep_trial(search, directory, error);
}

/* Takes faults away, one at a time, until the same check passes without any one of them. */
static bool shrink(struct search *search, const char *directory, json_t **verdict,
                   struct error *error) {
    struct scenario *failing = &search->failing, *candidate = &search->candidate;
    char name[NAME_BYTES];
    SET_TEXT(name, check_text(finding_of(search->verdict), "name"));
    bool kept = keep_failure(search, directory, verdict, error);
    for (size_t needed = 0, index = 0; kept && needed < failing->fault_count; index++) {
        index %= failing->fault_count;
        *candidate = *failing;
        memmove(candidate->faults + index, candidate->faults + index + 1,
                (--candidate->fault_count - index) * sizeof *candidate->faults);
        needed++;
        if (!fails_alike(search, candidate, name))
            continue;
        *failing = *candidate;
        needed = 0;
        display_line(search->display, "It still fails with %zu", failing->fault_count);
        kept = keep_failure(search, directory, verdict, error);
    }
    return kept;
}

static void note_round(struct search *search) {
    const json_t *faults = json_object_get(search->verdict, "faults");
    size_t fired = 0;
    for (size_t i = 0; i < json_array_size(faults); i++)
        fired += json_is_number(json_object_get(json_array_get(faults, i), "time"));
    search->faults_fired += fired;
    const json_t *finding = finding_of(search->verdict);
    display_line(search->display, "Round %" PRIu64 ": %zu of %zu faults fired, %.1f s%s%s",
                 search->rounds, fired, search->failing.fault_count,
                 json_number_value(json_object_get(search->verdict, "seconds")),
                 finding ? ", FAILED: " : "", check_text(finding, "detail"));
}

static json_t *clean_bill(const struct search *search, uint64_t seed) {
    json_t *verdict = json_deep_copy(search->verdict);
    json_object_set_new(verdict, "passed", json_true());
    json_object_set_new(verdict, "checks",
                        json_pack("[{ss ss so}]", "name", "campaign", "status", "passed", "detail",
                                  json_sprintf("seed %" PRIu64 ": %" PRIu64 " rounds and %" PRIu64
                                               " faults found nothing",
                                               seed, search->rounds, search->faults_fired)));
    return verdict;
}

/* Round 0 has no fault. It shows that the job is sound, and how long it is. */
static enum exit_status search_rounds(struct search *search, const struct campaign *campaign,
                                      struct error *error) {
    uint64_t end_ms = clock_ms() + campaign->budget_ms;
    for (;; search->rounds++) {
        enum exit_status status = try_scenario(search, &search->failing, error);
        if (!search->verdict)
            return status;
        note_round(search);
        if (finding_of(search->verdict))
            return EXIT_JOB_FAILED;
        if (search->rounds && (clock_ms() >= end_ms || search->rounds == campaign->rounds))
            return EXIT_OK;
        char *run = file_path(search->trial.directory, DRILL_RUN_FOLDER);
        history_tail(run, &search->steps, &(uint64_t){0});
        free(run);
        draw_round(search, campaign->seed);
    }
}

enum exit_status campaign_run(const struct trial *campaign, json_t **verdict, struct error *error) {
    const struct campaign *random = &campaign->scenario->random;
    uint64_t start_ms = clock_ms();
    struct search *search = allocate(1, sizeof *search);
    char *scratch = file_path(campaign->directory, TRIAL_FOLDER);
    snprintf(search->minimal_file, PATH_MAX, "%s/" MINIMAL_FILE, campaign->directory);
    search->display = campaign->display;
    search->failing = *campaign->scenario;
    search->failing.random = (struct campaign){0};
    search->trial = (struct trial){.file = search->minimal_file,
                                   .command = campaign->command,
                                   .directory = scratch,
                                   .display = &search->quiet};

    *verdict = NULL;
    enum exit_status status = search_rounds(search, random, error);
    if (status == EXIT_OK) {
        *verdict = clean_bill(search, random->seed);
        json_object_set_new(*verdict, "replay", trial_replay_command(campaign));
    }
    if ((status == EXIT_OK && !keep_trial(search, campaign->directory, error)) ||
        (status == EXIT_JOB_FAILED && !shrink(search, campaign->directory, verdict, error)) ||
        (*verdict && !tree_remove(scratch, error))) {
        status = EXIT_TOOL_FAILED;
        json_decref(*verdict);
        *verdict = NULL;
    }
    if (*verdict)
        json_object_set_new(*verdict, "seconds", json_real((double)(clock_ms() - start_ms) / 1e3));
    json_decref(search->verdict);
    free(scratch);
    free(search);
    return status;
}
