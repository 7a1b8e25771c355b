#include <criterion/criterion.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/model/samples.h"
#include "tests/support/random.h"

TestSuite(samples, .timeout = 60);

static struct settings settings;
static struct error error;

static struct schedule schedule_of(const char *job, uint64_t samples) {
    struct schedule schedule;
    cr_assert(settings_parse(&settings, job, &error) &&
                  schedule_init(&schedule, &settings, samples, &error),
              "%s", error.text);
    return schedule;
}

/* Returns how many samples the epoch trained, or 0 if it broke a promise. */
static uint64_t audit_epoch(const struct schedule *schedule, uint64_t epoch) {
    size_t capacity = schedule_share_capacity(schedule), largest = 0;
    uint64_t *indices = allocate(capacity, sizeof *indices), trained = 0;
    bool *seen = allocate(schedule->samples, sizeof *seen), sound = true;
    for (uint64_t i = 1; i <= schedule->steps_per_epoch; i++) {
        uint64_t step = epoch * schedule->steps_per_epoch + i;
        size_t first = schedule_share_size(schedule, step, 0);
        largest = MAX(largest, first);
        for (uint32_t share = 0; sound && share < schedule->shares; share++) {
            size_t size = schedule_share_size(schedule, step, share);
            sound = size >= 1 && size <= capacity && first - size <= 1 &&
                    schedule_epoch(schedule, step) == epoch;
            if (sound)
                schedule_share_samples(schedule, step, share, indices);
            for (size_t j = 0; sound && j < size; j++, trained++) {
                sound = indices[j] < schedule->samples && !seen[indices[j]];
                seen[sound ? indices[j] : 0] = true;
            }
        }
    }
    free(indices);
    free(seen);
    return sound && largest == capacity ? trained : 0;
}

Test(samples, every_sample_is_trained_once_an_epoch_and_no_share_is_empty) {
    uint64_t state = 1;
    for (uint64_t samples = 1; samples <= 1100; samples++) {
        settings.seed = random_next(&state);
        settings.batch.shares = 1 + random_below(&state, MIN(samples, 16));
        settings.batch.size = settings.batch.shares + random_below(&state, 60);
        settings.batch.shuffle = samples % 7;
        settings.batch.drop_last = samples % 5 == 0 && samples >= settings.batch.size;
        struct schedule schedule;
        uint64_t dropped = settings.batch.drop_last ? samples % settings.batch.size : 0;
        cr_assert(schedule_init(&schedule, &settings, samples, &error) &&
                      audit_epoch(&schedule, samples % 3) == samples - dropped,
                  "%" PRIu64 " samples", samples);
    }
    struct schedule large = schedule_of("", 65537);
    cr_expect_eq(audit_epoch(&large, 0), 65537);
}

Test(samples, the_audit_sees_a_step_past_the_data) {
    struct schedule schedule = schedule_of("batch: {size: 8, drop_last: true}", 20);
    schedule.steps_per_epoch++;
    schedule.shuffle = false;
    cr_expect_eq(audit_epoch(&schedule, 0), 0);
}

Test(samples, a_short_last_batch) {
    struct schedule own_step = schedule_of("batch: {size: 16, shares: 4}", 36);
    cr_expect(own_step.steps == 3 && schedule_share_size(&own_step, 3, 0) == 1);
    struct schedule joined = schedule_of("batch: {size: 16, shares: 4}", 35);
    cr_expect(joined.steps == 2 && schedule_share_capacity(&joined) == 5);
    cr_expect(schedule_share_size(&joined, 2, 2) == 5 && schedule_share_size(&joined, 2, 3) == 4);
    struct schedule dropped = schedule_of("batch: {size: 16, shares: 4, drop_last: true}", 47);
    cr_expect(dropped.steps == 2 && schedule_share_capacity(&dropped) == 4);
}

Test(samples, a_job_ends_at_whichever_comes_first) {
    const struct {
        const char *job;
        uint64_t samples, steps;
    } cases[] = {{"", 2560, 10},
                 {"epochs: 3", 2560, 30},
                 {"steps: 45", 2560, 45},
                 {"{epochs: 3, steps: 45}", 2560, 30},
                 {"{epochs: 3, steps: 25}", 2560, 25},
                 {"{epochs: 1e9, steps: 25}", UINT64_MAX, 25},
                 {"", 0, 100},
                 {"{epochs: 3, steps: 500}", 0, 500}};
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        cr_expect_eq(schedule_of(cases[i].job, cases[i].samples).steps, cases[i].steps, "%zu", i);
}

Test(samples, a_job_with_no_possible_step_names_the_setting) {
    const struct {
        const char *job, *key;
        uint64_t samples;
    } cases[] = {{"", "batch.shares: ", 7},
                 {"batch.size: 4", "batch.shares: ", 0},
                 {"batch.drop_last: true", "batch.drop_last: ", 255},
                 {"epochs: 2", "epochs: ", 0},
                 {"epochs: 1e9", "epochs: ", UINT64_MAX}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct schedule schedule;
        cr_assert(settings_parse(&settings, cases[i].job, &error));
        cr_assert_not(schedule_init(&schedule, &settings, cases[i].samples, &error));
        cr_expect_eq(strstr(error.text, cases[i].key), error.text, "%s", error.text);
    }
}

Test(samples, are_consecutive_without_shuffling_or_data) {
    uint64_t indices[3];
    struct schedule plain = schedule_of("batch: {size: 5, shares: 2, shuffle: false}", 10);
    schedule_share_samples(&plain, 4, 0, indices);
    cr_expect(indices[0] == 5 && indices[1] == 6 && indices[2] == 7);
    struct schedule endless = schedule_of("batch: {size: 5, shares: 2}", 0);
    schedule_share_samples(&endless, 100, 1, indices);
    cr_expect(indices[0] == 498 && indices[1] == 499 && schedule_epoch(&endless, 100) == 0);
}

static double chi_square(const unsigned *counts, size_t cells, double expected) {
    double sum = 0;
    for (size_t i = 0; i < cells; i++)
        sum += (counts[i] - expected) * (counts[i] - expected) / expected;
    return sum;
}

/* Each bound is about five standard deviations above the mean for a true shuffle. */
Test(samples, every_order_of_a_tiny_set_is_as_likely) {
    struct schedule schedule = schedule_of("batch: {size: 4, shares: 1}", 4);
    unsigned counts[24] = {0};
    for (uint64_t step = 1; step <= 12000; step++) {
        uint64_t order[4];
        schedule_share_samples(&schedule, step, 0, order);
        counts[order[0] * 6 + (order[1] - (order[1] > order[0])) * 2 + (order[2] > order[3])]++;
    }
    cr_expect_lt(chi_square(counts, 24, 500), 57);
}

Test(samples, neighbours_in_the_order_are_unrelated) {
    enum { SAMPLES = 64000, BINS = 16 };
    static uint64_t order[SAMPLES];
    for (int shuffle = 0; shuffle < 2; shuffle++) {
        struct schedule schedule = schedule_of("batch: {size: 64000, shares: 1}", SAMPLES);
        schedule.shuffle = shuffle;
        schedule_share_samples(&schedule, 1, 0, order);
        unsigned high[BINS * BINS] = {0}, low[BINS * BINS] = {0};
        for (size_t i = 0; i < SAMPLES; i += 2) {
            high[order[i] * BINS / SAMPLES * BINS + order[i + 1] * BINS / SAMPLES]++;
            low[order[i] % BINS * BINS + order[i + 1] % BINS]++;
        }
        cr_expect_eq(chi_square(high, COUNT_OF(high), 125) < 370, shuffle);
        cr_expect_eq(chi_square(low, COUNT_OF(low), 125) < 370, shuffle);
    }
}

static int compare_seeds(const void *left, const void *right) {
    return memcmp(left, right, sizeof(uint64_t));
}

Test(samples, nearby_jobs_steps_and_shares_never_share_a_seed) {
    static uint64_t seeds[16 * 64 * 9];
    struct schedule schedule = schedule_of("", 0);
    for (size_t i = 0; i < COUNT_OF(seeds); i++) {
        schedule.seed = i % 16;
        seeds[i] = schedule_seed(&schedule, i / 16 % 64, (uint32_t)(i / 16 / 64));
    }
    qsort(seeds, COUNT_OF(seeds), sizeof *seeds, compare_seeds);
    size_t repeats = 0;
    for (size_t i = 1; i < COUNT_OF(seeds); i++)
        repeats += seeds[i] == seeds[i - 1];
    cr_expect_eq(repeats, 0);
}

/* If these change, a stored checkpoint resumes with other samples and seeds. */
Test(samples, the_order_and_the_seeds_never_change) {
    const struct {
        uint64_t samples, step, indices[4];
    } cases[] = {{16, 1, {15, 14, 1, 3}},
                 {60000, 1, {44052, 11304, 27129, 43596}},
                 {60000, 7501, {30296, 50960, 43036, 48888}},
                 {5000000000, 3, {3457587576, 1422846903, 1353252214, 2932633119}}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct schedule schedule =
            schedule_of("{seed: 7, steps: 1e6, batch: {size: 8, shares: 2}}", cases[i].samples);
        uint64_t indices[4];
        schedule_share_samples(&schedule, cases[i].step, 1, indices);
        cr_expect_arr_eq(indices, cases[i].indices, sizeof indices, "case %zu", i);
    }
    struct schedule schedule = schedule_of("seed: 7", 0);
    cr_expect_eq(schedule_seed(&schedule, 1, 0), 0x9100f44d9bf462bdU);
    cr_expect_eq(schedule_seed(&schedule, 600, 8), 0x683c3982fbe9e100U);
}
