#include "services/cli/bench_worker.h"

#include <inttypes.h>
#include <math.h>
#include <reknit.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/basics.h"
#include "common/command/options.h"
#include "common/command/run_directory.h"
#include "common/device/device.h"
#include "common/io/clock.h"
#include "common/io/shared_memory.h"
#include "services/cli/bench_pattern.h"

enum { FIRST_VERIFIED_STEP = 2, STAGE_BYTES = 1 << 20 };

struct bench {
    reknit *job;
    enum dtype dtype;
    size_t elements, tensors;
    int *ids;
    struct device *device;
    struct queue *queue;
    struct block *parameters;
    struct block *stage; /* host memory through which the device's is written and read */
    bool pinned;
    struct block *gradients[MAX_SHARES]; /* only of shares that cannot stay in a slot */

    uint64_t filled_generation; /* in which the slots were last filled */
    uint64_t led_step;          /* the latest in which this worker had share 0 */
    uint64_t updated_ns;
    json_t *step_ms;
    int verified;
    struct error mismatch, error;
};

/* A run of the model's elements. */
struct span {
    size_t first, count;
};

static struct span span_of(const struct bench *bench, size_t tensor) {
    size_t each = bench->elements / bench->tensors, longer = bench->elements % bench->tensors;
    return (struct span){tensor * each + MIN(tensor, longer), each + (tensor < longer)};
}

static size_t bytes_of(const struct bench *bench, size_t elements) {
    return elements * dtype_bytes(bench->dtype);
}

static size_t staged_count(const struct bench *bench, size_t remaining) {
    return MIN(remaining, STAGE_BYTES / dtype_bytes(bench->dtype));
}

static bool copy(struct bench *bench, void *to, const void *from, size_t elements) {
    bench->queue->ops->copy(bench->queue, to, from, bytes_of(bench, elements));
    return bench->queue->ops->wait(bench->queue, &bench->error);
}

static bool fill(struct bench *bench, char *data, struct span span, const struct pattern *pattern) {
    for (size_t done = 0, count; done < span.count; done += count) {
        count = staged_count(bench, span.count - done);
        pattern_write(pattern, bench->stage->data, span.first + done, count);
        if (!copy(bench, data + bytes_of(bench, done), bench->stage->data, count))
            return false;
    }
    return true;
}

static bool fill_tensors(struct bench *bench, void *(*find)(reknit *, int),
                         const struct pattern *pattern) {
    for (size_t tensor = 0; tensor < bench->tensors; tensor++)
        if (!fill(bench, find(bench->job, bench->ids[tensor]), span_of(bench, tensor), pattern))
            return false;
    return true;
}

/* Exact, unless the settings give up f32 sums or the one true division. */
static double relative_tolerance(const struct bench *bench, uint32_t shares) {
    bool in_any_order = strcmp(reknit_setting(bench->job, "reducer.order"), "any") == 0;
    if (strcmp(reknit_setting(bench->job, "reducer.compression"), "none") != 0 ||
        (in_any_order && bench->dtype == DTYPE_BF16))
        return (ceil(log2(shares)) + 2) * 0x1p-8;
    return in_any_order ? 0x1p-22 : 0;
}

static bool verify(struct bench *bench, const reknit_work *work) {
    const struct pattern mean = pattern_of_mean(bench->dtype, work->shares);
    double tolerance = relative_tolerance(bench, work->shares);
    for (size_t tensor = 0; tensor < bench->tensors; tensor++) {
        const char *result = reknit_result(bench->job, bench->ids[tensor]);
        struct span span = span_of(bench, tensor);
        for (size_t done = 0, count; done < span.count && !*bench->mismatch.text; done += count) {
            count = staged_count(bench, span.count - done);
            if (!copy(bench, bench->stage->data, result + bytes_of(bench, done), count))
                return false;
            struct error why;
            if (!pattern_check(&mean, bench->stage->data, span.first + done, count, tolerance,
                               &why))
                error_set(&bench->mismatch, "step %" PRIu64 ": %s", work->step, why.text);
        }
    }
    bench->verified++;
    return true;
}

static bool succeeded(struct bench *bench, reknit_status status) {
    return status == REKNIT_OK || fail(&bench->error, "%s", reknit_error(bench->job));
}

static struct block *allocate_model(struct bench *bench) {
    size_t bytes = bytes_of(bench, bench->elements);
    return bench->device->ops->allocate(bench->device, bytes, false, &bench->error);
}

/* Last tensor first, as a backward pass would. With no `gradient`, each lies in its slot. */
static bool give(struct bench *bench, const struct block *gradient) {
    for (size_t tensor = bench->tensors; tensor-- > 0;) {
        int id = bench->ids[tensor];
        const void *data = gradient ? gradient->data + bytes_of(bench, span_of(bench, tensor).first)
                                    : reknit_slot(bench->job, id);
        if (!succeeded(bench, reknit_gradient(bench->job, id, data)))
            return false;
    }
    return true;
}

/* With one share a worker, slots move only in a swap. */
static bool give_from_slots(struct bench *bench, const reknit_work *work) {
    if (bench->filled_generation != work->generation) {
        const struct pattern pattern = pattern_of_share(bench->dtype, work->share);
        if (!fill_tensors(bench, reknit_slot, &pattern))
            return false;
        bench->filled_generation = work->generation;
    }
    return give(bench, NULL);
}

/* A worker merges its shares in their slots, so no gradient would last there. */
static bool give_from_own_memory(struct bench *bench, const reknit_work *work) {
    struct block **gradient = &bench->gradients[work->share];
    if (!*gradient) {
        const struct pattern pattern = pattern_of_share(bench->dtype, work->share);
        *gradient = allocate_model(bench);
        if (!*gradient ||
            !fill(bench, (char *)(*gradient)->data, (struct span){0, bench->elements}, &pattern))
            return false;
    }
    return give(bench, *gradient);
}

static bool compute(struct bench *bench, const reknit_work *work) {
    if (work->share == 0)
        bench->led_step = work->step;
    return work->shares > work->workers ? give_from_own_memory(bench, work)
                                        : give_from_slots(bench, work);
}

static void time_step(struct bench *bench, const reknit_work *work) {
    uint64_t previous_ns = bench->updated_ns;
    bench->updated_ns = clock_ns();
    bool is_timed =
        work->step > BENCH_WARM_UP_STEPS && work->step + BENCH_COOL_DOWN_STEPS <= work->steps;
    if (is_timed && previous_ns && bench->led_step == work->step)
        json_array_append_new(bench->step_ms, json_real((bench->updated_ns - previous_ns) / 1e6));
}

static bool is_verified(uint64_t step, uint64_t steps) {
    return step == FIRST_VERIFIED_STEP || step == steps;
}

static bool update(struct bench *bench, const reknit_work *work) {
    time_step(bench, work);
    for (size_t tensor = 0; tensor < bench->tensors; tensor++)
        if (!reknit_result(bench->job, bench->ids[tensor]))
            return fail(&bench->error, "step %" PRIu64 " has no result", work->step);
    if (is_verified(work->step, work->steps) && !verify(bench, work))
        return false;
    if (!is_verified(work->step + 1, work->steps))
        return true;
    /* Every step has the same result, so one that was never written would look right. */
    const struct pattern nans = pattern_of_nans(bench->dtype);
    return fill_tensors(bench, reknit_result, &nans);
}

static bool take_memory(struct bench *bench) {
    struct error *error = &bench->error;
    int gpu = reknit_device(bench->job);
    bench->device = gpu < 0 ? device_open_host(1) : device_open_cuda(NULL, gpu, error);
    if (!bench->device)
        return false;
    const struct device_ops *ops = bench->device->ops;
    bench->queue = ops->queue_new(bench->device, error);
    if (!bench->queue)
        return false;
    bench->stage = shared_memory_new("reknit-bench", STAGE_BYTES, error);
    bench->pinned =
        bench->stage && ops->pin(bench->device, bench->stage->data, bench->stage->bytes, error);
    if (!bench->pinned)
        return false;
    bench->parameters = allocate_model(bench);
    return bench->parameters != NULL;
}

static bool declare(struct bench *bench, size_t tensor) {
    char name[NAME_BYTES];
    snprintf(name, sizeof name, "bench.%zu", tensor);
    struct span span = span_of(bench, tensor);
    reknit_tensor parameter = {.data = bench->parameters->data + bytes_of(bench, span.first),
                               .dtype = (reknit_dtype)bench->dtype,
                               .ndim = 1,
                               .shape = {(int64_t)span.count}};
    return succeeded(
        bench, reknit_declare(bench->job, name, REKNIT_PARAM, &parameter, &bench->ids[tensor]));
}

static bool start(struct bench *bench) {
    if (!succeeded(bench, reknit_open(&bench->job)) || !take_memory(bench))
        return false;
    for (size_t tensor = 0; tensor < bench->tensors; tensor++)
        if (!declare(bench, tensor))
            return false;
    return succeeded(bench, reknit_start(bench->job, 0));
}

static bool work_until_done(struct bench *bench) {
    void *stream = bench->queue->ops->stream(bench->queue);
    for (reknit_work work; succeeded(bench, reknit_next(bench->job, stream, -1, &work));) {
        if (work.what == REKNIT_DONE)
            return true;
        if ((work.what == REKNIT_COMPUTE && !compute(bench, &work)) ||
            (work.what == REKNIT_UPDATE && !update(bench, &work)))
            break;
    }
    return false;
}

static bool store_report(struct bench *bench, const char *directory) {
    char name[NAME_BYTES];
    snprintf(name, sizeof name, BENCH_REPORT_PREFIX "%d", getpid());
    json_t *report = json_pack("{si ss sO}", "verified", bench->verified, "mismatch",
                               bench->mismatch.text, "step_ms", bench->step_ms);
    bool stored = run_file_store(directory, name, report, &bench->error);
    json_decref(report);
    return stored;
}

static void release(struct bench *bench) {
    reknit_close(bench->job);
    if (bench->queue)
        bench->queue->ops->free(bench->queue);
    if (bench->pinned)
        bench->device->ops->unpin(bench->device, bench->stage->data);
    block_drop(bench->stage);
    block_drop(bench->parameters);
    for (size_t share = 0; share < MAX_SHARES; share++)
        block_drop(bench->gradients[share]);
    if (bench->device)
        bench->device->ops->close(bench->device);
    json_decref(bench->step_ms);
    free(bench->ids);
}

static bool read_arguments(struct bench *bench, int argc, char **argv) {
    if (argc != 5)
        return false;
    bench->elements = strtoull(argv[2], NULL, 10);
    bench->tensors = strtoull(argv[3], NULL, 10);
    bench->dtype = strcmp(argv[4], dtype_name(DTYPE_BF16)) == 0 ? DTYPE_BF16 : DTYPE_F32;
    return bench->tensors > 0 && bench->tensors <= MIN(bench->elements, MAX_TENSORS);
}

int bench_worker(int argc, char **argv) {
    struct bench bench = {0};
    if (!read_arguments(&bench, argc, argv)) {
        error_set(&bench.error, "this command is run by `reknit bench allreduce`");
        return complain(EXIT_BAD_INPUT, &bench.error);
    }
    bench.ids = allocate(bench.tensors, sizeof *bench.ids);
    bench.step_ms = json_array();
    bool done = start(&bench) && work_until_done(&bench) && store_report(&bench, argv[1]);
    release(&bench);
    if (!done)
        fprintf(stderr, "%s\n", bench.error.text);
    return done ? EXIT_OK : EXIT_JOB_FAILED;
}
