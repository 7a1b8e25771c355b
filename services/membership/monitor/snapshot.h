#ifndef REKNIT_MONITOR_SNAPSHOT_H
#define REKNIT_MONITOR_SNAPSHOT_H

#include "services/membership/core.h"
#include "services/membership/monitor/tally.h"

/* The job as it stands, as the value of status.json. It shares nothing with its sources, so another
 * thread may have it. `url` may be empty. */
json_t *snapshot_take(const struct membership *m, const struct tally *tally, const char *url,
                      uint64_t now_ms, double unix_seconds);

#endif
