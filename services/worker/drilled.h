/* A worker in a drill: its ledger, and the faults that only it can do to itself. The ledger goes
 * straight to a file, so that it does not depend on the protocol that it is there to check. */
#ifndef REKNIT_WORKER_DRILLED_H
#define REKNIT_WORKER_DRILLED_H

#include "common/io/fault_point.h"
#include "services/worker/session.h"

/* Sets `job->drilled` if this is a drill. */
bool drilled_start(reknit *job, struct error *error);
void drilled_free(struct drilled *drilled); /* accepts NULL */

/* The rest are for a job that has `drilled`. */

void drilled_planned(reknit *job, const Plan *plan);
/* Before the task is carried out, or its work handed to the trainer. */
void drilled_before_task(reknit *job);
void drilled_note_share(reknit *job, const reknit_work *work);
/* The tensors hold the state of the task's stamp. */
void drilled_note_state(reknit *job);

#endif
