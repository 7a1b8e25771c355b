/* Gets a snapshot of the state from this machine's workers when no service can. It listens in place
 * of their reducers, and gives one worker a plan that has only an export and an audit. */
#ifndef REKNIT_CLI_SNAPSHOT_COLLECTOR_H
#define REKNIT_CLI_SNAPSHOT_COLLECTOR_H

#include "common/base/block.h"
#include "services/cli/supervision.h"

/* Kills the services, and waits until the workers have connected and reported their stamps. */
struct snapshot_collector *snapshot_collector_new(struct supervisor *s);
/* Sends the workers the run's verdict, and gives them time to exit. */
void snapshot_collector_free(struct snapshot_collector *collector);

/* The highest stamp among the workers that have not been asked yet. Its step is 0 if none is left.
 */
struct stamp snapshot_collector_get_best_stamp(const struct snapshot_collector *collector);
/* Asks the worker that has that stamp. Returns a new reference, or NULL with the error set. */
struct block *snapshot_collector_export(struct snapshot_collector *collector, struct error *error);

#endif
