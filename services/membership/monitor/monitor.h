/* Lets operators see the job: takes snapshots on membership's thread, and hands them to others that
 * write status.json and answer over HTTP. */
#ifndef REKNIT_MONITOR_MONITOR_H
#define REKNIT_MONITOR_MONITOR_H

#include "common/io/service.h"
#include "services/membership/core.h"
#include "services/membership/monitor/tally.h"

/* Fails if the user has named a port that cannot be had, unless this job has had it before: a job
 * that is under way does not end for want of its monitor. The service and the tally must outlast
 * the result. */
struct monitor *monitor_open(const struct service *service, const struct tally *tally,
                             struct error *error);
void monitor_close(struct monitor *monitor);

/* Call it after every membership_tick, which comes often enough. */
void monitor_tick(struct monitor *monitor, struct membership *core);
/* Publishes the last snapshot again with the state "stalled", while the loop is blocked. */
void monitor_report_stall(struct monitor *monitor, const char *reason);

#endif
