#include "common/device/cuda/batch.h"

#include <assert.h>
#include <string.h>

#include "common/base/basics.h"
#include "common/fold/tree.h"

#define JOB_BYTES(inputs, outputs)                                                                 \
    (sizeof(struct job) + (inputs) * sizeof(struct job_input) + (outputs) * sizeof(void *))

static_assert(JOB_BYTES(MAX_SHARES, MAX_WORKERS_PER_HOST + 1) + sizeof(struct directory_entry) <=
                  BATCH_BYTES,
              "the largest fold fits in a batch");

static enum job_kind kind_of(const struct fold_task *task) {
    if (task->output_dtype == DTYPE_F64)
        return JOB_FOLD_F64;
    bool mixed = task->output_dtype != DTYPE_F32;
    for (size_t i = 0; i < task->input_count; i++)
        mixed |= task->inputs[i].dtype != DTYPE_F32;
    return mixed ? JOB_FOLD_MIXED : JOB_FOLD_F32;
}

static size_t count_tiles(enum job_kind kind, size_t elements) {
    static const size_t narrowest_bytes[] = {
        [JOB_COPY] = 1, [JOB_FOLD_F32] = 4, [JOB_FOLD_F64] = 8, [JOB_FOLD_MIXED] = 2};
    return divide_up(elements * narrowest_bytes[kind], TILE_BYTES);
}

static bool is_aligned(const struct fold_task *task) {
    uintptr_t addresses = 0;
    for (size_t i = 0; i < task->input_count; i++)
        addresses |= (uintptr_t)task->inputs[i].data;
    for (size_t i = 0; i < task->output_count; i++)
        addresses |= (uintptr_t)task->outputs[i];
    return addresses % VECTOR_BYTES == 0;
}

/* Works out the tree's shape once here, rather than in every thread. A sum is added to the one
 * before it when they meet lower down than it meets the next input. */
static void describe_inputs(const struct fold_task *task, struct job_input *described) {
    int levels[MAX_TREE_DEPTH + 1]; /* at which each unfinished sum meets the one after it */
    size_t depth = 0;
    for (size_t i = 0; i < task->input_count; i++) {
        const struct fold_input *input = &task->inputs[i];
        int level = i + 1 < task->input_count ? tree_meeting_level(input->share, input[1].share)
                                              : MAX_TREE_DEPTH;
        uint8_t merges = 0;
        for (; depth && levels[depth - 1] < level; depth--)
            merges++;
        assert(depth < MAX_TREE_DEPTH);
        levels[depth++] = level;
        described[i] = (struct job_input){input->data, input->weight, input->dtype, merges};
    }
}

static bool add_job(struct batch *batch, enum job_kind kind, const struct fold_task *task) {
    struct batch_shape *shape = &batch->shape;
    size_t end = shape->directory_offset + JOB_BYTES(task->input_count, task->output_count);
    size_t tile_count = shape->tile_count + count_tiles(kind, task->elements);
    if (end + (shape->job_count + 1) * sizeof(struct directory_entry) > BATCH_BYTES ||
        tile_count > INT32_MAX)
        return false;

    struct job *job = (struct job *)(batch->bytes + shape->directory_offset);
    *job = (struct job){
        .elements = task->elements,
        .divisor = task->divisor,
        .input_count = (uint16_t)task->input_count,
        .output_count = (uint16_t)task->output_count,
        .kind = kind,
        .output_dtype = task->output_dtype,
        .compress = task->compress,
        .aligned = is_aligned(task),
    };
    struct job_input *inputs = (struct job_input *)(job + 1);
    describe_inputs(task, inputs);
    memcpy(inputs + task->input_count, task->outputs, task->output_count * sizeof(void *));

    batch->directory[shape->job_count++] =
        (struct directory_entry){shape->tile_count, shape->directory_offset};
    shape->tile_count = (uint32_t)tile_count;
    shape->directory_offset = (uint32_t)end;
    return true;
}

bool batch_add_fold(struct batch *batch, const struct fold_task *task) {
    return add_job(batch, kind_of(task), task);
}

bool batch_add_copy(struct batch *batch, void *to, const void *from, size_t bytes) {
    const struct fold_task task = {
        .elements = bytes,
        .inputs = &(struct fold_input){.data = from},
        .input_count = 1,
        .outputs = &to,
        .output_count = 1,
    };
    return add_job(batch, JOB_COPY, &task);
}

cudaError_t batch_launch(struct batch *batch, cudaStream_t stream) {
    struct batch_shape shape = batch->shape;
    batch->shape = (struct batch_shape){0};
    memcpy(batch->bytes + shape.directory_offset, batch->directory,
           shape.job_count * sizeof *batch->directory);
    return kernel_launch(shape, batch->bytes, stream);
}
