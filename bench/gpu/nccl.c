/* The lane's fixed tree beside a bare ncclAllReduce of the same buckets, in turns. The ranks share
 * one GPU and so talk over loopback sockets: only the ratios say anything. The bare call is timed
 * both with NCCL's defaults and with the channels that the lane asks for. */
#include <nccl.h>
#include <stdlib.h>
#include <string.h>

#include "bench/gpu/median.h"
#include "common/device/cuda/nccl_config.h"
#include "common/io/clock.h"
#include "common/io/lifeline.h"
#include "tests/support/crew.h"
#include "tests/support/gpu.h"

enum { ROUNDS = 5, TIMEOUT_MS = 60000, PERIOD = 1021 };

struct trial {
    size_t buckets, bucket_mib;
};

struct runner {
    const struct member *member;
    struct rig *rig;
    ncclComm_t plain, tuned;
    uint64_t step;
};

static size_t count_elements(const struct rig *rig) {
    return rig->layout->leaf_bytes / sizeof(float);
}

static void fill_slot(struct rig *rig, uint32_t rank) {
    float *slot = (float *)(rig->mirror + rig->map.leaf_bytes);
    for (size_t i = 0; i < count_elements(rig); i++)
        slot[i] = (float)(i % PERIOD * (rank + 1));
    memset(arena_slot_presence(&rig->arena, 0), 1, rig->layout->entry_count);
    arena_notes(&rig->arena)->weights[0] = 1;
    rig_upload(rig);
}

static void reduce_by_lane(struct runner *runner) {
    lane_launch(runner->rig->lane, ++runner->step, runner->rig->layout->bucket_count, 1);
    rig_expect(runner->rig, LANE_REDUCED);
}

static void reduce_barely(const struct rig *rig, ncclComm_t communicator) {
    cudaStream_t stream = rig->queue->ops->stream(rig->queue);
    for (uint32_t i = 0; i < rig->layout->bucket_count; i++) {
        const struct bucket *bucket = &rig->layout->buckets[i];
        REQUIRE(!ncclAllReduce(arena_slot(&rig->arena, 0) + bucket->offset,
                               rig->arena.tensors + bucket->offset, bucket->elements, ncclFloat32,
                               ncclSum, communicator, stream));
    }
    REQUIRE(!cudaStreamSynchronize(stream));
}

static void reduce_plain(struct runner *runner) {
    reduce_barely(runner->rig, runner->plain);
}

static void reduce_tuned(struct runner *runner) {
    reduce_barely(runner->rig, runner->tuned);
}

static void verify(struct runner *runner, void (*method)(struct runner *)) {
    struct rig *rig = runner->rig;
    uint32_t ranks = runner->member->crew->size;
    size_t rank_total = ranks * (ranks + 1) / 2;
    memset(rig->mirror, 0, rig->layout->leaf_bytes);
    rig_upload(rig);
    method(runner);
    rig_download(rig, rig->layout->leaf_bytes);
    for (size_t i = 0; i < count_elements(rig); i++)
        REQUIRE(((float *)rig->mirror)[i] == (float)(i % PERIOD * rank_total));
}

/* Until the slowest rank has its result. */
static double time_ms(struct runner *runner, void (*method)(struct runner *)) {
    crew_meet(runner->member);
    uint64_t start_ns = clock_ns();
    method(runner);
    crew_meet(runner->member);
    return (double)(clock_ns() - start_ns) / 1e6;
}

static void run_trial(struct runner *runner, const struct trial *trial) {
    const struct member *member = runner->member;
    struct rig_job job = {.shares = member->crew->size, .timeout_ms = TIMEOUT_MS};
    for (size_t i = 0; i < trial->buckets; i++)
        rig_job_add(&job, DTYPE_F32, trial->bucket_mib * MIB / sizeof(float));
    runner->rig = rig_new(&job, member->device, true);
    fill_slot(runner->rig, member->index);
    lane_give_id(runner->rig->lane, crew_begin(member, runner->rig, 1).id);
    verify(runner, reduce_by_lane);
    verify(runner, reduce_plain);
    verify(runner, reduce_tuned);

    double lane_ms[ROUNDS], plain_ms[ROUNDS], tuned_ms[ROUNDS];
    for (size_t round = 0; round < ROUNDS; round++) {
        lane_ms[round] = time_ms(runner, reduce_by_lane);
        plain_ms[round] = time_ms(runner, reduce_plain);
        tuned_ms[round] = time_ms(runner, reduce_tuned);
    }
    double lane = median(lane_ms, ROUNDS);
    double plain = median(plain_ms, ROUNDS), tuned = median(tuned_ms, ROUNDS);
    if (member->index == 0)
        printf("%5u %4zu x %3zu MiB %8.1f %17.1f %6.2f %15.1f %6.2f\n", member->crew->size,
               trial->buckets, trial->bucket_mib, lane, plain, lane / plain, tuned, lane / tuned);
    rig_free(runner->rig);
    rig_job_release(&job);
}

static ncclComm_t join_barely(const struct member *member, ncclConfig_t config) {
    ncclUniqueId id = {0};
    REQUIRE(member->index || !ncclGetUniqueId(&id));
    crew_share_id(member, (uint8_t *)id.internal);
    ncclComm_t communicator;
    REQUIRE(!ncclCommInitRankConfig(&communicator, (int)member->crew->size, id, (int)member->index,
                                    &config));
    return communicator;
}

static void run_trials(struct member *member) {
    static const struct trial trials[] = {{4, 25}, {1, 25}, {1, 100}};
    struct runner runner = {.member = member};
    runner.plain = join_barely(member, (ncclConfig_t)NCCL_CONFIG_INITIALIZER);
    runner.tuned = join_barely(member, nccl_tuned_config());
    for (size_t i = 0; i < COUNT_OF(trials); i++)
        run_trial(&runner, &trials[i]);
    REQUIRE(!ncclCommDestroy(runner.plain) && !ncclCommDestroy(runner.tuned));
}

int main(void) {
    setenv(ENV_NCCL_CHUNK, NCCL_CHUNK_BYTES, 0);
    printf("ranks        buckets  lane ms  bare, default ms  ratio  bare, tuned ms  ratio\n");
    int status = crew_run(2, run_trials);
    return status == EXIT_SUCCESS ? crew_run(4, run_trials) : status;
}
