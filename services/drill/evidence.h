/* What a run has left behind. */
#ifndef REKNIT_DRILL_EVIDENCE_H
#define REKNIT_DRILL_EVIDENCE_H

#include "common/report/timeline.h"
#include "services/drill/ledger.h"
#include "services/drill/stage.h"

struct evidence {
    struct performance performance; /* all 0 if the run came from the cache */
    struct timeline timeline;
    struct ledger ledger;
    json_t *summary;    /* NULL unless the job finished */
    uint64_t last_step; /* that the history holds at its end */
};

/* Reads the run's files, again if need be, and leaves the performance be. The reference may be
 * NULL. */
bool evidence_read(struct evidence *evidence, const char *run_directory, const struct settings *job,
                   const struct evidence *reference, struct error *error);
/* Leaves it all 0. */
void evidence_release(struct evidence *evidence);

/* Empty if the job did not finish. */
const char *evidence_digest(const struct evidence *evidence);
bool evidence_has_finished(const struct evidence *evidence);
/* How a run ended that has not finished. */
void evidence_explain_end(const struct evidence *evidence, struct error *explanation);
/* Whether it has the same bits as the reference that it was read with, all along. */
bool evidence_matches(const struct evidence *evidence, const struct evidence *reference);

#endif
