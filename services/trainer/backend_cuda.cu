/* The operations on cuBLAS and a few kernels. Every sum has a fixed order and there are no atomics,
 * so the bits repeat. All work goes to one stream, and only that stream is ever waited for: waiting
 * for the device would include collectives that are themselves waiting for this worker. */
#include <cublas_v2.h>
#include <cuda_runtime.h>
#include <stdlib.h>
#include <string.h>

#include "services/trainer/backend.h"
#include "services/trainer/formulas.h"

namespace {

constexpr unsigned BLOCK_THREADS = 256;
/* A column kernel's block takes BLOCK_COLUMNS columns, and deals their rows to ROW_LANES threads.
 */
constexpr unsigned BLOCK_COLUMNS = 32, ROW_LANES = 16;
/* What cuBLAS recommends for Hopper, which is the most of any generation. */
constexpr size_t WORKSPACE_BYTES = size_t{32} << 20;

__device__ size_t thread_index() {
    return size_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

/* Adds up a column's lanes, and gives the sum to each. The whole block must call it. */
__device__ float sum_lanes(float part) {
    __shared__ float parts[ROW_LANES][BLOCK_COLUMNS];
    parts[threadIdx.y][threadIdx.x] = part;
    __syncthreads();
    float sum = 0;
    for (unsigned lane = 0; lane < ROW_LANES; lane++)
        sum += parts[lane][threadIdx.x];
    __syncthreads();
    return sum;
}

/* A thread's elements of a matrix. A thread beyond the last column has none, but stays for the
 * sums. */
struct column_walk {
    size_t column, first, end, stride;
    bool leads; /* it writes its column's results */

    __device__ column_walk(size_t rows, size_t width)
        : column(thread_index()), first(threadIdx.y * width + column),
          end(column < width ? rows * width : 0), stride(ROW_LANES * width),
          leads(column < width && threadIdx.y == 0) {}

    __device__ float sum(const float *matrix) const {
        float part = 0;
        for (size_t at = first; at < end; at += stride)
            part += matrix[at];
        return sum_lanes(part);
    }
};

__global__ void widen_kernel(float *values, const uint8_t *bytes, size_t count) {
    if (size_t i = thread_index(); i < count)
        values[i] = widen_byte(bytes[i]);
}

__global__ void sum_rows_kernel(float *sums, const float *matrix, size_t rows, size_t width) {
    const column_walk walk(rows, width);
    float sum = walk.sum(matrix);
    if (walk.leads)
        sums[walk.column] = sum;
}

__global__ void measure_statistics_kernel(activation op) {
    const column_walk walk(op.rows, op.width);
    float mean = walk.sum(op.values) / (float)op.rows, squares = 0;
    for (size_t at = walk.first; at < walk.end; at += walk.stride) {
        float distance = op.values[at] - mean;
        squares += distance * distance;
    }
    squares = sum_lanes(squares);
    if (!walk.leads)
        return;
    track_statistics(&op, walk.column, mean, squares);
    op.mean[walk.column] = mean;
    op.inverse_deviation[walk.column] = inverse_deviation_of(squares / (float)op.rows);
    if (walk.column == 0)
        ++*op.batches_tracked;
}

__global__ void recall_statistics_kernel(activation op) {
    if (size_t column = thread_index(); column < op.width)
        recall_column(&op, column);
}

__global__ void activate_kernel(activation op) {
    if (size_t at = thread_index(); at < op.rows * op.width)
        activate_element(&op, at, at % op.width);
}

__global__ void activate_backward_kernel(activation op, activation_gradients gradients) {
    const column_walk walk(op.rows, op.width);
    float weight_gradient = 0, bias_gradient = 0;
    for (size_t at = walk.first; at < walk.end; at += walk.stride) {
        float gradient = relu_dropout_backward(gradients.values[at], op.output[at], op.dropout);
        gradients.values[at] = gradient;
        weight_gradient += gradient * op.values[at];
        bias_gradient += gradient;
    }
    weight_gradient = sum_lanes(weight_gradient);
    bias_gradient = sum_lanes(bias_gradient);
    if (walk.leads) {
        gradients.weight[walk.column] = weight_gradient;
        gradients.bias[walk.column] = bias_gradient;
    }
    for (size_t at = walk.first; at < walk.end; at += walk.stride)
        gradients.values[at] = norm_backward(&op, at, walk.column, gradients.values[at],
                                             weight_gradient, bias_gradient);
}

__global__ void classify_kernel(classification op) {
    if (size_t row = thread_index(); row < op.rows)
        classify_row(&op, row);
}

__global__ void adam_kernel(adam_update op) {
    if (size_t i = thread_index(); i < op.count)
        adam_element(&op, i);
}

struct gpu : backend {
    int device;
    cublasHandle_t cublas;
    void *workspace;
    const char *failure; /* the first; operations carry on, and `finish` reports it */

    cudaStream_t queue() const {
        return static_cast<cudaStream_t>(stream);
    }

    bool check(cudaError_t status) {
        if (status != cudaSuccess && !failure)
            failure = cudaGetErrorString(status);
        return !failure;
    }

    bool check(cublasStatus_t status) {
        if (status != CUBLAS_STATUS_SUCCESS && !failure)
            failure = cublasGetStatusString(status);
        return !failure;
    }

    template <typename... Arguments>
    void launch(void (*kernel)(Arguments...), dim3 block, size_t count, Arguments... arguments) {
        unsigned blocks = (count + block.x - 1) / block.x;
        kernel<<<blocks, block, 0, queue()>>>(arguments...);
        check(cudaGetLastError());
    }
};

constexpr dim3 BY_ELEMENT(BLOCK_THREADS), BY_COLUMN(BLOCK_COLUMNS, ROW_LANES);

gpu *gpu_of(backend *base) {
    return static_cast<gpu *>(base);
}

/* Kernels reach pinned memory directly, at the host's address for it. */
void *allocate(backend *base, memory kind, size_t bytes) {
    gpu *self = gpu_of(base);
    void *block;
    if (kind == MEMORY_SHARED)
        return self->check(cudaMallocHost(&block, bytes)) ? memset(block, 0, bytes) : nullptr;
    if (!self->check(cudaMalloc(&block, bytes)))
        return nullptr;
    self->check(cudaMemsetAsync(block, 0, bytes, self->queue()));
    return block;
}

void release(backend *, memory kind, void *block) {
    if (kind == MEMORY_SHARED)
        cudaFreeHost(block);
    else
        cudaFree(block);
}

void copy(backend *base, void *to, const void *from, size_t bytes) {
    gpu *self = gpu_of(base);
    self->check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, self->queue()));
    self->check(cudaStreamSynchronize(self->queue()));
}

void widen(backend *base, float *values, const uint8_t *bytes, size_t count) {
    gpu_of(base)->launch(widen_kernel, BY_ELEMENT, count, values, bytes, count);
}

/* cuBLAS is column-major, so it sees every matrix transposed: result' = right' x left'. */
void multiply(backend *base, const product *op) {
    gpu *self = gpu_of(base);
    const float one = 1, zero = 0;
    self->check(cublasSgemm(self->cublas, op->right_transposed ? CUBLAS_OP_T : CUBLAS_OP_N,
                            op->left_transposed ? CUBLAS_OP_T : CUBLAS_OP_N, op->columns, op->rows,
                            op->depth, &one, op->right, right_stride(op), op->left, left_stride(op),
                            &zero, op->result, op->columns));
}

void activate(backend *base, const activation *op) {
    gpu *self = gpu_of(base);
    if (op->training)
        self->launch(measure_statistics_kernel, BY_COLUMN, op->width, *op);
    else
        self->launch(recall_statistics_kernel, BY_ELEMENT, op->width, *op);
    self->launch(activate_kernel, BY_ELEMENT, op->rows * op->width, *op);
}

void activate_backward(backend *base, const activation *op, const activation_gradients *gradients) {
    gpu_of(base)->launch(activate_backward_kernel, BY_COLUMN, op->width, *op, *gradients);
}

void classify(backend *base, const classification *op) {
    gpu_of(base)->launch(classify_kernel, BY_ELEMENT, op->rows, *op);
}

void sum_rows(backend *base, float *sums, const float *matrix, size_t rows, size_t width) {
    gpu_of(base)->launch(sum_rows_kernel, BY_COLUMN, width, sums, matrix, rows, width);
}

void adam(backend *base, const adam_update *op) {
    gpu_of(base)->launch(adam_kernel, BY_ELEMENT, op->count, *op);
}

bool finish(backend *base, problem *outcome) {
    gpu *self = gpu_of(base);
    return self->check(cudaStreamSynchronize(self->queue())) ||
           give_up(outcome, "CUDA device %d failed: %s", self->device, self->failure);
}

void close_backend(backend *base) {
    gpu *self = gpu_of(base);
    if (self->cublas)
        cublasDestroy(self->cublas);
    if (self->workspace)
        cudaFree(self->workspace);
    if (self->stream)
        cudaStreamDestroy(self->queue());
    free(self);
}

/* Pedantic maths rules out TF32 and emulation, whatever the environment asks for. Setting the
 * stream forgets the workspace, so it comes first. */
bool start(gpu *self) {
    cudaStream_t stream;
    if (!self->check(cudaSetDevice(self->device)) ||
        !self->check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking)))
        return false;
    self->stream = stream;
    return self->check(cudaMalloc(&self->workspace, WORKSPACE_BYTES)) &&
           self->check(cublasCreate(&self->cublas)) &&
           self->check(cublasSetMathMode(self->cublas, CUBLAS_PEDANTIC_MATH)) &&
           self->check(cublasSetStream(self->cublas, stream)) &&
           self->check(cublasSetWorkspace(self->cublas, self->workspace, WORKSPACE_BYTES));
}

/* cuBLAS repeats its bits for one version, architecture and number of multiprocessors. */
bool describe(gpu *self) {
    cudaDeviceProp properties;
    int version;
    if (!self->check(cudaGetDeviceProperties(&properties, self->device)) ||
        !self->check(cublasGetVersion(self->cublas, &version)))
        return false;
    snprintf(self->description, sizeof self->description,
             "cuBLAS %d on %.128s with %d multiprocessors", version, properties.name,
             properties.multiProcessorCount);
    return true;
}

} // namespace

extern "C" __attribute__((visibility("default"))) cuda_module_open reknit_trainer_open_cuda;

bool reknit_trainer_open_cuda(backend **result, int device, problem *outcome) {
    gpu *self = static_cast<gpu *>(calloc(1, sizeof(gpu)));
    if (!self)
        return give_up(outcome, "too little memory to start");
    self->device = device;
    if (!start(self) || !describe(self)) {
        const char *failure = self->failure;
        close_backend(self);
        return give_up(outcome, "cannot use CUDA device %d: %s", device, failure);
    }
    self->allocate = allocate;
    self->release = release;
    self->copy = copy;
    self->widen = widen;
    self->multiply = multiply;
    self->activate = activate;
    self->activate_backward = activate_backward;
    self->classify = classify;
    self->sum_rows = sum_rows;
    self->adam = adam;
    self->finish = finish;
    self->close = close_backend;
    *result = self;
    return true;
}
