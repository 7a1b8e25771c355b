/* The directory that a drill writes to. */
#ifndef REKNIT_DRILL_FOLDERS_H
#define REKNIT_DRILL_FOLDERS_H

#include <limits.h>

#include "common/base/error.h"

#define CONTROL_FOLDER "control" /* an undisturbed run on as many workers as the drill's */
#define TRIAL_FOLDER "trial"     /* a campaign's latest drill */
#define MINIMAL_FILE "minimal.yaml"

/* Makes and locks it, and removes what an earlier drill left there. One that holds other things is
 * refused. With a NULL `path` it is a new one under runs/. Returns the lock's descriptor, or -1. */
int drill_folder_open(const char *path, char absolute[PATH_MAX], struct error *error);

/* So that a drill which could not start leaves no earlier verdict for CI to publish. */
void drill_folder_withdraw_reports(const char *path);

#endif
