/* Where a job stands, by the last lines of its history.jsonl. */
#ifndef REKNIT_IO_HISTORY_TAIL_H
#define REKNIT_IO_HISTORY_TAIL_H

#include <jansson.h>

#include "common/base/error.h"
#include "common/wire/wire.h"

#define HISTORY_FILE "history.jsonl"

enum { HISTORY_FORMAT = 1 };

/* Refuses a history whose first line names a later format. */
bool history_format_is_known(const char *start, size_t bytes, const char *path,
                             struct error *error);

/* The step of the last `commit` or `resume` line, and the generation of the last line that has one;
 * 0 where there is none. A `resume` names an old generation, so any other line's is preferred.
 * Takes no lock. False if there is no history to read. */
bool history_tail(const char *run_directory, uint64_t *step, uint64_t *generation_number);
/* The same, with the whole stamp. */
bool history_tail_position(const char *run_directory, struct stamp *position,
                           uint64_t *generation_number);

/* The same of an open history, with the whole stamp. */
bool history_tail_read(const char *run_directory, int descriptor, struct stamp *position,
                       uint64_t *generation_number, struct error *error);

/* True if the line is of this event and carries a stamp. */
bool history_line_stamp(const json_t *line, const char *event, struct stamp *stamp);

#endif
