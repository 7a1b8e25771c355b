/* Buffers and metrics. Outside a share the trainer's buffers are the committed ones: a share's
 * changes are set aside for the buffers service and then undone. */
#ifndef REKNIT_WORKER_VALUES_H
#define REKNIT_WORKER_VALUES_H

#include "services/worker/session.h"

struct values *values_new(reknit *job, struct error *error);
void values_free(struct values *values); /* accepts NULL */

void values_begin_step(struct values *values);
void values_begin_share(struct values *values);
void values_log(struct values *values, int tensor, double value);
/* False if the name does not fit. */
bool values_log_named(struct values *values, const char *name, double value);
/* At the first gradient of a share's last pass, with job->share_lock held. The hand's last share
 * sends its early part now, so that the merge overlaps backward. */
void values_forward_done(struct values *values);
/* `index` is the share's place in the hand. If what was sent early is no longer true, the
 * generation is redone. */
bool values_end_share(struct values *values, uint32_t index, double weight, struct error *error);
/* In place of values_end_share. */
void values_abandon_share(struct values *values);
/* Ends the generation with `reason` if the share in progress has already sent buffers. */
void values_retract_early_part(struct values *values, const char *reason);
/* Whatever of a finished share has not been sent in this step and generation. */
void values_send(struct values *values, uint32_t index);
/* Copies the committed step's buffers into the trainer's. */
void values_apply(struct values *values);

#endif
