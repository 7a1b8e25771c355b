/* Text that grows in memory. */
#ifndef REKNIT_SETTINGS_PRINTOUT_H
#define REKNIT_SETTINGS_PRINTOUT_H

#include <stddef.h>

#include "common/base/error.h"

/* Starts zeroed. */
struct printout {
    char *text; /* terminated after any print; the caller frees it */
    size_t length, capacity;
};

void printout_add(struct printout *out, const char *format, ...) PRINTF_LIKE(2, 3);
/* As a YAML scalar on one line, which reads back as the same bytes. */
void printout_quote(struct printout *out, const char *text);

#endif
