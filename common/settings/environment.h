/* Settings that come from environment variables. Private to common/settings. */
#ifndef REKNIT_SETTINGS_ENVIRONMENT_H
#define REKNIT_SETTINGS_ENVIRONMENT_H

#include "common/settings/reader.h"

/* `environment` is a NULL-terminated list of NAME=VALUE, or NULL. */
bool environment_read(struct reader *reader, const char *const *environment, struct error *error);
/* NULL if the variable is unset or empty. */
const char *environment_find(const char *const *environment, const char *name);

#endif
