/* Bucket assignment, launch order and rebuilding. The numbers are PyTorch's, from its reducer. */
#include <criterion/criterion.h>

#include "services/worker/readiness.h"
#include "tests/support/model_cases.h"

TestSuite(buckets, .timeout = 60);

#define LIST(type, ...) (type[]){__VA_ARGS__}, COUNT_OF(((type[]){__VA_ARGS__}))
#define BYTES(...) LIST(uint64_t, __VA_ARGS__)
#define READY(...) LIST(uint32_t, __VA_ARGS__)
#define HALF_MIB (MIB / 2)

static struct sample_model sample;
static Model *const model = &sample.model;
static struct bucketing bucketing;
static uint64_t caps[MAX_BUCKET_CAPS];
static uint32_t adopted_order[SAMPLE_MODEL_TENSORS];
static struct layout *layout;
static struct readiness *readiness;

static void release(void) {
    layout_free(layout);
    readiness_free(readiness);
}

static void arrange(void) {
    layout_free(layout);
    layout = layout_arrange(model, &bucketing);
}

/* As `reducer.bucket_size` does: the last repeats. */
static void limit(const uint64_t *bytes, size_t count) {
    memcpy(caps, bytes, count * sizeof *caps);
    bucketing = (struct bucketing){caps, count - 1, caps[count - 1], bucketing.ready_order,
                                   bucketing.ready_order_length};
    arrange();
}

static void adopt(const uint32_t *order, size_t count) {
    cr_assert(ready_order_fits(model, order, count));
    bucketing.ready_order = memcpy(adopted_order, order, count * sizeof *order);
    bucketing.ready_order_length = count;
    arrange();
}

static void begin_job(void) {
    bucketing = (struct bucketing){.cap = 25 * MIB};
    readiness_free(readiness);
    readiness = readiness_new(model);
    arrange();
}

static void declare(const uint64_t *bytes, size_t count) {
    *model = *PART(Model, model, .tensors = sample.pointers, .n_tensors = count);
    for (size_t i = 0; i < count; i++) {
        sample.shapes[i][0] = bytes[i] / sizeof(float);
        sample.tensors[i] = *PART(Tensor, tensor, .shape = sample.shapes[i], .n_shape = 1);
        sample.pointers[i] = &sample.tensors[i];
    }
    begin_job();
}

static void expect_layout(const char *wanted) {
    char found[256] = "";
    char *end = found;
    for (const struct bucket *bucket = layout->buckets;
         bucket < layout->buckets + layout->bucket_count; bucket++) {
        end = stpcpy(end, end == found ? "[" : " [");
        for (uint32_t i = 0; i < bucket->entry_count; i++)
            end += sprintf(end, i ? ",%u" : "%u", layout->entries[bucket->first_entry + i].tensor);
        end = stpcpy(end, "]");
    }
    cr_expect_str_eq(found, wanted, "%s, not %s", found, wanted);
}

/* One share 0. Adopts what it proposes, and returns whether it did. */
static bool backward(const uint32_t *order, size_t count) {
    readiness_begin_share(readiness, layout);
    for (size_t i = 0; i < count; i++)
        readiness_note(readiness, order[i], true);
    const uint32_t *better = readiness_better_order(readiness, !bucketing.ready_order);
    if (better)
        adopt(better, layout->entry_count);
    return better;
}

/* ---- Assignment. PyTorch's vector with a sparse gradient is left out: there are none here. */

Test(buckets, a_limit_is_a_threshold_and_no_tensor_is_split, .fini = release) {
    declare(BYTES(40, 40, 40, 40));
    adopt(READY(0, 1, 2, 3));
    limit(BYTES(40, 80));
    expect_layout("[0] [1,2] [3]");

    const uint64_t sizes[][3] = {{4, 4000, 4}, {0, 16, 0}};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        declare(sizes[i], 3);
        adopt(READY(0, 1, 2));
        limit(BYTES(16));
        expect_layout("[0,1] [2]");
        limit(BYTES(0));
        expect_layout("[0] [1] [2]");
    }
}

Test(buckets, each_type_has_its_own_buckets_and_place_in_the_limits, .fini = release) {
    declare(BYTES(200, 100, 200, 100, 200, 100));
    for (size_t i = 1; i < model->n_tensors; i += 2)
        sample.tensors[i].dtype = DTYPE_F64;
    adopt(READY(0, 1, 2, 3, 4, 5));
    limit(BYTES(400));
    expect_layout("[0,2] [1,3] [4] [5]");
    limit(BYTES(200, 400));
    expect_layout("[0] [1] [2,4] [3,5]");
}

/* PyTorch has these layouts from step 2, after one big bucket. Here they hold from step 1. */
Test(buckets, the_first_layout_goes_against_the_declared_order, .fini = release) {
    declare(BYTES(HALF_MIB, HALF_MIB, HALF_MIB, HALF_MIB, HALF_MIB));
    expect_layout("[4,3] [2,1,0]");
    limit(BYTES(MIB));
    expect_layout("[4,3] [2,1] [0]");
    limit(BYTES(HALF_MIB, 3 * HALF_MIB));
    expect_layout("[4] [3,2,1] [0]");
    cr_expect_not(backward(READY(4, 3, 2, 1, 0)));
}

/* In PyTorch a cap that is given replaces the small first one too. Here that takes a list. */
Test(buckets, one_size_keeps_the_first_bucket_small, .fini = release) {
    declare(BYTES(MIB, MIB, MIB, MIB));
    limit(BYTES(2 * MIB));
    expect_layout("[3] [2,1] [0]");
    limit(BYTES(2 * MIB, 2 * MIB));
    expect_layout("[3,2] [1,0]");
}

Test(buckets, only_parameters_count, .fini = release) {
    const Kind others[] = {KIND__STATE, KIND__BUFFER, KIND__IGNORED};
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        declare(BYTES(64, 64, 64, 64));
        sample.tensors[2].kind = others[i];
        limit(BYTES(64, 128));
        expect_layout("[3] [1,0]");
    }
}

/* PyTorch packs them, at elements 3 and 0. Here each is aligned, and the padding fills no bucket.
 */
Test(buckets, slots_follow_the_order_on_multiples_of_32_elements, .fini = release) {
    declare(BYTES(8, 12));
    limit(BYTES(20));
    expect_layout("[1,0]");
    cr_expect_eq(layout_offset(layout, layout->entry_of[1]), 0);
    cr_expect_eq(layout_offset(layout, layout->entry_of[0]), 128);
    adopt(READY(0, 1));
    cr_expect_eq(layout_offset(layout, layout->entry_of[1]), 128);
}

Test(buckets, a_received_order_must_list_each_parameter_once, .fini = release) {
    declare(BYTES(8, 8, 8));
    sample.tensors[1].kind = KIND__BUFFER;
    cr_expect(ready_order_fits(model, READY(0, 2)));
    cr_expect_not(ready_order_fits(model, READY(0)));
    cr_expect_not(ready_order_fits(model, READY(0, 0)));
    cr_expect_not(ready_order_fits(model, READY(0, 2, 2)));
    cr_expect_not(ready_order_fits(model, READY(0, 1, 2)));
    cr_expect_not(ready_order_fits(model, READY(0, 2, 3)));
}

Test(buckets, a_state_tensor_has_an_entry_only_if_the_order_lists_it, .fini = release) {
    declare(BYTES(8, 8, 8));
    sample.tensors[1].kind = KIND__STATE;
    adopt(READY(2, 0));
    cr_expect_not(layout_has_tensor(layout, 1));
    size_t frozen_bytes = layout->leaf_bytes;
    adopt(READY(2, 0, 1));
    cr_expect(layout_has_tensor(layout, 1));
    cr_expect_gt(layout->leaf_bytes, frozen_bytes);
    sample.tensors[1].dtype = DTYPE_I32;
    cr_expect_not(ready_order_fits(model, READY(2, 0, 1)));
}

/* ---- Launching */

static void declare_two_pairs(void) {
    declare(BYTES(8, 8, 8, 8));
    limit(BYTES(16));
    expect_layout("[3,2] [1,0]");
    readiness_begin_share(readiness, layout);
}

static uint32_t complete_after(uint32_t tensor, bool is_final) {
    readiness_note(readiness, tensor, is_final);
    return readiness_complete_buckets(readiness);
}

/* Unlike PyTorch's, the last bucket waits for the end of the share. */
Test(buckets, a_full_bucket_waits_for_all_earlier_ones, .fini = release) {
    declare(BYTES(8, 8, 8, 8, 8));
    limit(BYTES(16));
    adopt(READY(2, 3, 0, 1, 4));
    readiness_begin_share(readiness, layout);
    cr_expect_eq(complete_after(0, true), 0);
    cr_expect_eq(complete_after(1, true), 0);
    cr_expect_eq(complete_after(3, true), 0);
    cr_expect_eq(complete_after(2, true), 2);
    cr_expect_eq(complete_after(4, true), 2);
}

Test(buckets, early_passes_launch_nothing, .fini = release) {
    declare_two_pairs();
    for (int pass = 0; pass < 2; pass++) {
        cr_expect_eq(complete_after(3, false), 0);
        cr_expect_eq(complete_after(2, false), 0);
    }
    cr_expect_eq(complete_after(3, true), 0);
    cr_expect_eq(complete_after(2, true), 1);
}

Test(buckets, a_gradient_that_came_twice_holds_its_bucket_in_later_shares_too, .fini = release) {
    declare_two_pairs();
    cr_expect_eq(complete_after(3, true), 0);
    cr_expect_eq(complete_after(3, true), 0);
    cr_expect_eq(complete_after(2, true), 0);
    readiness_begin_share(readiness, layout);
    cr_expect_eq(complete_after(3, true), 0);
    cr_expect_eq(complete_after(2, true), 0);
}

/* ---- Rebuilding */

Test(buckets, a_rebuild_follows_the_ready_order, .fini = release) {
    declare_two_pairs();
    cr_expect(backward(READY(2, 0, 3, 1)));
    expect_layout("[2,0] [3,1]");
}

Test(buckets, unused_parameters_go_last, .fini = release) {
    declare_two_pairs();
    cr_expect(backward(READY(2, 0, 1)));
    expect_layout("[2,0] [1,3]");
    declare_two_pairs();
    cr_expect(backward(READY(1)));
    expect_layout("[1,0] [2,3]");
}

Test(buckets, a_gradient_that_came_twice_goes_after_the_others, .fini = release) {
    declare_two_pairs();
    cr_expect(backward(READY(0, 2, 1, 0)));
    expect_layout("[2,1] [0,3]");
}

/* PyTorch's static graph would rebuild the first of these as [3,2] [0,1], which gains nothing. */
Test(buckets, an_order_that_fills_the_same_buckets_causes_no_rebuild, .fini = release) {
    declare_two_pairs();
    cr_expect_not(backward(READY(3, 2, 0)));
    cr_expect_not(backward(READY(2, 3, 0, 1)));
}

Test(buckets, a_later_order_must_last_eight_steps_in_a_row, .fini = release) {
    declare_two_pairs();
    cr_assert(backward(READY(2, 0, 3, 1)));
    const uint32_t interruptions[][4] = {{2, 0, 3, 1}, {3, 2, 1, 0}};
    for (size_t i = 0; i <= COUNT_OF(interruptions); i++) {
        for (int step = 1; step < 8; step++)
            cr_assert_not(backward(READY(1, 3, 0, 2)));
        if (i < COUNT_OF(interruptions))
            cr_assert_not(backward(interruptions[i], 4));
    }
    cr_expect(backward(READY(1, 3, 0, 2)));
    expect_layout("[1,3] [0,2]");
}

/* Otherwise a steady graph would cause swaps for ever. Memory is reserved before any rebuild. */
Test(buckets, any_steady_graph_settles_and_needs_no_more_memory, .fini = release) {
    size_t rebuilds = 0;
    for (uint64_t seed = 0; seed < 2000; seed++) {
        uint64_t random = seed;
        random_model(&sample, &random);
        begin_job();
        size_t leaf_bytes = layout->leaf_bytes;
        size_t slot_bytes = layout->slot_bytes;
        limit(BYTES(random_below(&random, 200), random_below(&random, 600)));

        uint32_t order[SAMPLE_MODEL_TENSORS];
        size_t count = random_below(&random, COUNT_OF(order));
        for (size_t i = 0; i < count; i++)
            order[i] = layout->entries[random_below(&random, layout->entry_count)].tensor;
        rebuilds += backward(order, count);
        for (int step = 0; step < 10; step++)
            cr_assert_not(backward(order, count), "seed %d", (int)seed);
        cr_assert(layout->leaf_bytes == leaf_bytes && layout->slot_bytes == slot_bytes);
    }
    cr_expect_gt(rebuilds, 500);
}
