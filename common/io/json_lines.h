/* Reads a file of one JSON object a line from its end, so that the cost of a look at the latest
 * lines does not grow with the file. Another process may be appending to it. */
#ifndef REKNIT_IO_JSON_LINES_H
#define REKNIT_IO_JSON_LINES_H

#include <jansson.h>
#include <stdbool.h>
#include <sys/types.h>

/* Both return false, with errno set, if the file cannot be read. */

/* The length of the file without a last line that lacks its newline. */
bool json_lines_whole_bytes(int descriptor, off_t *bytes);

/* Lends each whole line to `visit`, the last first, for as long as that returns true. A line that
 * is no JSON object, or is longer than 16 MiB, is passed over. */
bool json_lines_visit_backwards(int descriptor, bool (*visit)(void *context, const json_t *line),
                                void *context);

#endif
