#include "tests/support/lane_rig.h"

#include <time.h>

#include "common/io/clock.h"
#include "tests/support/fold_cases.h"
#include "tests/support/require.h"

enum { PAGE_BYTES = 4096, PATIENCE_MS = 60000, POLL_NS = 20000000 };

void rig_job_add(struct rig_job *job, enum dtype dtype, size_t elements) {
    Tensor *tensor = allocate(1, sizeof *tensor);
    tensor__init(tensor);
    tensor->kind = KIND__PARAM;
    tensor->dtype = dtype;
    tensor->n_shape = 1;
    tensor->shape = allocate(1, sizeof *tensor->shape);
    tensor->shape[0] = elements;
    size_t capacity = job->model.n_tensors;
    job->model.tensors = reserve(job->model.tensors, &capacity, capacity + 1, sizeof tensor);
    job->model.tensors[job->model.n_tensors++] = tensor;
}

void rig_job_release(struct rig_job *job) {
    for (size_t i = 0; i < job->model.n_tensors; i++) {
        free(job->model.tensors[i]->shape);
        free(job->model.tensors[i]);
    }
    free(job->model.tensors);
}

static void wake(void *rig) {
    sem_post(&((struct rig *)rig)->woken);
}

struct rig *rig_new(const struct rig_job *job, struct device *device, bool pooled) {
    struct error error;
    struct rig *rig = allocate(1, sizeof *rig);
    rig->job = job;
    rig->device = device;
    rig->layout = layout_new(&job->model, job->bucket_bytes);
    arena_map_init(&rig->map, &job->model, rig->layout, job->shares);
    size_t bytes = MAX(rig->map.tensor_bytes, PAGE_BYTES);
    rig->mirror = aligned_alloc(PAGE_BYTES, bytes);
    REQUIRE(rig->mirror);
    REQUIRE_OK(device->ops->pin(device, rig->mirror, bytes, &error), &error);
    REQUIRE_OK(rig->queue = device->ops->queue_new(device, &error), &error);
    REQUIRE_OK(rig->tensors = device->ops->allocate(device, bytes, pooled, &error), &error);
    rig->arena = (struct arena){&rig->map, allocate(rig->map.control_bytes, 1), rig->tensors->data};
    memset(arena_result_presence(&rig->arena), true, rig->layout->entry_count);
    sem_init(&rig->woken, 0, 0);
    const struct lane_setup setup = {device, &job->model,     rig->arena, rig->tensors,
                                     pooled, job->timeout_ms, wake,       rig};
    REQUIRE_OK(rig->lane = lane_new(&setup, &error), &error);
    return rig;
}

void rig_free(struct rig *rig) {
    REQUIRE(lane_free(rig->lane));
    sem_destroy(&rig->woken);
    free(rig->arena.control);
    block_drop(rig->tensors);
    rig->queue->ops->free(rig->queue);
    rig->device->ops->unpin(rig->device, rig->mirror);
    free(rig->mirror);
    arena_map_release(&rig->map);
    layout_free(rig->layout);
    free(rig);
}

void rig_begin(struct rig *rig, uint64_t group, uint32_t rank, uint32_t ranks) {
    const struct rig_job *job = rig->job;
    Host first = {.n_members = ranks - ranks / 2}, second = {.n_members = ranks / 2};
    const Plan hosts = {.n_hosts = 2, .hosts = (Host *[]){&first, &second}};
    struct deal *deal = deal_new(&hosts, job->shares);
    rig->hand = deal->workers[rank];
    const struct lane_plan plan = {
        .group = group,
        .rank = rank,
        .ranks = ranks,
        .hands = deal->workers,
        .bucketing = {.cap = job->bucket_bytes},
        .compress = job->compress,
        .any_order = job->any_order,
    };
    lane_begin(rig->lane, &plan);
    deal_free(deal);
}

static uint64_t seed_of(const struct rig_job *job, uint64_t step, uint32_t share, size_t tensor) {
    uint64_t seed = job->seed;
    return random_next(&seed) + (step << 40) + ((uint64_t)share << 24) + tensor;
}

static double weight_of(const struct rig_job *job, uint64_t step, uint32_t share) {
    static const double weights[] = {1, 1, 1, 0.3, 17};
    uint64_t random = seed_of(job, step, share, MAX_TENSORS);
    return job->any_order ? 1 : weights[random_below(&random, COUNT_OF(weights))];
}

double rig_divisor(const struct rig_job *job, uint64_t step) {
    double divisor = 0;
    for (uint32_t share = 0; share < job->shares; share++)
        divisor += weight_of(job, step, share);
    return divisor;
}

/* In every third step, all are. */
static bool is_used(uint64_t step, uint64_t *random) {
    return step % 3 == 0 || !one_in(random, 3);
}

/* False if the share did not use the tensor. */
static bool make_gradient(const struct rig_job *job, uint64_t step, uint32_t share, size_t tensor,
                          void *data) {
    uint64_t random = seed_of(job, step, share, tensor);
    enum dtype dtype = job->model.tensors[tensor]->dtype;
    size_t elements = tensor_elements(job->model.tensors[tensor]);
    if (!is_used(step, &random))
        return false;
    if (!job->any_order)
        fold_case_fill(data, elements, dtype, &random);
    for (size_t i = 0; job->any_order && i < elements; i++)
        reference_store(data, i, dtype, (double)random_below(&random, 4));
    return true;
}

/* Folds some shares of one tensor from their leaves. False, writing nothing, if none used it. */
static bool fold_shares(const struct rig_job *job, uint64_t step, struct subtree shares,
                        size_t tensor, struct fold_task task) {
    const Tensor *described = job->model.tensors[tensor];
    char *leaves = allocate(shares.count, tensor_bytes(described));
    struct fold_input inputs[MAX_SHARES];
    for (uint32_t i = 0; i < shares.count; i++) {
        uint32_t share = shares.first + i;
        char *leaf = leaves + i * tensor_bytes(described);
        if (make_gradient(job, step, share, tensor, leaf))
            inputs[task.input_count++] =
                (struct fold_input){leaf, described->dtype, share, weight_of(job, step, share)};
    }
    task.inputs = inputs;
    task.output_count = 1;
    task.elements = tensor_elements(described);
    task.compress = job->compress && described->dtype == DTYPE_F32;
    if (task.input_count)
        reference_fold(&task);
    free(leaves);
    return task.input_count;
}

static void compute_slot(struct rig *rig, uint64_t step, uint32_t slot, struct subtree shares) {
    const struct arena mirror = {&rig->map, rig->arena.control, rig->mirror};
    arena_notes(&mirror)->weights[slot] = weight_of(rig->job, step, shares.first);
    for (uint32_t i = 0; i < rig->layout->entry_count; i++) {
        const struct entry *entry = &rig->layout->entries[i];
        uint8_t *present = &arena_slot_presence(&mirror, slot)[i];
        if (shares.count == 1) {
            char *leaf = arena_slot(&mirror, slot) + layout_offset(rig->layout, i);
            *present = make_gradient(rig->job, step, shares.first, entry->tensor, leaf);
            continue;
        }
        struct span span = layout_span(rig->layout, entry->bucket, entry->start, 1);
        const struct fold_task sum = {.outputs = (void *[]){arena_sum(&mirror, slot, &span)},
                                      .output_dtype = dtype_wide(span.bucket->dtype),
                                      .divisor = 1};
        *present = fold_shares(rig->job, step, shares, entry->tensor, sum);
    }
}

static void move(struct rig *rig, void *to, const void *from, size_t bytes) {
    struct error error;
    rig->queue->ops->copy(rig->queue, to, from, bytes);
    REQUIRE_OK(rig->queue->ops->wait(rig->queue, &error), &error);
}

void rig_upload(struct rig *rig) {
    move(rig, rig->arena.tensors, rig->mirror, rig->map.tensor_bytes);
}

void rig_download(struct rig *rig, size_t bytes) {
    move(rig, rig->mirror, rig->arena.tensors, bytes);
}

/* As the reducer would. */
static void note_presence(struct rig *rig, uint64_t step) {
    for (uint32_t entry = 0; entry < rig->layout->entry_count; entry++) {
        bool present = false;
        for (uint32_t share = 0; share < rig->job->shares; share++)
            present |= is_used(step, &(uint64_t){seed_of(rig->job, step, share,
                                                         rig->layout->entries[entry].tensor)});
        arena_result_presence(&rig->arena)[entry] = present;
    }
}

void rig_compute(struct rig *rig, uint64_t step) {
    note_presence(rig, step);
    memset(rig->mirror, 0x5a, rig->map.tensor_bytes);
    /* The shares before the last lie merged, one sum for each bit of their count. */
    uint32_t slot = 0, done = 0;
    for (uint32_t count = MAX_SHARES; count && rig->hand.shares; count /= 2)
        if ((rig->hand.shares - 1) & count) {
            compute_slot(rig, step, slot++, (struct subtree){hand_share(&rig->hand, done), count});
            done += count;
        }
    if (rig->hand.shares)
        compute_slot(rig, step, slot, (struct subtree){hand_share(&rig->hand, done), 1});
    rig_upload(rig);
}

static bool holds_entry(const struct rig *rig, uint64_t step, uint32_t entry) {
    const struct rig_job *job = rig->job;
    size_t tensor = rig->layout->entries[entry].tensor;
    size_t bytes = tensor_bytes(job->model.tensors[tensor]);
    void *expected = allocate(bytes, 1);
    const struct fold_task mean = {.outputs = &expected,
                                   .output_dtype = job->model.tensors[tensor]->dtype,
                                   .divisor = rig_divisor(job, step)};
    bool held = !fold_shares(job, step, (struct subtree){0, job->shares}, tensor, mean) ||
                memcmp(expected, rig->mirror + layout_offset(rig->layout, entry), bytes) == 0;
    free(expected);
    return held;
}

bool rig_holds_result(struct rig *rig, uint64_t step) {
    char *slots = rig->mirror + rig->map.leaf_bytes;
    size_t slot_bytes = rig->map.tensor_bytes - rig->map.leaf_bytes;
    char *computed = memcpy(allocate(slot_bytes, 1), slots, slot_bytes);
    rig_download(rig, rig->map.tensor_bytes);
    bool held = memcmp(computed, slots, slot_bytes) == 0;
    free(computed);
    for (uint32_t entry = 0; held && entry < rig->layout->entry_count; entry++)
        held = holds_entry(rig, step, entry);
    return held;
}

struct lane_event rig_next_event(struct rig *rig) {
    struct lane_event event;
    for (uint64_t deadline_ms = clock_ms() + PATIENCE_MS; !lane_poll(rig->lane, &event);) {
        REQUIRE(clock_ms() < deadline_ms);
        uint64_t end_ns = clock_ns() + POLL_NS;
        const struct timespec end = {(time_t)(end_ns / 1000000000), (long)(end_ns % 1000000000)};
        sem_clockwait(&rig->woken, CLOCK_MONOTONIC, &end);
    }
    return event;
}

struct lane_event rig_expect(struct rig *rig, int kind) {
    struct lane_event event;
    do
        event = rig_next_event(rig);
    while (event.kind == LANE_QUIET && kind != LANE_QUIET);
    REQUIRE_OK((int)event.kind == kind, &event.error);
    return event;
}
