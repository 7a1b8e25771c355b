/* One drill from start to end: the reference, the run, the verdict and its reports. */
#ifndef REKNIT_DRILL_TRIAL_H
#define REKNIT_DRILL_TRIAL_H

#include <jansson.h>

#include "common/command/display.h"
#include "services/drill/scenario.h"

struct trial {
    const struct scenario *scenario;
    const char *file;           /* that replays it */
    const char *const *command; /* of a worker; NULL for the built-in trainer */
    const char *directory;      /* absolute */
    struct display *display;
};

/* With EXIT_OK or EXIT_JOB_FAILED there is a verdict, for the caller to release. Otherwise there is
 * an error. */
enum exit_status trial_run(const struct trial *trial, json_t **verdict, struct error *error);

/* A JSON string, for a shell. */
json_t *trial_replay_command(const struct trial *trial);

/* Writes report.json, report.html and junit.xml, of the run that the directory holds. */
bool trial_write_reports(const char *directory, const json_t *verdict, struct error *error);

/* campaign.c: random trials, until the budget is spent or one fails. That one is shrunk. The
 * verdict is that of the minimal drill, or else of the last. */
enum exit_status campaign_run(const struct trial *campaign, json_t **verdict, struct error *error);

#endif
