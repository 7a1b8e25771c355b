/* A worker cut down to its arena and its lane, with seeded gradients and the reference's answer. */
#ifndef REKNIT_TESTS_LANE_RIG_H
#define REKNIT_TESTS_LANE_RIG_H

#include <semaphore.h>

#include "services/worker/lane.h"

/* What all the workers agree on. */
struct rig_job {
    uint64_t seed;
    uint32_t shares;
    size_t bucket_bytes;
    bool compress;
    bool any_order; /* the gradients are then small integers, whose sums are exact */
    uint64_t timeout_ms;
    Model model;
};

void rig_job_add(struct rig_job *job, enum dtype dtype, size_t elements);
void rig_job_release(struct rig_job *job);

struct rig {
    const struct rig_job *job;
    struct device *device;
    struct queue *queue;
    struct layout *layout;
    struct arena_map map;
    struct arena arena;
    struct block *tensors;
    char *mirror; /* of the tensors, in pinned memory */
    struct lane *lane;
    sem_t woken;
    struct hand hand;
};

/* Every function here ends the process if something that should work does not. */
struct rig *rig_new(const struct rig_job *job, struct device *device, bool pooled);
void rig_free(struct rig *rig);

/* The ranks are dealt their shares as if they were spread over two hosts. */
void rig_begin(struct rig *rig, uint64_t group, uint32_t rank, uint32_t ranks);

/* Leaves the slots as they are after the last share of the hand, and garbage in the result. */
void rig_compute(struct rig *rig, uint64_t step);
double rig_divisor(const struct rig_job *job, uint64_t step);
/* Whether the result equals the reference's, and the slots are untouched. */
bool rig_holds_result(struct rig *rig, uint64_t step);

/* Between the mirror and the device. */
void rig_upload(struct rig *rig);
void rig_download(struct rig *rig, size_t bytes);

struct lane_event rig_next_event(struct rig *rig);
/* Passes over LANE_QUIET, which comes when it will, unless that is what is expected. */
struct lane_event rig_expect(struct rig *rig, int kind);

#endif
