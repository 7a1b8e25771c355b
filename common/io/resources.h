/* How much of the machine this process may use, which in a container is less than it can see. */
#ifndef REKNIT_IO_RESOURCES_H
#define REKNIT_IO_RESOURCES_H

#include <stddef.h>
#include <stdint.h>

/* Both read /proc and /sys/fs/cgroup under `root`, which is "" for the real ones. They heed either
 * version of control groups, and every group above ours. What cannot be read is no limit. */

/* At least 1: the affinity mask, cut to the quota rounded up. */
size_t resources_processors(const char *root);
/* What can be taken now without anyone being killed for it. Page cache counts; swap does not. */
uint64_t resources_free_bytes(const char *root);

#endif
