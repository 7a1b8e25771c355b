/* What the person who started a run sees, on standard output. */
#ifndef REKNIT_COMMAND_DISPLAY_H
#define REKNIT_COMMAND_DISPLAY_H

#include <jansson.h>

#include "common/command/screen.h"
#include "common/settings/settings.h"
#include "common/wire/wire.h"

enum display_style { DISPLAY_NOTHING, DISPLAY_LINES, DISPLAY_BAR, DISPLAY_JSON };

struct display {
    enum display_style style;
    bool names_workers;
    struct screen screen;
    uint64_t shown_ms;           /* when progress was last shown; 0 if never */
    uint64_t shown_step;         /* what it showed */
    uint64_t mark_ms, mark_step; /* since when the rate is being measured */
    double steps_per_second;
};

/* A bar on a terminal, plain lines elsewhere. */
struct display display_open(bool quiet);
/* Follows the `log` settings, and waits for no reader until display_clear. */
void display_begin_run(struct display *display, const struct settings *settings);
/* Takes the bar away, and waits until all is written. */
void display_clear(struct display *display);

void display_line(struct display *display, const char *format, ...) PRINTF_LIKE(2, 3);
void display_progress(struct display *display, uint64_t step, const Progress *progress);
/* The contents of summary.json, as one line. */
void display_summary(struct display *display, json_t *summary);
/* Why the run has failed, on standard error. Returns `status`. */
int display_failure(struct display *display, enum exit_status status, const struct error *error);

/* A line that a worker printed, as any bytes without the newline; it shows at the screen's next
 * flush. Of a line that carriage returns have rewritten, only the last version shows. */
void display_worker_line(struct display *display, const char *worker, const char *text,
                         size_t bytes);
/* The same of a line that it has yet to finish, which a terminal shows above the bar. */
void display_unfinished_line(struct display *display, const char *text, size_t bytes);

#endif
