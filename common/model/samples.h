/* Which samples, and which random seed, a share of a step gets. Nothing here depends on workers. */
#ifndef REKNIT_MODEL_SAMPLES_H
#define REKNIT_MODEL_SAMPLES_H

#include <stdint.h>

#include "common/model/model.h"

/* The fixed settings that change results, other than those with a field in struct schedule. */
struct result_settings {
    uint64_t thread_count; /* 0 in a checkpoint that does not record these settings */
    double dropout;
    bool has_decay, is_per_worker;
};

struct schedule {
    uint64_t seed;
    uint64_t samples; /* in the data set; 0 when the trainer makes up its data from each seed */
    uint64_t batch_size;
    uint32_t shares;
    bool shuffle, drop_last;
    bool is_per_worker; /* then the data is the trainer's affair, and `shares` is 1 */
    uint64_t steps_per_epoch;
    uint64_t steps; /* in the whole job; MAX_STEPS if only the trainer knows */
    struct result_settings result_settings; /* for the metadata of checkpoints */
};

/* Fails, naming the settings at fault, when no step could be formed from `samples`. */
bool schedule_init(struct schedule *schedule, const struct settings *settings, uint64_t samples,
                   struct error *error);

/* The same with a model's data set and proposals. */
bool schedule_of_model(struct schedule *schedule, const struct settings *settings,
                       const Model *model, struct error *error);

/* For a progress bar: 0 if it is not known. */
static inline uint64_t schedule_known_steps(const struct schedule *schedule) {
    return schedule->is_per_worker && schedule->steps == MAX_STEPS ? 0 : schedule->steps;
}

/* Steps count from 1, epochs from 0. */
uint64_t schedule_epoch(const struct schedule *schedule, uint64_t step);
/* The largest number of samples in any share of any step. */
size_t schedule_share_capacity(const struct schedule *schedule);
/* Never 0. A step's shares differ by at most one, and share 0 is a largest. */
size_t schedule_share_size(const struct schedule *schedule, uint64_t step, uint32_t share);
/* Writes schedule_share_size indices. An epoch's order is a seeded permutation that is computed,
 * not stored. With no data set, indices count on from step to step. */
void schedule_share_samples(const struct schedule *schedule, uint64_t step, uint32_t share,
                            uint64_t *indices);
/* With `share` equal to the number of shares, the seed of the step's update. */
uint64_t schedule_seed(const struct schedule *schedule, uint64_t step, uint32_t share);

#endif
