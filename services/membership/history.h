/* What membership keeps in the run directory: history.jsonl and the generation ceiling. */
#ifndef REKNIT_MEMBERSHIP_HISTORY_H
#define REKNIT_MEMBERSHIP_HISTORY_H

#include <jansson.h>

#include "common/base/error.h"
#include "common/wire/wire.h"

/* Makes the directory if need be, locks it against a second membership, and mends a torn last line.
 * Its cost does not grow with the history's length. */
struct history *history_open(const char *run_directory, struct error *error);
void history_close(struct history *history); /* accepts NULL */

/* From here on, a commit that finds history.jsonl longer than `max_bytes` begins a new one. A
 * thread thins all but `keep` of the older parts. */
bool history_limit(struct history *history, size_t max_bytes, size_t keep, struct error *error);

/* As found at opening: the stamp of the last `commit` or `resume` line, or zeros. */
struct stamp history_position(const struct history *history);
/* As found at opening: no generation number above this has been announced. */
uint64_t history_generation_ceiling(const struct history *history);
/* Makes it durable that a number is in use. A block of numbers is reserved at a time, so that most
 * swaps wait for no disk. */
bool history_claim_generation(struct history *history, uint64_t number, struct error *error);

/* Each of these appends one line in one write. On a full disk, which is logged once, lines wait in
 * memory and follow when there is room. */
/* Allocates nothing, unless it begins a new file. */
void history_commit(struct history *history, struct stamp stamp, Number *const *metrics,
                    size_t metric_count);
void history_resume(struct history *history, struct stamp stamp, uint64_t steps_lost);
/* Takes the object, whose fields follow `event` and `time`. */
void history_event(struct history *history, const char *event, json_t *fields);

/* Searches from the end. */
bool history_has_commit(struct history *history, struct stamp stamp);

#endif
