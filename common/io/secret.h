/* The job's secret, from which every link's keys are derived. */
#ifndef REKNIT_IO_SECRET_H
#define REKNIT_IO_SECRET_H

#include <stdint.h>

#include "common/base/error.h"

struct secret {
    uint8_t bytes[32];
};

/* Hashes a file's text, less a byte-order mark and white space at either end. Refuses a short one.
 */
bool secret_read(struct secret *secret, const char *path, struct error *error);
/* Writes a new random secret, readable by its owner alone, unless the file exists. */
bool secret_create(const char *path, struct error *error);

#endif
