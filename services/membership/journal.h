/* Appends JSON lines to a file, and rides out a full disk by keeping them in memory meanwhile. */
#ifndef REKNIT_MEMBERSHIP_JOURNAL_H
#define REKNIT_MEMBERSHIP_JOURNAL_H

#include <jansson.h>

#include "common/base/error.h"

/* Takes the descriptor, open to read and append, even on failure. Cuts off a last line that lacks
 * its newline. */
struct journal *journal_new(int descriptor, const char *path, struct error *error);
void journal_free(struct journal *journal); /* accepts NULL */

/* These build a line, and allocate only if it is longer than any before. */
void journal_print(struct journal *journal, const char *format, ...) PRINTF_LIKE(2, 3);
void journal_print_string(struct journal *journal, const char *utf8);
void journal_print_number(struct journal *journal, double number); /* null if not finite */
/* Writes the line, after any that are waiting. Of over 64 MiB of those, the older half is lost. */
void journal_end_line(struct journal *journal);

/* The length of the file, or 0 while lines are waiting. */
size_t journal_bytes(const struct journal *journal);
int journal_descriptor(const struct journal *journal);

/* As json_lines_visit_backwards, with the lines that are waiting. */
void journal_visit_backwards(const struct journal *journal,
                             bool (*visit)(void *context, const json_t *line), void *context);

#endif
