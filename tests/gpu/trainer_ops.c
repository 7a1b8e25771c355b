/* The trainer's CUDA backend against its CPU backend. Exits 0 on a pass, and 77 with no GPU. */
#include <dlfcn.h>
#include <math.h>
#include <stdlib.h>

#include "tests/support/random.h"
#include "tests/support/trainer_rig.h"

/* With this seed no ReLU is so near its kink that rounding could switch it on one device only. */
enum { SEED = 8, STEPS = 20, EXIT_SKIPPED = 77 };

/* Of a tensor's largest value. Sums in another order stay well within it; TF32 would not. */
static const double TOLERANCE = 1e-4;

static const struct architecture ARCHITECTURES[] = {
    {.layer_count = 3, .widths = {784, 128, 128, 10}, .max_rows = 129},
    {.layer_count = 4, .widths = {37, 67, 5, 33, 3}, .max_rows = 290},
    {.layer_count = 1, .widths = {64, 10}, .max_rows = 65},
};

static struct backend *cpu, *cuda;
static int failures;

static void expect(bool holds, const char *what) {
    printf("  %s: %s\n", holds ? "ok" : "FAILED", what);
    failures += !holds;
}

static bool has_gpu(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (!driver)
        return false;
    int (*initialize)(unsigned) = dlsym(driver, "cuInit");
    int (*count_devices)(int *) = dlsym(driver, "cuDeviceGetCount");
    int count;
    return initialize(0) == 0 && count_devices(&count) == 0 && count > 0;
}

static bool near(const char *name, const float *expected, const struct rig *rig, const void *data,
                 size_t count) {
    float *actual = rig_read(rig, data, count * sizeof(float));
    double largest = 0;
    for (size_t i = 0; i < count; i++)
        largest = fmax(largest, fabsf(expected[i]));
    size_t i = 0;
    while (i < count && fabsf(actual[i] - expected[i]) <= TOLERANCE * largest)
        i++;
    if (i < count)
        printf("  %s[%zu] is %.9g, not %.9g\n", name, i, actual[i], expected[i]);
    free(actual);
    return i == count;
}

static bool gradients_near(const struct rig *host, const struct rig *device) {
    bool all = true;
    for (size_t i = 0; i < host->parameter_count; i++) {
        const struct parameter *parameter = host->parameters[i];
        all &= near(parameter->value.name, parameter->gradient, device,
                    device->parameters[i]->gradient, parameter->value.count);
    }
    return all;
}

static bool tensors_near(const struct rig *host, const struct rig *device) {
    bool all = true;
    for (size_t i = 0; i < host->tensor_count; i++) {
        const struct tensor *tensor = host->tensors[i];
        const void *data = device->tensors[i]->view.data;
        if (tensor->view.dtype == REKNIT_F32) {
            all &= near(tensor->name, tensor->view.data, device, data, tensor->count);
            continue;
        }
        int64_t *count = rig_read(device, data, sizeof *count);
        all &= *count == *(int64_t *)tensor->view.data;
        free(count);
    }
    return all;
}

static bool scores_near(struct score one, struct score other) {
    return fabs(one.loss - other.loss) <= TOLERANCE * one.loss &&
           fabs(one.accuracy - other.accuracy) < 1.5 / RIG_EXAMPLES;
}

static void compare_passes(const struct architecture *architecture) {
    struct rig *host = rig_new(cpu, architecture, SEED, 0);
    struct rig *device = rig_new(cuda, architecture, SEED, 0);
    expect(rig_tensors_equal(host, device), "initial tensors have the CPU's bits");
    const size_t sizes[] = {architecture->max_rows, 1, 13, 64};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        printf("  %zu rows\n", sizes[i]);
        struct score expected = rig_pass(host, i, sizes[i], 0.2F, i);
        expect(scores_near(expected, rig_pass(device, i, sizes[i], 0.2F, i)), "the loss is near");
        expect(gradients_near(host, device), "gradients are near");
        expect(tensors_near(host, device), "running statistics are near");
    }
    expect(scores_near(rig_evaluate(host), rig_evaluate(device)), "evaluation is near");
    rig_free(host);
    rig_free(device);
}

/* Each element keeps its scale from step to step, and the scales run from denormal to large. */
static void give_gradients(struct rig *host, struct rig *device, uint64_t *random) {
    for (size_t i = 0; i < host->parameter_count; i++) {
        const struct parameter *parameter = host->parameters[i];
        for (size_t j = 0; j < parameter->value.count; j++)
            parameter->gradient[j] =
                ldexpf((float)random_below(random, 2001) - 1000, (int)(j % 160) - 150);
        cuda->copy(cuda, device->parameters[i]->gradient, parameter->gradient,
                   rig_tensor_bytes(&parameter->value));
    }
}

static void compare_adam(const struct architecture *architecture) {
    struct rig *host = rig_new(cpu, architecture, SEED, 0);
    struct rig *device = rig_new(cuda, architecture, SEED, 0);
    uint64_t random = SEED;
    for (uint64_t step = 1; step <= STEPS; step++) {
        give_gradients(host, device, &random);
        rig_update(host, 0.01, step);
        rig_update(device, 0.01, step);
    }
    expect(rig_tensors_equal(host, device), "Adam gives the CPU's bits");
    rig_update(device, 0.01, STEPS + 1);
    expect(!rig_tensors_equal(host, device), "one more update is noticed");
    rig_free(host);
    rig_free(device);
}

/* The second run has slots that are aligned no better than reknit_slot promises. */
static void compare_runs(const struct architecture *architecture) {
    struct rig *runs[] = {rig_new(cuda, architecture, SEED, 0),
                          rig_new(cuda, architecture, SEED, 64)};
    for (size_t run = 0; run < 2; run++)
        for (uint64_t step = 1; step <= STEPS; step++) {
            rig_pass(runs[run], step % 10, architecture->max_rows - 3 * (step - 1), 0.2F, step);
            rig_update(runs[run], 0.01, step);
            if (run == 1)
                rig_evaluate(runs[run]);
        }
    expect(rig_tensors_equal(runs[0], runs[1]) && rig_gradients_equal(runs[0], runs[1]),
           "two runs give the same bits");
    rig_free(runs[0]);
    rig_free(runs[1]);
}

int main(void) {
    if (!has_gpu()) {
        puts("skipped: no GPU");
        return EXIT_SKIPPED;
    }
    struct problem problem;
    cpu = backend_open_cpu(1, &problem);
    cuda = cpu ? backend_open_cuda("../../lib", 0, &problem) : NULL;
    if (!cuda) {
        puts(problem.text);
        return EXIT_FAILURE;
    }
    puts(cuda->description);
    for (size_t i = 0; i < sizeof ARCHITECTURES / sizeof *ARCHITECTURES; i++) {
        printf("%zu layers over %zu features\n", ARCHITECTURES[i].layer_count,
               ARCHITECTURES[i].widths[0]);
        compare_passes(&ARCHITECTURES[i]);
        compare_adam(&ARCHITECTURES[i]);
        compare_runs(&ARCHITECTURES[i]);
    }
    cuda->close(cuda);
    cpu->close(cpu);
    printf("%d failures\n", failures);
    return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}
