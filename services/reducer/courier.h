/* Takes an image of the state from where it is made, a worker or a checkpoint file, to where it is
 * needed: joiners, and the host that saves checkpoints. Within a host only a descriptor moves. */
#ifndef REKNIT_REDUCER_COURIER_H
#define REKNIT_REDUCER_COURIER_H

#include "services/reducer/round.h"

struct courier *courier_new(struct round *round);
void courier_free(struct courier *courier); /* accepts NULL */

/* If the plan has joiners that no worker can serve, and the checkpoints are ours. */
void courier_serve_checkpoint(struct courier *courier);
void courier_send(struct courier *courier, struct block *image, struct stamp stamp,
                  bool checkpoint);
void courier_report_failure(struct courier *courier, struct stamp stamp, const char *cause);

/* False for a message that does not fit. */
bool courier_take_part(struct courier *courier, const struct parcel *parcel);
bool courier_take_ack(struct courier *courier, const ImageAck *ack);

#endif
