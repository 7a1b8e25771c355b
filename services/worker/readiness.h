/* When gradients come: which buckets of a share are complete, and whether another order of buckets
 * would suit backward better. Nothing here can change a result, only how early it is begun. */
#ifndef REKNIT_WORKER_READINESS_H
#define REKNIT_WORKER_READINESS_H

#include "common/model/layout.h"

struct readiness *readiness_new(const Model *model);
void readiness_free(struct readiness *readiness); /* accepts NULL */

/* The layout must last until the next share begins. */
void readiness_begin_share(struct readiness *readiness, const struct layout *layout);
/* A gradient that was final and comes again is held back, in every later share too, until the share
 * ends. */
void readiness_note(struct readiness *readiness, uint32_t tensor, bool is_final);
/* Never all of them: the last waits for the end of the share, so that no commit can overtake it. */
uint32_t readiness_complete_buckets(struct readiness *readiness);

/* After share 0. Every parameter in the order that it was ready in, unused ones last; or NULL if
 * the buckets suit that order already, or it has not lasted. The first order is believed at once.
 */
uint32_t *readiness_better_order(struct readiness *readiness, bool is_first);

#endif
