/* Writes log lines on a thread, so that a stalled log file cannot block a service's loop. */
#ifndef REKNIT_IO_LOG_WRITER_H
#define REKNIT_IO_LOG_WRITER_H

#include <stddef.h>

#include "common/base/error.h"

/* Once for a process, before any other thread logs. The thread runs until the process exits. */
bool log_writer_start(struct error *error);

/* Returns false if the writer has not been started. Otherwise it waits for the line to be written,
 * unless the write in progress has taken 50 ms. A line that does not fit in the queue is dropped.
 */
bool log_writer_submit(const char *line, size_t length);

#endif
