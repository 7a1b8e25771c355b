/* The folds on either side of a piece's trip through NCCL. Neither writes to a slot, so the step's
 * gradients are still whole after an abort. */
#ifndef REKNIT_WORKER_LANE_FOLDS_H
#define REKNIT_WORKER_LANE_FOLDS_H

#include "services/worker/lane_schedule.h"

struct piece_work {
    const struct schedule *schedule;
    const struct arena *arena;
    struct queue *queue;
    char *scratch;
    double divisor;
    struct piece piece;
    char *made[MAX_TREE_DEPTH]; /* this rank's nodes: in scratch, or a slot as it lies */
};

/* For the fixed tree: a node for each subtree of the hand, and then this rank's slice of the
 * result, from the slices of all the nodes. */
void fold_subtrees(struct piece_work *work);
void fold_slice(const struct piece_work *work);

/* For any order: one node for the whole hand, and then the result, from that node's sum. */
void fold_hand(struct piece_work *work);
void fold_quotient(const struct piece_work *work);

#endif
