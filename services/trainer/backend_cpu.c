/* The operations on OpenBLAS and plain loops. Vectors run along a row and sums run down a column,
 * so the width of the vectors cannot change the bits. */
#include <cblas.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "services/trainer/backend.h"
#include "services/trainer/formulas.h"
#include "services/trainer/pages.h"

/* Clones are chosen while the program loads, which is before ThreadSanitizer can run them. */
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define VECTORIZED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORIZED
#endif

#define UNUSED __attribute__((unused))

enum { ALIGNMENT = 64, OPENBLAS_SCRATCH_BYTES = 129 << 20 };

/* OpenBLAS maps its scratch memory at the first product, and tries for ever if it cannot. */
static bool openblas_has_room(void) {
    void *probe = mmap(NULL, OPENBLAS_SCRATCH_BYTES, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return probe != MAP_FAILED && munmap(probe, OPENBLAS_SCRATCH_BYTES) == 0;
}

static void *allocate(UNUSED struct backend *backend, UNUSED enum memory kind, size_t bytes) {
    void *memory;
    if (posix_memalign(&memory, ALIGNMENT, bytes) != 0)
        return NULL;
    prefer_huge_pages(memory, bytes);
    if (openblas_has_room())
        return memset(memory, 0, bytes);
    free(memory);
    return NULL;
}

static void release(UNUSED struct backend *backend, UNUSED enum memory kind, void *memory) {
    free(memory);
}

static void copy(UNUSED struct backend *backend, void *to, const void *from, size_t bytes) {
    memcpy(to, from, bytes);
}

VECTORIZED static void widen(UNUSED struct backend *backend, float *values, const uint8_t *bytes,
                             size_t count) {
#pragma omp simd
    for (size_t i = 0; i < count; i++)
        values[i] = widen_byte(bytes[i]);
}

static void multiply(UNUSED struct backend *backend, const struct product *op) {
    /* With a beta of 0, OpenBLAS would clear the result itself, several times more slowly. */
    memset(op->result, 0, (size_t)op->rows * op->columns * sizeof(float));
    cblas_sgemm(CblasRowMajor, op->left_transposed ? CblasTrans : CblasNoTrans,
                op->right_transposed ? CblasTrans : CblasNoTrans, op->rows, op->columns, op->depth,
                1, op->left, left_stride(op), op->right, right_stride(op), 1, op->result,
                op->columns);
}

VECTORIZED static void sum_rows(UNUSED struct backend *backend, float *sums, const float *matrix,
                                size_t rows, size_t width) {
    memset(sums, 0, width * sizeof *sums);
    for (size_t row = 0; row < rows; row++)
#pragma omp simd
        for (size_t i = 0; i < width; i++)
            sums[i] += matrix[row * width + i];
}

VECTORIZED static void measure_statistics(struct backend *backend, struct activation op) {
    sum_rows(backend, op.mean, op.values, op.rows, op.width);
    float *squares = op.inverse_deviation;
    for (size_t i = 0; i < op.width; i++) {
        op.mean[i] /= (float)op.rows;
        squares[i] = 0;
    }
    for (size_t row = 0; row < op.rows; row++)
#pragma omp simd
        for (size_t i = 0; i < op.width; i++) {
            float distance = op.values[row * op.width + i] - op.mean[i];
            squares[i] += distance * distance;
        }
    for (size_t i = 0; i < op.width; i++) {
        track_statistics(&op, i, op.mean[i], squares[i]);
        op.inverse_deviation[i] = inverse_deviation_of(squares[i] / (float)op.rows);
    }
    ++*op.batches_tracked;
}

/* Operations copy their arguments, so that the compiler can see that no store changes them. */
VECTORIZED static void activate(struct backend *backend, const struct activation *arguments) {
    const struct activation op = *arguments;
    if (op.training)
        measure_statistics(backend, op);
    else
        for (size_t i = 0; i < op.width; i++)
            recall_column(&op, i);
    for (size_t row = 0; row < op.rows; row++)
#pragma omp simd
        for (size_t i = 0; i < op.width; i++)
            activate_element(&op, row * op.width + i, i);
}

VECTORIZED static void activate_backward(UNUSED struct backend *backend,
                                         const struct activation *arguments,
                                         const struct activation_gradients *results) {
    const struct activation op = *arguments;
    const struct activation_gradients gradients = *results;
    memset(gradients.weight, 0, op.width * sizeof(float));
    memset(gradients.bias, 0, op.width * sizeof(float));
    for (size_t row = 0; row < op.rows; row++)
#pragma omp simd
        for (size_t i = 0; i < op.width; i++) {
            size_t at = row * op.width + i;
            float gradient = relu_dropout_backward(gradients.values[at], op.output[at], op.dropout);
            gradients.values[at] = gradient;
            gradients.weight[i] += gradient * op.values[at];
            gradients.bias[i] += gradient;
        }
    for (size_t row = 0; row < op.rows; row++)
#pragma omp simd
        for (size_t i = 0; i < op.width; i++) {
            size_t at = row * op.width + i;
            gradients.values[at] = norm_backward(&op, at, i, gradients.values[at],
                                                 gradients.weight[i], gradients.bias[i]);
        }
}

static void classify(UNUSED struct backend *backend, const struct classification *op) {
    for (size_t row = 0; row < op->rows; row++)
        classify_row(op, row);
}

VECTORIZED static void adam(UNUSED struct backend *backend, const struct adam_update *arguments) {
    const struct adam_update op = *arguments;
#pragma omp simd
    for (size_t i = 0; i < op.count; i++)
        adam_element(&op, i);
}

static bool finish(UNUSED struct backend *backend, UNUSED struct problem *problem) {
    return true;
}

static void close_backend(struct backend *backend) {
    free(backend);
}

struct backend *backend_open_cpu(int threads, struct problem *problem) {
    struct backend *backend = malloc(sizeof *backend);
    if (!backend) {
        (void)give_up(problem, "too little memory to start");
        return NULL;
    }
    *backend = (struct backend){
        .allocate = allocate,
        .release = release,
        .copy = copy,
        .widen = widen,
        .multiply = multiply,
        .activate = activate,
        .activate_backward = activate_backward,
        .classify = classify,
        .sum_rows = sum_rows,
        .adam = adam,
        .finish = finish,
        .close = close_backend,
    };
    openblas_set_num_threads(threads);
    /* The configuration names the version, and the kernels that were chosen for this CPU. */
    snprintf(backend->description, sizeof backend->description, "%s, %d threads",
             openblas_get_config(), openblas_get_num_threads());
    return backend;
}
