/* How the shares' values of one buffer or metric become the step's. docs/buffers.md gives the
 * arithmetic. Only the order of the shares enters it, never who computed them. */
#ifndef REKNIT_BUFFERS_POLICY_H
#define REKNIT_BUFFERS_POLICY_H

#include "services/buffers/poll.h"

/* Writes lead_bytes. For a value that has changed, and whose policy is no plug-in. */
void policy_apply(const struct poll *poll, const Value *lead, void *merged);

#endif
