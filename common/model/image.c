#include "common/model/image.h"

#include <endian.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

#include "common/settings/scalars.h"

struct image_label image_label_of(const Model *model, const struct schedule *schedule,
                                  struct stamp stamp) {
    return (struct image_label){.stamp = stamp,
                                .model_digest = model_state_digest(model),
                                .seed = schedule->seed,
                                .samples = schedule->samples,
                                .batch_size = schedule->batch_size,
                                .shares = schedule->shares,
                                .shuffle = schedule->shuffle,
                                .drop_last = schedule->drop_last,
                                .result_settings = schedule->result_settings,
                                .has_extras = model_uses(model, FEATURE_EXTRAS)};
}

static bool same_number(const char *what, uint64_t ours, uint64_t found, struct error *error) {
    return ours == found ||
           fail(error, "its %s is %" PRIu64 " and this job's is %" PRIu64, what, found, ours);
}

static bool same_flag(const char *what, bool ours, bool found, struct error *error) {
    return ours == found || fail(error, "its %s is %s and this job's is %s", what,
                                 found ? "true" : "false", ours ? "true" : "false");
}

static const char *get_batch_mode(const struct result_settings *settings) {
    return settings->is_per_worker ? "per_worker" : "fixed";
}

static bool compare_result_settings(const struct result_settings *ours,
                                    const struct result_settings *found, struct error *error) {
    if (!found->thread_count)
        return true;
    if (ours->is_per_worker != found->is_per_worker)
        return fail(error, "its batch.mode is %s and this job's is %s", get_batch_mode(found),
                    get_batch_mode(ours));
    if (ours->dropout != found->dropout)
        return fail(error, "its trainer.dropout is %s and this job's is %s",
                    scalar_spell_real(found->dropout).text, scalar_spell_real(ours->dropout).text);
    return same_number("workers.threads", ours->thread_count, found->thread_count, error) &&
           same_flag("trainer.decay", ours->has_decay, found->has_decay, error);
}

bool image_label_agrees(const struct image_label *ours, const struct image_label *found,
                        struct error *error) {
    /* The model comes last because its digest covers the number of samples too. */
    return compare_result_settings(&ours->result_settings, &found->result_settings, error) &&
           same_number("seed", ours->seed, found->seed, error) &&
           same_number("number of samples", ours->samples, found->samples, error) &&
           same_number("batch.size", ours->batch_size, found->batch_size, error) &&
           same_number("batch.shares", ours->shares, found->shares, error) &&
           same_flag("batch.shuffle", ours->shuffle, found->shuffle, error) &&
           same_flag("batch.drop_last", ours->drop_last, found->drop_last, error) &&
           (ours->has_extras == found->has_extras ||
            fail(error,
                 "it holds %s state beside the model's, such as an optimiser's, and this "
                 "trainer keeps %s",
                 found->has_extras ? "more" : "no", found->has_extras ? "none" : "some")) &&
           (ours->model_digest == found->model_digest ||
            fail(error, "it is of another model: the tensors differ in name, order, kind, type or "
                        "shape"));
}

static void hash_text(XXH3_state_t *state, const char *text) {
    XXH3_128bits_update(state, text, strlen(text) + 1);
}

static void hash_number(XXH3_state_t *state, uint64_t number) {
    uint64_t little_endian = htole64(number);
    XXH3_128bits_update(state, &little_endian, sizeof little_endian);
}

void state_digest(const Model *model, const uint64_t *hashes, size_t hash_count,
                  char digest[DIGEST_TEXT_BYTES]) {
    XXH3_state_t state = {0};
    XXH3_128bits_reset(&state);
    for (size_t i = 0; i < model->n_tensors; i++) {
        const Tensor *tensor = model->tensors[i];
        if (!tensor_is_state(tensor))
            continue;
        hash_text(&state, tensor->name);
        hash_text(&state, dtype_name(tensor->dtype));
        hash_number(&state, tensor->n_shape);
        for (size_t j = 0; j < tensor->n_shape; j++)
            hash_number(&state, tensor->shape[j]);
    }
    for (size_t i = 0; i < hash_count; i++)
        hash_number(&state, hashes[i]);
    XXH128_hash_t hash = XXH3_128bits_digest(&state);
    snprintf(digest, DIGEST_TEXT_BYTES, "%016" PRIx64 "%016" PRIx64, hash.high64, hash.low64);
}
