/* Checks that the trained parameters stay finite, and reports one that does not to membership.
 *
 * A tensor counts as trained from its first gradient on, so buffers and frozen tensors may hold any
 * value. One that holds an infinity at that point, as a mask does, is checked only for NaN. */
#ifndef REKNIT_WORKER_FINITE_CHECK_H
#define REKNIT_WORKER_FINITE_CHECK_H

#include "services/worker/session.h"

void finite_check_free(struct finite_check *check); /* accepts NULL */

/* These fail only if the device does. */
/* In TASK_UPDATE, before the trainer applies the result. */
bool finite_check_register_trained(reknit *job, struct error *error);
/* As a step begins: checks as many bytes as the time since the last call allows. */
bool finite_check_sample(reknit *job, struct error *error);
/* Before the audit that ends the job. */
bool finite_check_all(reknit *job, struct error *error);

/* Just after a successful state_export. False if the snapshot is not finite and must not be sent.
 * So no checkpoint or joiner ever receives such a state. */
bool finite_check_snapshot(reknit *job);

#endif
