/* Who sends what to whom on the NCCL path. It follows from the plan and the model alone, never from
 * weights, presence or timing, so every rank issues the same operations with the same counts.
 *
 * A bucket is reduced in pieces that fit the scratch memory, and each rank owns a slice of a piece.
 * A rank makes one node for each subtree of its hand, and sends every owner its slice of them. The
 * owner folds all the nodes along the fixed tree, and the slices are gathered in the result. */
#ifndef REKNIT_WORKER_LANE_SCHEDULE_H
#define REKNIT_WORKER_LANE_SCHEDULE_H

#include "common/device/collective.h"
#include "services/worker/lane.h"

enum { LANE_MAX_RANKS = 4096 };

/* A subtree of some rank's hand. */
struct node {
    uint32_t share, rank;
    uint32_t subtree; /* its index in the hand */
};

struct schedule {
    uint64_t group;
    uint32_t rank, ranks;
    bool compress, any_order;
    struct layout *layout;
    struct hand hand;
    struct node *nodes; /* of every rank, in ascending order of share */
    uint32_t node_count;
    uint32_t most_subtrees; /* in any hand */
    size_t scratch_bytes;
    struct transfer *transfers; /* the list that was asked for last */
};

/* The same on every rank, and enough for any plan of up to LANE_MAX_RANKS. */
size_t schedule_scratch_bytes(const struct arena_map *map);

struct schedule *schedule_new(const struct lane_plan *plan, const Model *model,
                              size_t scratch_bytes);
void schedule_free(struct schedule *schedule); /* accepts NULL */

/* Whether to register memory, given each rank's machine, or 0 if its memory is not pooled. Either
 * all ranks register or none may. None does if two share a machine: a peer there maps registered
 * memory and writes to it directly, an abort cannot take that mapping back, and so a frozen peer
 * that woke would write into a later step. A network card's access does end with the abort. */
bool schedule_may_register(const struct schedule *schedule, const uint64_t *machines);

struct piece {
    uint32_t bucket;
    struct span span; /* empty past the bucket's end */
    enum dtype node_dtype;
    size_t slice_elements; /* the last slices may have fewer, or none */
};

struct piece schedule_piece(const struct schedule *schedule, uint32_t bucket, size_t start);
struct span schedule_slice(const struct schedule *schedule, const struct piece *piece,
                           uint32_t owner);

/* Bytes into the scratch memory: of a whole node that this rank makes, and of its own slice of
 * another rank's node. */
size_t schedule_made_offset(const struct schedule *schedule, const struct piece *piece,
                            uint32_t subtree);
size_t schedule_received_offset(const struct schedule *schedule, const struct piece *piece,
                                uint32_t node);

/* Each of these fills in `transfers`, and returns how many there are. */

/* One byte each way between every two ranks, which makes them connect. */
size_t schedule_greetings(struct schedule *schedule, char *scratch);
/* `made` holds this rank's nodes, by subtree. */
size_t schedule_scatter(struct schedule *schedule, const struct piece *piece, char *const *made,
                        char *scratch);
/* `result` is the piece's start in the result. */
size_t schedule_gather(struct schedule *schedule, const struct piece *piece, char *result);

#endif
