/* What one life of a child process has written to its log. */
#ifndef REKNIT_COMMAND_OUTPUT_H
#define REKNIT_COMMAND_OUTPUT_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

enum { LAST_LINE_BYTES = 512 };

/* An offset here counts all bytes that the log has had since it was opened or before, and so is
 * not changed by a rotation. */
struct output {
    int log;           /* or -1 */
    off_t start;       /* of this life */
    off_t log_start;   /* of the log's first byte */
    off_t older_bytes; /* that lie just before it, in the older part */
    int older;         /* open if there are any */

    /* For echo.c. */
    off_t shown;
    uint64_t held_until_ms; /* for the traceback at `shown` to be finished, or 0 */
    bool concluded;         /* its process has ended, and all that will be shown of it has been */
};

/* Takes the descriptor, and starts at the end of its file. */
struct output output_open(int log);
void output_close(struct output *output);

/* The offsets of the first byte of this life that can still be read, and after the last. */
off_t output_first(const struct output *output);
off_t output_end(const struct output *output);
/* Returns how many bytes it has read. */
size_t output_read(const struct output *output, off_t offset, char *text, size_t bytes);
/* The last line that is not blank, or that of the traceback that it died of, as printable text. It
 * is empty if there is none. */
void output_last_line(const struct output *output, char line[LAST_LINE_BYTES]);
/* True if its last traceback is one that the Python package has reported as fatal. */
bool output_ends_in_exception(const struct output *output);

/* If the log is longer than `max_bytes`, moves nearly all of it to DIRECTORY/logs/NAME.log.1. Of a
 * flood that keeps only the last twice `max_bytes`. */
void output_rotate(struct output *output, const char *directory, const char *name, off_t max_bytes);

#endif
