/* The older parts of a history, in the run directory's `history/`. `part-N.jsonl` is what
 * history.jsonl held at its Nth rotation, and `thinned-N.jsonl` stands for all parts up to N.
 * Readers take no lock, and see each line once whenever the writer is interrupted. */
#ifndef REKNIT_IO_HISTORY_PARTS_H
#define REKNIT_IO_HISTORY_PARTS_H

#include <jansson.h>

#include "common/base/error.h"
#include "common/io/thinning.h"

#define HISTORY_FOLDER "history"

/* Lends every whole line of the history, oldest first, thinned to a stride. A directory with no
 * history has none. */
bool history_read(const char *run_directory, uint64_t stride, line_taker take, void *context,
                  struct error *error);

/* Of all its files. */
uint64_t history_bytes(const char *run_directory);

/* As json_lines_visit_backwards, of all that is older than the open history.jsonl. */
bool history_parts_visit_backwards(const char *run_directory, int current,
                                   bool (*visit)(void *context, const json_t *line), void *context,
                                   struct error *error);

/* Gives the open history.jsonl a second name, as the next part. Readers pass over that until
 * another file has taken the first name. */
bool history_parts_add(const char *run_directory, int current, struct error *error);

/* Thins all but the newest `keep` parts into one file, whose oldest lines are dropped if it would
 * exceed `max_bytes`. It may run beside the others, but not beside itself. */
bool history_parts_thin(const char *run_directory, size_t keep, size_t max_bytes,
                        uint64_t last_step, struct error *error);

#endif
