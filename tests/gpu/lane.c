/* Real lanes over real NCCL, with the reference's bits at every size of a group that loses one rank
 * after another. It prints how long each recovery took. */
#include <signal.h>
#include <unistd.h>

#include "common/io/clock.h"
#include "tests/support/crew.h"
#include "tests/support/require.h"

enum { MEMBERS = 5, TIMEOUT_MS = 20000, SMALL_TENSORS = 40, SETTLING_US = 100000 };

struct story {
    struct member *member;
    struct rig *rig;
    struct rig_job job;
    uint64_t group, step;
};

static bool is_first(const struct story *story) {
    return story->member->index == story->member->first;
}

static void launch(struct story *story, uint32_t buckets) {
    lane_launch(story->rig->lane, story->step, buckets, rig_divisor(&story->job, story->step));
}

/* Returns when the result was there. */
static uint64_t run_step(struct story *story, const char *what) {
    story->step++;
    rig_compute(story->rig, story->step);
    launch(story, story->rig->layout->bucket_count);
    REQUIRE(rig_expect(story->rig, LANE_REDUCED).step == story->step);
    uint64_t reduced_ns = clock_ns();
    REQUIRE(rig_holds_result(story->rig, story->step));
    crew_meet(story->member);
    if (is_first(story))
        printf("ok: %u ranks, %s\n", MEMBERS - story->member->first, what);
    return reduced_ns;
}

static void run_kept_step(struct story *story, bool compress, bool any_order, const char *what) {
    struct member *member = story->member;
    REQUIRE(lane_halt(story->rig->lane).group == story->group);
    story->job.compress = compress;
    story->job.any_order = any_order;
    rig_begin(story->rig, story->group, member->index - member->first, MEMBERS - member->first);
    run_step(story, what);
}

/* The first member suffers, once its peers have had time to be waiting for it. False for that one,
 * if it ever wakes. */
static bool lose_first(struct story *story, int signal) {
    struct member *member = story->member;
    uint64_t last_fault_ns = member->crew->fault_ns;
    crew_meet(member);
    if (is_first(story)) {
        usleep(SETTLING_US);
        fflush(stdout);
        member->crew->fault_ns = clock_ns();
        raise(signal);
        return false;
    }
    /* The worker's other threads go on using the GPU, here and during the abort. */
    while (member->crew->fault_ns == last_fault_ns)
        rig_download(story->rig, KIB);
    member->first++;
    return true;
}

static void recover(struct story *story, const char *what) {
    struct rig *rig = story->rig;
    uint64_t fault_ns = story->member->crew->fault_ns;
    REQUIRE(lane_halt(rig->lane).group == 0);
    while (!lane_quiet(rig->lane)) {
        rig_download(rig, KIB);
        usleep(1000);
    }
    uint64_t quiet_ns = clock_ns();
    lane_give_id(rig->lane, crew_begin(story->member, rig, ++story->group).id);
    uint64_t reduced_ns = run_step(story, what);
    uint64_t step_ns = clock_ns();
    step_ns = run_step(story, "one more step") - step_ns;
    if (is_first(story))
        printf("    quiet %.0f ms and reduced %.0f ms after the fault; a step takes %.0f ms\n",
               (double)(quiet_ns - fault_ns) / 1e6, (double)(reduced_ns - fault_ns) / 1e6,
               (double)step_ns / 1e6);
}

static bool survive_fault_in_step(struct story *story, int signal, const char *what) {
    story->step++;
    launch(story, is_first(story) ? 1 : story->rig->layout->bucket_count);
    if (!lose_first(story, signal))
        return false;
    recover(story, what);
    return true;
}

static bool survive_stop_while_forming(struct story *story) {
    lane_halt(story->rig->lane);
    struct lane_event made = crew_begin(story->member, story->rig, ++story->group);
    if (!is_first(story))
        lane_give_id(story->rig->lane, made.id);
    if (!lose_first(story, SIGSTOP))
        return false;
    recover(story, "after SIGSTOP while the group formed");
    return true;
}

static void tell_story(struct member *member) {
    struct story story = {.member = member, .group = 1};
    story.job = (struct rig_job){.shares = 11, .bucket_bytes = 16 * KIB, .timeout_ms = TIMEOUT_MS};
    for (size_t i = 0; i < SMALL_TENSORS; i++)
        rig_job_add(&story.job, (enum dtype)(i % 4), 97 * i);
    story.rig = rig_new(&story.job, member->device, true);
    lane_give_id(story.rig->lane, crew_begin(member, story.rig, story.group).id);
    run_step(&story, "the fixed tree");
    run_kept_step(&story, false, true, "any order, on the same communicator");
    run_kept_step(&story, true, false, "compressed, on the same communicator");
    run_kept_step(&story, false, false, "the fixed tree again");
    if (survive_fault_in_step(&story, SIGKILL, "after SIGKILL in a step") &&
        survive_fault_in_step(&story, SIGSTOP, "after SIGSTOP in a step"))
        survive_stop_while_forming(&story);
    rig_free(story.rig);
    rig_job_release(&story.job);
}

int main(void) {
    return crew_run(MEMBERS, tell_story);
}
