/* The overrides of `reknit reload --set`, which a resumed run keeps. */
#ifndef REKNIT_CLI_RELOAD_OVERRIDES_H
#define REKNIT_CLI_RELOAD_OVERRIDES_H

#include <jansson.h>

#include "common/settings/settings.h"

struct supervisor;

/* `overrides` is an array of KEY=VALUE. `base` is the run's settings without them, or NULL if those
 * are not valid alone. */
bool reload_overrides_store(const char *directory, const json_t *overrides,
                            const struct settings *base, struct error *error);

/* Applies the stored overrides to the supervisor's settings, and drops those for which this run
 * has a new value. Call it with the directory locked, before the new run.json is written. */
bool reload_overrides_restore(struct supervisor *s, struct error *error);

#endif
