/* What a GPU worker does besides: it waits for the device before it offers a bucket, stages through
 * host memory when the plan says so, and drives its NCCL lane. */
#ifndef REKNIT_WORKER_GPU_H
#define REKNIT_WORKER_GPU_H

#include "services/worker/session.h"

/* Reserves the device memory of `map`. If the job has a gpu, the new one must then replace it. */
struct gpu *gpu_new(reknit *job, const struct arena_map *map, struct error *error);
/* False, having freed nothing, if a thread is stuck inside NCCL. Accepts NULL. */
bool gpu_free(struct gpu *gpu);

/* These accept NULL, which is a worker with no GPU. All but the first need the job's lock. */
struct block *gpu_tensors(const struct gpu *gpu);
void gpu_halt(struct gpu *gpu, Report *report);
void gpu_planned(struct gpu *gpu, const Plan *plan, const struct assignment *assignment,
                 const struct hand *hands);
void gpu_direct(struct gpu *gpu, const Message *message);
bool gpu_is_quiet(struct gpu *gpu);

/* With the job's lock: how long the oldest work that an offer waits for has been on the device. */
uint64_t gpu_busy_ms(const struct gpu *gpu);
/* With the job's lock: tells the core what the device and the lane have finished. */
void gpu_attend(struct gpu *gpu, struct worker_core *core);

/* On the trainer's thread, without the lock. */
void gpu_prepare_path(struct gpu *gpu);
/* False if the buckets up to `end` can be offered now; otherwise that happens when they can. */
bool gpu_offer_when_ready(struct gpu *gpu, uint32_t first, uint32_t end);
void gpu_fetch_result(struct gpu *gpu);

#endif
