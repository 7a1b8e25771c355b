#ifndef REKNIT_IO_LOG_H
#define REKNIT_IO_LOG_H

#include <jansson.h>

#include "common/base/error.h"
#include "common/settings/settings.h"

/* Before any thread logs. `source` names this process in JSON lines. Until then lines are text. */
void log_configure(enum log_format format, const char *source);

/* One line on standard error, in one write, after the time. From any thread. Control characters in
 * the text are replaced, so that a name from outside cannot forge a line. */
void log_line(const char *format, ...) PRINTF_LIKE(1, 2);

/* The JSON form of a line of printable text, as of now. */
json_t *log_record(const char *source, const char *message);

#endif
