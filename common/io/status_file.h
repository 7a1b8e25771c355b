/* status.json: how membership sees the job. docs/operations.md lists its fields. */
#ifndef REKNIT_IO_STATUS_FILE_H
#define REKNIT_IO_STATUS_FILE_H

#include <jansson.h>

#include "common/base/error.h"

#define STATUS_FILE "status.json"

enum { STATUS_FORMAT = 1 };

/* For its one writer. Returns a descriptor, or -1. */
int status_file_open(const char *run_directory, struct error *error);
/* In place and in one write, since it happens every second and means nothing after a crash. */
bool status_file_write(int descriptor, const json_t *status, struct error *error);

/* NULL if there is none that can be read, or it is of another format. */
json_t *status_file_load(const char *run_directory);

#endif
