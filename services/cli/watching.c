/* Notices that the job file has been edited. It reads the file rather than ask for notices, since
 * those do not cross network file systems, and miss a symbolic link that is swapped on the way. */
#include "common/io/job_file.h"
#include "services/cli/supervision.h"

enum { LOOK_PERIOD_MS = 500 };

void watching_advance(struct supervisor *s) {
    struct watching *watching = &s->watching;
    if (!deadline_passed(s, watching->next_ms))
        return;
    watching->next_ms = s->now_ms + LOOK_PERIOD_MS;

    /* A file that is being written is not the same twice. */
    uint64_t fingerprint = job_file_fingerprint(s->launch->job_file);
    bool has_settled = fingerprint && fingerprint == watching->seen;
    watching->seen = fingerprint;
    /* The reloader reads the file again, so it must be free to do that at once. */
    if (!has_settled || fingerprint == watching->loaded || s->reloader->state != CHILD_IDLE)
        return;
    watching->loaded = fingerprint;
    display_line(&s->display, "The job file has changed.");
    s->reload_wanted = true;
}
