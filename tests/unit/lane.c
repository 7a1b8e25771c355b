/* Real lanes, each on its own thread, over a fake NCCL. */
#include <criterion/criterion.h>
#include <sched.h>

#include "services/worker/lane_schedule.h"
#include "tests/support/fake_collective.h"
#include "tests/support/lane_rig.h"
#include "tests/support/random.h"

TestSuite(lane, .timeout = 120);

enum { MOST_RANKS = 9, NEVER_MS = 100000, SOON_MS = 300 };

#define AWAIT(condition)                                                                           \
    while (!(condition))                                                                           \
    sched_yield()

static struct rig_job job;
static struct rig *rigs[MOST_RANKS];
static uint32_t rig_count;

static void add_rig(bool pooled) {
    rigs[rig_count++] = rig_new(&job, fake_device_open(), pooled);
}

static void start(uint32_t count) {
    while (rig_count < count)
        add_rig(false);
}

static void finish(void) {
    while (rig_count) {
        struct device *device = rigs[--rig_count]->device;
        rig_free(rigs[rig_count]);
        device->ops->close(device);
    }
    rig_job_release(&job);
    cr_assert_eq(fake.aborts_ended, fake.joins);
}

static void plain_job(uint64_t timeout_ms) {
    job = (struct rig_job){.seed = 1, .shares = 6, .timeout_ms = timeout_ms};
    for (size_t i = 0; i < 4; i++)
        rig_job_add(&job, DTYPE_F32, 100);
}

static void begin(uint64_t group, uint32_t ranks) {
    for (uint32_t rank = 0; rank < ranks; rank++)
        rig_begin(rigs[rank], group, rank, ranks);
}

static void pass_id(uint32_t ranks) {
    struct lane_event made = rig_expect(rigs[0], LANE_ID_MADE);
    for (uint32_t rank = 0; rank < ranks; rank++)
        lane_give_id(rigs[rank]->lane, made.id);
}

static void launch(uint32_t rank, uint64_t step, uint32_t buckets) {
    lane_launch(rigs[rank]->lane, step, MIN(buckets, rigs[rank]->layout->bucket_count),
                rig_divisor(&job, step));
}

/* Each rank hears of the buckets in batches of its own size. */
static void launch_step(uint64_t step, uint32_t ranks) {
    for (uint32_t rank = 0; rank < ranks; rank++) {
        rig_compute(rigs[rank], step);
        for (uint32_t buckets = 1; buckets < rigs[rank]->layout->bucket_count; buckets += rank + 1)
            launch(rank, step, buckets);
        launch(rank, step, UINT32_MAX);
    }
}

static void expect_step(uint64_t step, uint32_t ranks) {
    for (uint32_t rank = 0; rank < ranks; rank++) {
        cr_assert_eq(rig_expect(rigs[rank], LANE_REDUCED).step, step);
        cr_assert(rig_holds_result(rigs[rank], step), "seed %d, step %d, rank %u of %u",
                  (int)job.seed, (int)step, rank, ranks);
    }
}

static void run_step(uint64_t step, uint32_t ranks) {
    launch_step(step, ranks);
    expect_step(step, ranks);
}

static void form_and_step(uint64_t group, uint32_t ranks) {
    begin(group, ranks);
    pass_id(ranks);
    run_step(group, ranks);
}

static void halt_all(void) {
    for (uint32_t rank = 0; rank < rig_count; rank++)
        lane_halt(rigs[rank]->lane);
}

static void run_random_job(uint64_t seed, bool any_order) {
    static const size_t bucket_bytes[] = {0, 700, 25 * MIB};
    uint64_t random = seed;
    job = (struct rig_job){.seed = seed, .any_order = any_order, .timeout_ms = NEVER_MS};
    job.shares = 1 + random_below(&random, seed % 4 ? 12 : 60);
    job.bucket_bytes = bucket_bytes[random_below(&random, COUNT_OF(bucket_bytes))];
    job.compress = random_below(&random, 3) == 0;
    for (size_t tensors = 1 + random_below(&random, 8); tensors; tensors--) {
        enum dtype dtype = random_below(&random, 2) ? DTYPE_F32 : random_below(&random, 4);
        rig_job_add(&job, dtype, random_below(&random, 150));
    }
    uint32_t ranks = 1 + random_below(&random, MOST_RANKS);
    start(ranks);
    form_and_step(1, ranks);
    run_step(3, ranks);
    cr_assert_eq(fake.unreceived, 0);
    finish();
}

Test(lane, equals_the_reference_for_any_model_and_deal) {
    for (uint64_t seed = 0; seed < 60; seed++)
        run_random_job(seed, false);
}

Test(lane, any_order_gives_the_mean) {
    for (uint64_t seed = 100; seed < 120; seed++)
        run_random_job(seed, true);
}

Test(lane, the_check_notices_a_wrong_divisor) {
    plain_job(NEVER_MS);
    start(1);
    form_and_step(1, 1);
    rig_compute(rigs[0], 3);
    lane_launch(rigs[0]->lane, 3, rigs[0]->layout->bucket_count, rig_divisor(&job, 3) + 1);
    rig_expect(rigs[0], LANE_REDUCED);
    cr_assert_not(rig_holds_result(rigs[0], 3));
    finish();
}

Test(lane, a_bucket_larger_than_the_scratch_goes_in_pieces) {
    job = (struct rig_job){.seed = 2, .shares = 7, .bucket_bytes = GIB, .timeout_ms = NEVER_MS};
    for (size_t i = 0; i < 5; i++)
        rig_job_add(&job, DTYPE_F16, 20011);
    start(3);
    begin(1, 3);
    pass_id(3);
    run_step(1, 3);
    int operations = fake.operations;
    run_step(2, 3);
    cr_assert_eq(rigs[0]->layout->bucket_count, 1);
    cr_assert_gt(fake.operations - operations, 3 * 2);
    finish();
}

Test(lane, the_least_scratch_serves_the_largest_plans) {
    static const uint32_t rank_counts[] = {1, 3, 147, 341, 1023, LANE_MAX_RANKS};
    job = (struct rig_job){0};
    rig_job_add(&job, DTYPE_F64, 1000003);
    size_t scratch_bytes = schedule_scratch_bytes(&(struct arena_map){0});
    for (size_t i = 0; i < COUNT_OF(rank_counts); i++) {
        Host host = {.n_members = rank_counts[i]};
        struct deal *deal = deal_new(&(Plan){.n_hosts = 1, .hosts = (Host *[]){&host}}, 1023);
        const struct lane_plan plan = {.ranks = rank_counts[i], .hands = deal->workers};
        struct schedule *schedule = schedule_new(&plan, &job.model, scratch_bytes);
        size_t start = 0;
        for (struct piece piece; (piece = schedule_piece(schedule, 0, start)).span.elements;) {
            cr_assert_leq(schedule_received_offset(schedule, &piece, schedule->node_count),
                          scratch_bytes);
            start += piece.span.elements;
        }
        cr_assert_eq(start, schedule->layout->buckets[0].elements);
        schedule_free(schedule);
        deal_free(deal);
    }
    rig_job_release(&job);
}

Test(lane, a_step_sends_what_a_ring_would_and_less_with_compression) {
    enum { ELEMENTS = 4096, RANKS = 4 };
    for (int compress = 0; compress < 2; compress++) {
        job = (struct rig_job){.shares = RANKS, .compress = compress, .timeout_ms = NEVER_MS};
        rig_job_add(&job, DTYPE_F32, ELEMENTS);
        start(RANKS);
        form_and_step(1, RANKS);
        fake.sent_bytes = 0;
        run_step(2, RANKS);
        cr_assert_eq(fake.sent_bytes, (RANKS - 1) * ELEMENTS * (compress ? 2 + 4 : 4 + 4));
        finish();
    }
}

Test(lane, a_model_with_no_gradients_is_reduced_at_once) {
    job = (struct rig_job){.shares = 2, .timeout_ms = NEVER_MS};
    start(2);
    form_and_step(1, 2);
    finish();
}

Test(lane, a_launch_may_come_before_the_id) {
    plain_job(NEVER_MS);
    start(3);
    begin(1, 3);
    launch_step(1, 3);
    pass_id(3);
    expect_step(1, 3);
    finish();
}

Test(lane, a_halt_between_steps_keeps_the_communicator) {
    plain_job(NEVER_MS);
    start(3);
    form_and_step(7, 3);
    for (uint32_t rank = 0; rank < 3; rank++) {
        struct lane_standing standing = lane_halt(rigs[rank]->lane);
        cr_assert_eq(standing.group, 7);
        cr_assert_eq(standing.launches, 4);
        cr_assert(lane_quiet(rigs[rank]->lane));
    }
    job.compress = true;
    begin(7, 3);
    run_step(7, 3);
    cr_assert_eq(lane_halt(rigs[0]->lane).launches, 8);
    cr_assert_eq(fake.joins, 3);
    cr_assert_eq(fake.aborts_begun, 0);
    finish();
}

Test(lane, another_group_or_another_path_ends_the_communicator) {
    plain_job(NEVER_MS);
    start(3);
    form_and_step(1, 2);
    halt_all();
    form_and_step(2, 3);
    cr_assert_eq(fake.aborts_ended, 2);
    halt_all();
    lane_retire(rigs[0]->lane);
    cr_assert_eq(lane_halt(rigs[0]->lane).group, 0);
    AWAIT(fake.aborts_ended == 3);
    finish();
}

Test(lane, survivors_of_a_silent_peer_redo_the_step_in_a_new_group) {
    plain_job(NEVER_MS);
    start(3);
    form_and_step(1, 3);
    int operations = fake.operations;
    for (uint32_t rank = 0; rank < 2; rank++)
        launch(rank, 2, UINT32_MAX);
    AWAIT(fake.operations == operations + 2);
    for (uint32_t rank = 0; rank < 2; rank++) {
        cr_assert_eq(lane_halt(rigs[rank]->lane).group, 0);
        rig_expect(rigs[rank], LANE_QUIET);
        cr_assert(lane_quiet(rigs[rank]->lane));
    }
    form_and_step(2, 2);
    finish();
}

Test(lane, work_that_never_runs_is_never_reported_and_its_backlog_is_bounded) {
    job = (struct rig_job){.shares = 2, .timeout_ms = NEVER_MS};
    for (size_t i = 0; i < 30; i++)
        rig_job_add(&job, DTYPE_F32, 1);
    start(2);
    form_and_step(1, 2);
    int operations = fake.operations;
    fake.jamming = true;
    launch_step(2, 2);
    AWAIT(fake.operations >= operations + 8);
    halt_all();
    for (uint32_t rank = 0; rank < 2; rank++)
        cr_assert_eq(rig_next_event(rigs[rank]).kind, LANE_QUIET);
    cr_assert_lt(fake.operations, operations + 20);
    fake.jamming = false;
    form_and_step(2, 2);
    finish();
}

Test(lane, halts_at_any_moment_leave_standings_that_can_be_trusted) {
    plain_job(NEVER_MS);
    start(3);
    uint64_t random = 5, group = 1;
    form_and_step(group, 3);
    for (uint64_t step = 2; step < 200; step += 2) {
        for (uint32_t rank = 0; rank < 3; rank++)
            launch(rank, step, random_below(&random, 4) ? 2 : 1);
        for (uint64_t yields = random_below(&random, 400); yields; yields--)
            sched_yield();
        struct lane_standing first = lane_halt(rigs[0]->lane);
        bool kept = first.group;
        for (uint32_t rank = 1; rank < 3; rank++) {
            struct lane_standing standing = lane_halt(rigs[rank]->lane);
            kept &= standing.group == first.group && standing.launches == first.launches;
        }
        begin(kept ? group : ++group, 3);
        if (!kept)
            pass_id(3);
        for (uint32_t rank = 0; rank < 3; rank++)
            AWAIT(lane_quiet(rigs[rank]->lane));
        run_step(step + 1, 3);
    }
    finish();
}

Test(lane, a_failure_is_reported_and_the_next_group_works) {
    plain_job(NEVER_MS);
    start(2);
    form_and_step(1, 2);
    fake.failing = true;
    launch_step(2, 2);
    for (uint32_t rank = 0; rank < 2; rank++) {
        cr_assert_str_eq(rig_expect(rigs[rank], LANE_FAILED).error.text, "the network is down");
        cr_assert_eq(lane_halt(rigs[rank]->lane).group, 0);
    }
    fake.failing = false;
    form_and_step(2, 2);
    finish();
}

Test(lane, a_group_that_does_not_form_fails_after_the_timeout) {
    plain_job(SOON_MS);
    start(2);
    begin(1, 2);
    pass_id(1);
    for (uint32_t rank = 0; rank < 2; rank++)
        cr_assert_str_eq(
            rig_expect(rigs[rank], LANE_FAILED).error.text,
            "cannot form an NCCL group of 2: not every worker had joined after 300 ms");
    finish();
}

Test(lane, a_halt_ends_the_forming_of_a_group) {
    plain_job(NEVER_MS);
    start(3);
    begin(1, 3);
    pass_id(2);
    AWAIT(fake.joins == 2);
    for (uint32_t rank = 0; rank < 3; rank++)
        cr_assert_eq(lane_halt(rigs[rank]->lane).group, 0);
    form_and_step(2, 3);
    finish();
}

Test(lane, memory_is_registered_by_all_ranks_or_none_and_again_for_each_group) {
    plain_job(NEVER_MS);
    add_rig(true);
    add_rig(true);
    add_rig(false);
    form_and_step(1, 3);
    cr_assert_eq(fake.registrations, 0);
    for (int groups = 1; groups <= 2; groups++) {
        halt_all();
        form_and_step(1 + groups, 2);
        cr_assert_eq(fake.registrations, groups * 2 * 2);
    }
    finish();
}

Test(lane, memory_is_not_registered_where_a_frozen_peer_could_keep_it_mapped) {
    plain_job(NEVER_MS);
    add_rig(true);
    add_rig(true);
    fake.one_machine = true;
    form_and_step(1, 2);
    cr_assert_eq(fake.registrations, 0);
    finish();
}

Test(lane, an_abort_that_hangs_is_reported_and_holds_nobody_up) {
    plain_job(SOON_MS);
    start(1);
    struct lane *lane = rigs[0]->lane;
    fake.jamming = fake.abort_hanging = true;
    begin(1, 1);
    pass_id(1);
    AWAIT(fake.jams);
    cr_assert_eq(lane_halt(lane).group, 0);
    cr_assert_eq(rig_next_event(rigs[0]).kind, LANE_STUCK);
    cr_assert_not(lane_quiet(lane));
    begin(2, 1);
    cr_assert_eq(rig_next_event(rigs[0]).kind, LANE_FAILED);
    cr_assert_not(lane_free(lane));
}
