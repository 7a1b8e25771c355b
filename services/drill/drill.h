/* All that the `reknit` program sees of drills. The calls that do a command's work return its exit
 * status. */
#ifndef REKNIT_DRILL_DRILL_H
#define REKNIT_DRILL_DRILL_H

#include <stdbool.h>
#include <stddef.h>

int command_drill(int argc, char **argv);

/* Whether the file has a drill's keys rather than a job's. */
bool drill_recognize(const char *path);
/* `reknit check` of such a file. The overrides are for its job. */
int drill_check(const char *path, const char *const *overrides, size_t override_count);

#endif
