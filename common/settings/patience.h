/* How long a process waits for a membership that does not answer. */
#ifndef REKNIT_SETTINGS_PATIENCE_H
#define REKNIT_SETTINGS_PATIENCE_H

#include "common/base/basics.h"
#include "common/settings/settings.h"

/* One that may be in the job outwaits a replacement of membership's whole machine. */
static inline uint64_t membership_patience_ms(const struct settings *settings, bool may_be_in_job) {
    /* A short start timeout asks not to wait for workers, and membership must still start. */
    enum { LEAST_START_MS = 2000 };
    return MAX(settings->workers.start_timeout_ms,
               may_be_in_job ? settings->membership.stall_ms : LEAST_START_MS);
}

#endif
