/* summary.json, which only a finished job has. */
#ifndef REKNIT_MEMBERSHIP_SUMMARY_H
#define REKNIT_MEMBERSHIP_SUMMARY_H

#include "services/membership/core.h"

/* Replaces it whole or not at all. */
bool summary_write(const char *run_directory, const struct summary *summary, struct error *error);
/* To have none is no failure. */
bool summary_remove(const char *run_directory, struct error *error);

#endif
