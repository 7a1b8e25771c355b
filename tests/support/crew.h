/* Processes that run one script together on one GPU, each as an NCCL host of its own. */
#ifndef REKNIT_TESTS_CREW_H
#define REKNIT_TESTS_CREW_H

#include <stdatomic.h>

#include "tests/support/lane_rig.h"

enum { CREW_MOST_MEMBERS = 8 };

/* In memory that they share. */
struct crew {
    uint32_t size;
    _Atomic uint64_t meetings[CREW_MOST_MEMBERS];
    uint8_t id[LANE_ID_BYTES];
    _Atomic uint64_t fault_ns; /* when a member last stopped or killed itself */
};

/* One member's view. The group is the members from `first` on. */
struct member {
    struct crew *crew;
    uint32_t index, first;
    struct device *device;
};

/* Returns the status to exit with. A member may SIGKILL or SIGSTOP itself; one that has stopped is
 * continued when the rest are done. This process must not have used CUDA. */
int crew_run(uint32_t size, void (*script)(struct member *));

/* Waits for the whole group. */
void crew_meet(const struct member *member);
/* Replaces everybody's id with that of the group's first member. */
void crew_share_id(const struct member *member, uint8_t id[LANE_ID_BYTES]);
/* Begins a new group, and returns the id that the lane must be given. */
struct lane_event crew_begin(const struct member *member, struct rig *rig, uint64_t group);

#endif
