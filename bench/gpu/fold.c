/* The fold kernel's rate, in bytes read and written, beside the card's own copy rate. */
#include <cuda_runtime_api.h>

#include "bench/gpu/median.h"
#include "common/io/clock.h"
#include "tests/support/fold_cases.h"
#include "tests/support/gpu.h"

#define TENSOR_BYTES (100 * MIB)
#define PATTERN_BYTES MIB

enum { INPUTS = 4, MOST_OUTPUTS = 4, ROUNDS = 21, BURST = 10, SMALL_TENSORS = 10000 };

struct trial {
    const char *name;
    enum dtype dtype;
    size_t inputs; /* with none, it is a copy */
    size_t outputs, tensors;
};

static struct queue *queue;
static char *memory;

static char *tensor(size_t index) {
    return memory + index * TENSOR_BYTES;
}

static size_t part_bytes(const struct trial *trial) {
    return TENSOR_BYTES / trial->tensors / TENSOR_ALIGNMENT * TENSOR_ALIGNMENT;
}

static void copy_plainly(void *to, const void *from, size_t bytes) {
    REQUIRE(!cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, queue->ops->stream(queue)));
}

/* Ordinary numbers, because a division takes a slower path for the others. */
static void fill_inputs(enum dtype dtype) {
    uint64_t random = 1;
    char *pattern = allocate(PATTERN_BYTES, 1);
    for (size_t i = 0; i < PATTERN_BYTES / dtype_bytes(dtype); i++)
        reference_store(pattern, i, dtype, ordinary_value(&random));
    copy_plainly(memory, pattern, PATTERN_BYTES);
    for (size_t done = PATTERN_BYTES; done < INPUTS * TENSOR_BYTES; done += PATTERN_BYTES)
        copy_plainly(memory + done, memory, PATTERN_BYTES);
    gpu_wait(queue);
    free(pattern);
}

static void issue_part(const struct trial *trial, size_t offset, size_t bytes) {
    if (!trial->inputs) {
        queue->ops->copy(queue, tensor(INPUTS) + offset, tensor(0) + offset, bytes);
        return;
    }
    struct fold_input inputs[INPUTS];
    void *outputs[MOST_OUTPUTS];
    for (uint32_t i = 0; i < trial->inputs; i++)
        inputs[i] = (struct fold_input){tensor(i) + offset, trial->dtype, i, 1};
    for (size_t i = 0; i < trial->outputs; i++)
        outputs[i] = tensor(INPUTS + i) + offset;
    const struct fold_task task = {.elements = bytes / dtype_bytes(trial->dtype),
                                   .inputs = inputs,
                                   .input_count = trial->inputs,
                                   .outputs = outputs,
                                   .output_count = trial->outputs,
                                   .output_dtype = trial->dtype,
                                   .divisor = 3};
    queue->ops->fold(queue, &task);
}

static void issue_trial(const struct trial *trial) {
    size_t bytes = part_bytes(trial);
    for (size_t i = 0; i < trial->tensors; i++)
        issue_part(trial, i * bytes, bytes);
    queue->ops->flush(queue);
}

static size_t moved_bytes(const struct trial *trial) {
    return (MAX(trial->inputs, 1) + trial->outputs) * trial->tensors * part_bytes(trial);
}

/* One cudaMemcpyAsync that reads and writes as many bytes in all. */
static void issue_baseline(const struct trial *trial) {
    copy_plainly(tensor(INPUTS), tensor(0), moved_bytes(trial) / 2);
}

/* By the host's clock, so launching and waking count. */
static double time_ms(void (*issue)(const struct trial *), const struct trial *trial, int burst) {
    uint64_t start_ns = clock_ns();
    for (int i = 0; i < burst; i++)
        issue(trial);
    gpu_wait(queue);
    return (double)(clock_ns() - start_ns) / 1e6 / burst;
}

static void run_trial(const struct trial *trial) {
    double own_ms[ROUNDS], baseline_ms[ROUNDS], alone_ms[ROUNDS];
    fill_inputs(trial->dtype);
    for (size_t round = 0; round < ROUNDS; round++) {
        own_ms[round] = time_ms(issue_trial, trial, BURST);
        baseline_ms[round] = time_ms(issue_baseline, trial, BURST);
        alone_ms[round] = time_ms(issue_trial, trial, 1);
    }
    double gigabytes = (double)moved_bytes(trial) / 1e9;
    double rate = gigabytes / median(own_ms, ROUNDS);
    double copy_rate = gigabytes / median(baseline_ms, ROUNDS);
    printf("%-30s %-5s %8.2f %10.2f %8.0f%% %15.3f\n", trial->name, dtype_name(trial->dtype), rate,
           copy_rate, 100 * rate / copy_rate, median(alone_ms, ROUNDS));
}

int main(void) {
    struct device *device = gpu_or_skip();
    struct block *block = gpu_block(device, (INPUTS + MOST_OUTPUTS) * TENSOR_BYTES, false);
    memory = block->data;
    queue = gpu_queue(device);
    printf("%-30s %-5s %8s %10s %9s %15s\n", "100 MiB each", "type", "TB/s", "copy TB/s", "of copy",
           "one, waited: ms");
    for (enum dtype dtype = 0; dtype_is_float(dtype); dtype++) {
        run_trial(&(struct trial){"fold 4 to 1", dtype, INPUTS, 1, 1});
        run_trial(&(struct trial){"fold 4 to 4", dtype, INPUTS, MOST_OUTPUTS, 1});
    }
    run_trial(&(struct trial){"fold 2 to 1", DTYPE_F32, 2, 1, 1});
    run_trial(&(struct trial){"fold 4 to 4, 200 tensors", DTYPE_F32, INPUTS, MOST_OUTPUTS, 200});
    run_trial(&(struct trial){"fold 4 to 1, 10,000 tensors", DTYPE_F32, INPUTS, 1, SMALL_TENSORS});
    run_trial(&(struct trial){"copy, 200 tensors", DTYPE_F32, 0, 1, 200});
    run_trial(&(struct trial){"copy, 10,000 tensors", DTYPE_F32, 0, 1, SMALL_TENSORS});
    queue->ops->free(queue);
    block_drop(block);
    device->ops->close(device);
    return EXIT_SUCCESS;
}
