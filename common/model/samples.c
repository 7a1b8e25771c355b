/* A resumed job must see the samples and seeds that it would have seen, so every constant and
 * formula here is part of the checkpoint format. */
#include "common/model/samples.h"

#include <assert.h>
#include <inttypes.h>

enum {
    STEPS_WITHOUT_DATA = 100,
    FEISTEL_ROUNDS = 8,
    FEISTEL_MIN_BITS = 8, /* narrower halves favour some orders over others */
};

/* Keeps the order of the samples and the trainer's seeds apart. */
enum stream { STREAM_ORDER = 1, STREAM_SEEDS };

/* A Feistel network permutes the numbers below a power of two, whatever its round function. */
struct permutation {
    uint64_t count;
    unsigned low_bits;
    uint64_t low_mask, high_mask;
    uint64_t keys[FEISTEL_ROUNDS];
};

/* SplitMix64's finaliser: a bijection in which every bit affects every other. */
static uint64_t mix(uint64_t value) {
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9U;
    value = (value ^ value >> 27) * 0x94d049bb133111ebU;
    return value ^ value >> 31;
}

static uint64_t derive(uint64_t seed, enum stream stream, uint64_t major, uint64_t minor) {
    const uint64_t golden = 0x9e3779b97f4a7c15U;
    return mix(mix(mix(seed + stream * golden) + major * golden) + minor * golden);
}

static struct permutation epoch_order(const struct schedule *schedule, uint64_t epoch) {
    unsigned bits = FEISTEL_MIN_BITS;
    while (bits < 64 && (schedule->samples - 1) >> bits)
        bits++;
    struct permutation order = {
        .count = schedule->samples,
        .low_bits = bits / 2,
        .low_mask = (UINT64_C(1) << bits / 2) - 1,
        .high_mask = (UINT64_C(1) << (bits - bits / 2)) - 1,
    };
    for (unsigned round = 0; round < FEISTEL_ROUNDS; round++)
        order.keys[round] = derive(schedule->seed, STREAM_ORDER, epoch, round);
    return order;
}

/* A result past the count is permuted again. Its cycle leads back to where it began, so the walk
 * ends, and no two positions end at the same place. */
static uint64_t permute(const struct permutation *order, uint64_t position) {
    do {
        uint64_t low = position & order->low_mask, high = position >> order->low_bits;
        for (unsigned round = 0; round < FEISTEL_ROUNDS; round += 2) {
            high ^= mix(low + order->keys[round]) & order->high_mask;
            low ^= mix(high + order->keys[round + 1]) & order->low_mask;
        }
        position = high << order->low_bits | low;
    } while (position >= order->count);
    return position;
}

static bool plan_without_data(struct schedule *schedule, const struct settings *settings,
                              struct error *error) {
    if (settings->epochs && !settings->steps)
        return fail(error, "epochs: there is no data set to pass over; set steps instead");
    schedule->steps = settings->steps ? settings->steps : STEPS_WITHOUT_DATA;
    schedule->steps_per_epoch = schedule->steps;
    return true;
}

static bool plan_epochs(struct schedule *schedule, const struct settings *settings,
                        struct error *error) {
    uint64_t samples = schedule->samples;
    if (samples < schedule->shares)
        return fail(error,
                    "batch.shares: %" PRIu32 " shares need more samples than the data set's "
                    "%" PRIu64,
                    schedule->shares, samples);
    if (schedule->drop_last && samples < schedule->batch_size)
        return fail(error,
                    "batch.drop_last: nothing is left to train on, as batch.size is %" PRIu64
                    " and the data set has only %" PRIu64 " samples",
                    schedule->batch_size, samples);

    /* A remainder that would leave a share empty joins the step before it. */
    bool short_step = !schedule->drop_last && samples % schedule->batch_size >= schedule->shares;
    schedule->steps_per_epoch = samples / schedule->batch_size + short_step;

    uint64_t epochs = settings->epochs || settings->steps ? settings->epochs : 1;
    unsigned __int128 steps = (unsigned __int128)epochs * schedule->steps_per_epoch;
    if (settings->steps && (!epochs || settings->steps < steps))
        steps = settings->steps;
    if (steps > MAX_STEPS)
        return fail(error, "epochs: the job would take more than %" PRIu64 " steps", MAX_STEPS);
    schedule->steps = (uint64_t)steps;
    return true;
}

bool schedule_init(struct schedule *schedule, const struct settings *settings, uint64_t samples,
                   struct error *error) {
    const struct result_settings result_settings = {.thread_count = settings->workers.threads,
                                                    .dropout = settings->trainer.dropout,
                                                    .has_decay = settings->trainer.decay,
                                                    .is_per_worker =
                                                        settings->batch.mode == BATCH_PER_WORKER};
    if (result_settings.is_per_worker) {
        uint64_t steps = settings->steps ? settings->steps : MAX_STEPS;
        *schedule = (struct schedule){.seed = settings->seed,
                                      .batch_size = 1,
                                      .shares = 1,
                                      .is_per_worker = true,
                                      .steps_per_epoch = steps,
                                      .steps = steps,
                                      .result_settings = result_settings};
        return true;
    }
    *schedule = (struct schedule){
        .seed = settings->seed,
        .samples = samples,
        .batch_size = settings->batch.size,
        .shares = (uint32_t)settings->batch.shares,
        .shuffle = settings->batch.shuffle,
        .drop_last = settings->batch.drop_last,
        .result_settings = result_settings,
    };
    if (!schedule->shares || schedule->shares > schedule->batch_size)
        return fail(error, "batch.shares: it must be 1 to batch.size");
    return samples ? plan_epochs(schedule, settings, error)
                   : plan_without_data(schedule, settings, error);
}

bool schedule_of_model(struct schedule *schedule, const struct settings *settings,
                       const Model *model, struct error *error) {
    struct settings proposed = *settings;
    model_apply_proposals(model, &proposed);
    return schedule_init(schedule, &proposed, model->samples, error);
}

uint64_t schedule_epoch(const struct schedule *schedule, uint64_t step) {
    assert(step >= 1);
    return schedule->samples ? (step - 1) / schedule->steps_per_epoch : 0;
}

/* Where a step starts in its epoch's order. */
static uint64_t step_start(const struct schedule *schedule, uint64_t step) {
    uint64_t earlier = step - 1 - schedule_epoch(schedule, step) * schedule->steps_per_epoch;
    return earlier * schedule->batch_size;
}

static uint64_t step_size(const struct schedule *schedule, uint64_t step) {
    bool takes_the_rest =
        schedule->samples && !schedule->drop_last && step % schedule->steps_per_epoch == 0;
    return takes_the_rest ? schedule->samples - step_start(schedule, step) : schedule->batch_size;
}

size_t schedule_share_size(const struct schedule *schedule, uint64_t step, uint32_t share) {
    assert(share < schedule->shares);
    uint64_t size = step_size(schedule, step);
    return size / schedule->shares + (share < size % schedule->shares);
}

size_t schedule_share_capacity(const struct schedule *schedule) {
    return MAX(schedule_share_size(schedule, 1, 0),
               schedule_share_size(schedule, schedule->steps_per_epoch, 0));
}

void schedule_share_samples(const struct schedule *schedule, uint64_t step, uint32_t share,
                            uint64_t *indices) {
    uint64_t size = step_size(schedule, step);
    uint64_t first = step_start(schedule, step) + share * (size / schedule->shares) +
                     MIN(share, size % schedule->shares);
    size_t count = schedule_share_size(schedule, step, share);
    for (size_t i = 0; i < count; i++)
        indices[i] = first + i;
    if (!schedule->samples || !schedule->shuffle)
        return;
    struct permutation order = epoch_order(schedule, schedule_epoch(schedule, step));
    for (size_t i = 0; i < count; i++)
        indices[i] = permute(&order, indices[i]);
}

uint64_t schedule_seed(const struct schedule *schedule, uint64_t step, uint32_t share) {
    return derive(schedule->seed, STREAM_SEEDS, step, share);
}
