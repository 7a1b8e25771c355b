/* The workers' standard streams under `reknit launch`, which go where torchrun sends them.
 *
 * A worker writes its standard output directly. Its standard error goes through its log, so that
 * echo.c can show each traceback once and a failure can be reported with its last line. */
#ifndef REKNIT_CLI_LAUNCH_OUTPUT_H
#define REKNIT_CLI_LAUNCH_OUTPUT_H

#include <limits.h>

#include "common/base/error.h"
#include "common/command/screen.h"

struct supervisor;
struct child;

struct launch_output {
    bool is_plain;            /* if not, the streams are handled as under `reknit run` */
    struct screen screen;     /* the original standard output */
    char directory[PATH_MAX]; /* of the files of --redirects and --tee, or empty */
};

/* Makes the supervisor's own lines go to standard error. Call it before the display is opened. */
void launch_output_open(struct supervisor *s);
/* Waits until everything is written. */
void launch_output_close(struct supervisor *s);

/* Opens the streams of a worker that is about to start. It may replace the worker's log. */
bool launch_output_open_streams(struct supervisor *s, struct child *worker, struct error *error);
/* True if its standard error is shown at all, and if that is without a prefix on each line. */
bool launch_output_shows_errors(const struct supervisor *s, const struct child *worker);
bool launch_output_is_verbatim(const struct supervisor *s, const struct child *worker);
void launch_output_show_errors(struct supervisor *s, const struct child *worker, const char *text,
                               size_t bytes);
/* Shows what the worker has added to a standard output that --tee sends to a file. */
void launch_output_forward_tee(struct supervisor *s, struct child *worker, bool has_ended);

#endif
