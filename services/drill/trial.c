#include "services/drill/trial.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

#include "common/io/clock.h"
#include "common/io/files.h"
#include "common/report/report.h"
#include "services/drill/cache.h"
#include "services/drill/checks.h"
#include "services/drill/folders.h"

#define PLAIN_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,/:@"

/* Of the reference, which is not there to be evicted. */
enum { CALM_LEASE_MS = 60 * 1000, CALM_STALL_MS = 60 * 60 * 1000 };

struct proceedings {
    const struct trial *trial;
    uint64_t deadline_ms;
    struct scenario alone, undisturbed;
    char reference[PATH_MAX], run[PATH_MAX], control[PATH_MAX];
    bool is_cached;
    struct dossier dossier;
};

/* What cannot change the bits is made alike, so that drills of one job share a reference. */
static void derive_scenarios(struct proceedings *p) {
    p->undisturbed.job = p->alone.job = p->trial->scenario->job;
    p->undisturbed.pace_ms = p->trial->scenario->pace_ms;
    struct settings *job = &p->alone.job;
    SET_TEXT(job->name, "reference");
    job->hosts = job->workers.count = job->workers.min = 1;
    job->workers.restart = true;
    job->membership.lease_ms = CALM_LEASE_MS;
    job->membership.stall_ms = CALM_STALL_MS;
    job->checkpoint.every = job->checkpoint.interval_ms = 0;
    job->checkpoint.keep = 1;
}

static struct production produce(const struct proceedings *p, const struct scenario *scenario,
                                 const char *directory) {
    return (struct production){.scenario = scenario,
                               .command = p->trial->command,
                               .directory = directory,
                               .deadline_ms = p->deadline_ms,
                               .display = p->trial->display};
}

static bool perform(const struct production *production, struct evidence *evidence,
                    const struct evidence *reference, struct error *error) {
    evidence_release(evidence);
    return tree_remove(production->directory, error) &&
           stage_perform(production, &evidence->performance, error) &&
           evidence_read(evidence, production->directory, &production->scenario->job, reference,
                         error);
}

static bool obtain_reference(struct proceedings *p, bool may_be_cached, struct error *error) {
    const struct production production = produce(p, &p->alone, p->reference);
    struct evidence *reference = &p->dossier.reference;
    p->is_cached = may_be_cached && cache_fetch(&production) &&
                   evidence_read(reference, p->reference, &p->alone.job, NULL, error) &&
                   evidence_has_finished(reference);
    display_line(p->trial->display, "Reference: undisturbed, on one worker%s",
                 p->is_cached ? " (cached)" : "");
    if (p->is_cached)
        return true;
    if (!perform(&production, reference, NULL, error))
        return false;
    if (evidence_has_finished(reference))
        cache_store(&production);
    return true;
}

static bool is_in_doubt(const struct proceedings *p) {
    const struct dossier *dossier = &p->dossier;
    const struct evidence *run = &dossier->run;
    return !*p->trial->scenario->expect.stop && !run->performance.timed_out &&
           !run->ledger.schedule.is_per_worker && evidence_has_finished(&dossier->reference) &&
           (run->ledger.departure.step ||
            (evidence_has_finished(run) && !evidence_matches(run, &dossier->reference)));
}

/* Other bits are the faults' doing only if the reference is fresh, and the trainer repeats it. */
static bool run_controls(struct proceedings *p, struct error *error) {
    struct dossier *dossier = &p->dossier;
    if (is_in_doubt(p) && p->is_cached &&
        !(obtain_reference(p, false, error) &&
          evidence_read(&dossier->run, p->run, &p->undisturbed.job, &dossier->reference, error)))
        return false;
    dossier->has_run = evidence_has_finished(&dossier->reference);
    bool needs_pace =
        p->trial->scenario->expect.goodput > 0 && evidence_has_finished(&dossier->run);
    if (!is_in_doubt(p) && !needs_pace)
        return true;
    display_line(p->trial->display, "Control: the same workers, undisturbed");
    const struct production control = produce(p, &p->undisturbed, p->control);
    return perform(&control, &dossier->control, &dossier->reference, error);
}

static enum exit_status gather(struct proceedings *p, struct error *error) {
    const struct scenario *scenario = p->trial->scenario;
    struct dossier *dossier = &p->dossier;
    if (!tree_remove(p->run, error) || !tree_remove(p->control, error) ||
        !obtain_reference(p, true, error))
        return EXIT_TOOL_FAILED;
    const struct performance *calm = &dossier->reference.performance;
    if (WIFEXITED(calm->wait_status) && WEXITSTATUS(calm->wait_status) == EXIT_BAD_INPUT) {
        const char *colon = strstr(calm->last_line, ": "); /* after the command's own name */
        error_set(error, "%s", colon ? colon + 2 : calm->last_line);
        return EXIT_BAD_INPUT;
    }
    if (!evidence_has_finished(&dossier->reference))
        return EXIT_OK;

    display_line(p->trial->display, "Drill: %" PRIu64 " workers on %" PRIu64 " host%s",
                 scenario->job.hosts * scenario->job.workers.count, scenario->job.hosts,
                 scenario->job.hosts == 1 ? "" : "s");
    const struct production production = produce(p, scenario, p->run);
    return perform(&production, &dossier->run, &dossier->reference, error) && run_controls(p, error)
               ? EXIT_OK
               : EXIT_TOOL_FAILED;
}

static void print_for_shell(const char *word, FILE *line) {
    if (*word && !word[strspn(word, PLAIN_LETTERS)]) {
        fprintf(line, " %s", word);
        return;
    }
    fputs(" '", line);
    for (; *word; word++)
        fprintf(line, *word == '\'' ? "'\\%c'" : "%c", *word);
    fputc('\'', line);
}

json_t *trial_replay_command(const struct trial *trial) {
    char *text = NULL;
    size_t bytes;
    FILE *line = open_memstream(&text, &bytes);
    if (!line)
        return json_string("");
    fputs("reknit drill", line);
    print_for_shell(trial->file, line);
    fputs(trial->command ? " --" : "", line);
    for (const char *const *word = trial->command; word && *word; word++)
        print_for_shell(*word, line);
    fclose(line);
    json_t *command = lenient_string(text);
    free(text);
    return command;
}

bool trial_write_reports(const char *directory, const json_t *verdict, struct error *error) {
    char *path = file_path(directory, VERDICT_FILE), *run = file_path(directory, DRILL_RUN_FOLDER);
    char *reference = file_path(directory, DRILL_REFERENCE_FOLDER);
    char *text = json_dumps(verdict, JSON_INDENT(2) | JSON_REAL_PRECISION(16));
    bool written = (text ? file_replace(path, text, strlen(text), error)
                         : fail(error, "out of memory for %s", path)) &&
                   report_write(run, reference, verdict, directory, error);
    free(text);
    free(reference);
    free(run);
    free(path);
    return written;
}

enum exit_status trial_run(const struct trial *trial, json_t **verdict, struct error *error) {
    uint64_t start_ms = clock_ms();
    struct proceedings *p = allocate(1, sizeof *p);
    p->trial = trial;
    p->dossier.scenario = trial->scenario;
    p->deadline_ms = start_ms + trial->scenario->deadline_ms;
    snprintf(p->reference, PATH_MAX, "%s/" DRILL_REFERENCE_FOLDER, trial->directory);
    snprintf(p->run, PATH_MAX, "%s/" DRILL_RUN_FOLDER, trial->directory);
    snprintf(p->control, PATH_MAX, "%s/" CONTROL_FOLDER, trial->directory);
    derive_scenarios(p);

    enum exit_status status = gather(p, error);
    *verdict = status == EXIT_OK ? checks_judge(&p->dossier) : NULL;
    if (*verdict) {
        json_object_set_new(*verdict, "replay", trial_replay_command(trial));
        json_object_set_new(*verdict, "seconds", json_real((double)(clock_ms() - start_ms) / 1e3));
        status = verdict_first_failure(*verdict) ? EXIT_JOB_FAILED : EXIT_OK;
    }
    evidence_release(&p->dossier.reference);
    evidence_release(&p->dossier.run);
    evidence_release(&p->dossier.control);
    free(p);
    return status;
}
