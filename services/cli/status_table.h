#ifndef REKNIT_CLI_STATUS_TABLE_H
#define REKNIT_CLI_STATUS_TABLE_H

#include <jansson.h>

/* The age from which a status is reported as membership's silence. */
enum { STATUS_STALE_SECONDS = 5 };

/* What `reknit status --json` prints, for a person, on standard output. */
void status_print_table(json_t *status, double unix_seconds);

#endif
