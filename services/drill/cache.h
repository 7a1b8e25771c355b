/* Keeps references between drills, in the user's cache. Where that fails, a drill does without. */
#ifndef REKNIT_DRILL_CACHE_H
#define REKNIT_DRILL_CACHE_H

#include "services/drill/stage.h"

/* Copies an earlier run of the same settings, command and programs into the directory. */
bool cache_fetch(const struct production *production);
/* Beyond 64 entries or 512 MiB, those that have gone unused for longest are removed. */
void cache_store(const struct production *production);

#endif
