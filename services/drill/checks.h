/* From evidence to a verdict. */
#ifndef REKNIT_DRILL_CHECKS_H
#define REKNIT_DRILL_CHECKS_H

#include "services/drill/evidence.h"

#define FAULTS_CHECK "faults fired"

struct dossier {
    const struct scenario *scenario;
    struct evidence reference;
    struct evidence run;     /* only if the reference has finished */
    struct evidence control; /* undisturbed; only for the goodput, or if the run's bits differ */
    bool has_run;
};

/* The value of report.json, but for its replay command and its seconds. */
json_t *checks_judge(const struct dossier *dossier);

/* The first check of a verdict that failed, or NULL. */
const json_t *verdict_first_failure(const json_t *verdict);
const char *check_text(const json_t *check, const char *field);

/* A JSON string of any bytes, with ? for those that are not UTF-8. */
json_t *lenient_string(const char *text);

#endif
