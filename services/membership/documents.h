/* Small JSON files in the run directory that a restarted membership reads. */
#ifndef REKNIT_MEMBERSHIP_DOCUMENTS_H
#define REKNIT_MEMBERSHIP_DOCUMENTS_H

#include <jansson.h>

#include "common/base/error.h"

struct documents *documents_open(const char *run_directory, struct error *error);
/* Finishes the pending writes first. */
void documents_close(struct documents *documents);

/* Returns a new reference, or NULL if the file is missing or is not JSON. */
json_t *documents_load(const struct documents *documents, const char *file_name);
/* Replaces the file atomically on a background thread, in call order. A failure is logged. */
void documents_store(struct documents *documents, const char *file_name, const json_t *document);

#endif
