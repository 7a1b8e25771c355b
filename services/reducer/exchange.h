/* Reduces a step's buckets, chunk by chunk and in layout order.
 *
 * Each chunk has an owner, in rotation. Every host with workers folds what it holds of a chunk into
 * as few tree nodes as it can and sends them to the owner, which finishes the tree and sends the
 * sum back. When one host has all the workers it owns every chunk, and nothing is sent. On the NCCL
 * path the workers move the bytes, and only weights and presence come this way. */
#ifndef REKNIT_REDUCER_EXCHANGE_H
#define REKNIT_REDUCER_EXCHANGE_H

#include "services/reducer/round.h"

struct exchange *exchange_new(struct round *round);
void exchange_free(struct exchange *exchange); /* accepts NULL */

void exchange_begin_step(struct exchange *exchange);
/* Does a bounded amount of what the offered buckets allow. True if more can be done at once. */
bool exchange_work(struct exchange *exchange, uint32_t offered_buckets);

/* Both are false for a message that does not fit the plan. The first keeps a parcel that does. */
bool exchange_take_contribution(struct exchange *exchange, struct parcel *parcel);
bool exchange_take_sum(struct exchange *exchange, const struct parcel *parcel);

/* How many leading buckets have been queued into every local result. */
uint32_t exchange_settled_buckets(const struct exchange *exchange);
/* The step's total weight, once any bucket has settled. */
double exchange_weight(const struct exchange *exchange);

#endif
