/* The arithmetic is that of common/fold/fold.h, bit for bit, given the flags in make/cuda.mk. */
#include "common/device/cuda/kernel.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/base/basics.h"
#include "common/base/dtype.h"

#define INLINE __device__ __forceinline__

namespace {

/* Inputs whose loads are in flight together. Memory is only kept busy by several. */
constexpr int GROUP = 4;
/* On each multiprocessor. It caps the registers: with 3, 16-bit folds are a fifth slower. */
constexpr int RESIDENT_TILES = 4;

INLINE const job_input *inputs_of(const job &work) {
    return reinterpret_cast<const job_input *>(&work + 1);
}

INLINE char *const *outputs_of(const job &work) {
    return reinterpret_cast<char *const *>(inputs_of(work) + work.input_count);
}

/* What one thread holds of one node. Before `widen` and after `narrow`, 16-bit values lie packed at
 * its start. */
template <typename Real, int N> struct values { Real real[N]; };

/* A lone element may lie at any address; more than one are whole, aligned vectors. */
template <int BYTES, typename Real> INLINE void load(Real *to, const char *from) {
    if constexpr (BYTES < VECTOR_BYTES) {
        Real lone = 0;
        memcpy(&lone, from, BYTES);
        *to = lone;
    }
    for (int i = 0; i < BYTES / VECTOR_BYTES; i++) {
        uint4 vector = reinterpret_cast<const uint4 *>(from)[i];
        memcpy(to + i * VECTOR_BYTES / sizeof(Real), &vector, VECTOR_BYTES);
    }
}

template <int BYTES, typename Real> INLINE void store(char *to, const Real *from) {
    if constexpr (BYTES < VECTOR_BYTES)
        memcpy(to, from, BYTES);
    for (int i = 0; i < BYTES / VECTOR_BYTES; i++) {
        uint4 vector;
        memcpy(&vector, from + i * VECTOR_BYTES / sizeof(Real), VECTOR_BYTES);
        reinterpret_cast<uint4 *>(to)[i] = vector;
    }
}

template <int DTYPE, int N> INLINE values<float, N> widen(const values<float, N> &packed) {
    values<float, N> wide;
    for (int i = 0; i < N; i++) {
        uint16_t bits = __float_as_uint(packed.real[i / 2]) >> i % 2 * 16;
        wide.real[i] = DTYPE == DTYPE_F16 ? __half2float(__ushort_as_half(bits))
                                          : __uint_as_float(uint32_t{bits} << 16);
    }
    return wide;
}

template <typename Pair> INLINE float pack(Pair pair, uint32_t plain_nans) {
    uint32_t bits, numbers = __heq2_mask(pair, pair);
    memcpy(&bits, &pair, sizeof bits);
    return __uint_as_float((bits & numbers) | (plain_nans & ~numbers));
}

template <int DTYPE, int N> INLINE values<float, N> narrow(const values<float, N> &wide) {
    values<float, N> packed = {};
    for (int i = 0; i < N; i += 2) {
        float low = wide.real[i], high = wide.real[(i + 1) % N];
        packed.real[i / 2] = DTYPE == DTYPE_F16
                                 ? pack(__floats2half2_rn(low, high), 0x7e007e00)
                                 : pack(__floats2bfloat162_rn(low, high), 0x7fc07fc0);
    }
    return packed;
}

INLINE float plain_nan(float value) {
    return isnan(value) ? __uint_as_float(0x7fc00000) : value;
}

INLINE double plain_nan(double value) {
    return isnan(value) ? __longlong_as_double(0x7ff8000000000000) : value;
}

/* Folds N neighbouring elements of a job. */
template <typename Real, int N, bool MIXED> struct folder {
    using node = values<Real, N>;

    const job &work;
    size_t element;
    bool has_next; /* this thread will go on to the elements one round further */

    static INLINE bool is_narrow(int dtype) {
        return MIXED && dtype != DTYPE_F32;
    }

    INLINE void compress(node &value) const {
        if constexpr (sizeof(Real) == sizeof(float))
            if (work.compress)
                for (Real &real : value.real)
                    real = __bfloat162float(__float2bfloat16_rn(real));
    }

    /* The prefetch keeps memory busy during the arithmetic, and takes no registers. */
    template <int ELEMENT_BYTES> INLINE void read(node &value, const char *data) const {
        const char *from = data + element * ELEMENT_BYTES;
        load<N * ELEMENT_BYTES>(value.real, from);
        if (has_next)
            asm volatile("prefetch.L2 [%0];" : : "l"(from + TILE_THREADS * N * ELEMENT_BYTES));
    }

    INLINE void fetch(node &value, const job_input &input) const {
        if (is_narrow(input.dtype))
            read<sizeof(uint16_t)>(value, input.data);
        else
            read<sizeof(Real)>(value, input.data);
    }

    INLINE void weigh(node &value, const job_input &input) const {
        if constexpr (MIXED)
            if (is_narrow(input.dtype))
                value =
                    input.dtype == DTYPE_F16 ? widen<DTYPE_F16>(value) : widen<DTYPE_BF16>(value);
        Real weight = static_cast<Real>(input.weight);
        for (Real &real : value.real)
            real *= weight;
        compress(value);
    }

    INLINE void add(node &right, const node &left) const {
        for (int i = 0; i < N; i++)
            right.real[i] += left.real[i];
        compress(right);
    }

    /* Adds up to GROUP more inputs. Unfinished sums form a stack, whose top stays in registers,
     * each sum in the place of its last input: registers cannot be indexed by a variable. Only what
     * a group leaves unfinished goes to `spilled`, which is memory. */
    INLINE void add_group(int first, node *spilled, int &depth, node &total) const {
        const job_input *inputs = inputs_of(work) + first;
        int remaining = work.input_count - first;
        node sums[GROUP] = {};
        bool unfinished[GROUP] = {};
#pragma unroll
        for (int i = 0; i < GROUP; i++)
            if (i < remaining)
                fetch(sums[i], inputs[i]);
#pragma unroll
        for (int i = 0; i < GROUP; i++) {
            weigh(sums[i], inputs[i]);
            int merges = inputs[i].merges;
#pragma unroll
            for (int left = i - 1; left >= 0; left--)
                if (merges && unfinished[left]) {
                    add(sums[i], sums[left]);
                    unfinished[left] = false;
                    merges--;
                }
#pragma unroll 1
            for (; merges; merges--)
                add(sums[i], spilled[--depth]);
            if (i + 1 == remaining) {
                total = sums[i];
                return;
            }
            unfinished[i] = true;
        }
#pragma unroll
        for (int i = 0; i < GROUP; i++)
            if (unfinished[i])
                spilled[depth++] = sums[i];
    }

    template <int ELEMENT_BYTES> INLINE void write(const node &value) const {
        char *const *outputs = outputs_of(work);
#pragma unroll 1
        for (int i = 0; i < work.output_count; i++)
            store<N * ELEMENT_BYTES>(outputs[i] + element * ELEMENT_BYTES, value.real);
    }

    INLINE void finish(node &total) const {
        Real divisor = static_cast<Real>(work.divisor);
        if (divisor != 1)
            for (Real &real : total.real)
                real /= divisor;
        compress(total);
        if constexpr (MIXED)
            if (is_narrow(work.output_dtype))
                return write<sizeof(uint16_t)>(work.output_dtype == DTYPE_F16
                                                   ? narrow<DTYPE_F16>(total)
                                                   : narrow<DTYPE_BF16>(total));
        for (Real &real : total.real)
            real = plain_nan(real);
        write<sizeof(Real)>(total);
    }

    INLINE void run() const {
        node spilled[MAX_TREE_DEPTH], total;
        int depth = 0;
        for (Real &real : total.real)
            real = -0.0;
#pragma unroll 1
        for (int first = 0; first < work.input_count; first += GROUP)
            add_group(first, spilled, depth, total);
        finish(total);
    }
};

template <typename Real, bool MIXED> INLINE void fold_tile(const job &work, size_t tile) {
    constexpr int NARROWEST_BYTES = MIXED ? sizeof(uint16_t) : sizeof(Real);
    constexpr int N = VECTOR_BYTES / NARROWEST_BYTES;
    constexpr size_t TILE_ELEMENTS = TILE_BYTES / NARROWEST_BYTES;
    size_t first = tile * TILE_ELEMENTS;
    uint32_t count = min(TILE_ELEMENTS, work.elements - first);
    uint32_t in_vectors = work.aligned ? count / N * N : 0;
#pragma unroll 1
    for (uint32_t i = threadIdx.x * N; i < in_vectors; i += TILE_THREADS * N)
        folder<Real, N, MIXED>{work, first + i, i + TILE_THREADS * N < in_vectors}.run();
#pragma unroll 1
    for (uint32_t i = in_vectors + threadIdx.x; i < count; i += TILE_THREADS)
        folder<Real, 1, MIXED>{work, first + i, false}.run();
}

INLINE void copy_tile(const job &work, size_t tile) {
    constexpr int ROUNDS = TILE_BYTES / VECTOR_BYTES / TILE_THREADS;
    size_t first = tile * TILE_BYTES;
    const char *from = inputs_of(work)->data + first;
    char *to = *outputs_of(work) + first;
    uint32_t bytes = min(size_t{TILE_BYTES}, work.elements - first);
    uint32_t vector_count = work.aligned ? bytes / VECTOR_BYTES : 0;
    uint4 held[ROUNDS];
    for (uint32_t round = 0, i = threadIdx.x; round < ROUNDS; round++, i += TILE_THREADS)
        if (i < vector_count)
            held[round] = reinterpret_cast<const uint4 *>(from)[i];
    for (uint32_t round = 0, i = threadIdx.x; round < ROUNDS; round++, i += TILE_THREADS)
        if (i < vector_count)
            reinterpret_cast<uint4 *>(to)[i] = held[round];
    for (uint32_t i = vector_count * VECTOR_BYTES + threadIdx.x; i < bytes; i += TILE_THREADS)
        to[i] = from[i];
}

INLINE directory_entry find_job(const directory_entry *directory, uint32_t count, uint32_t tile) {
    uint32_t low = 0, high = count;
    while (high - low > 1) {
        uint32_t middle = (low + high) / 2;
        if (directory[middle].first_tile <= tile)
            low = middle;
        else
            high = middle;
    }
    return directory[low];
}

template <int BYTES> struct alignas(job) parameters { char bytes[BYTES]; };

template <int BYTES>
__global__ void __launch_bounds__(TILE_THREADS, RESIDENT_TILES)
    run_batch(batch_shape shape, const __grid_constant__ parameters<BYTES> batch) {
    auto directory =
        reinterpret_cast<const directory_entry *>(batch.bytes + shape.directory_offset);
    directory_entry entry = find_job(directory, shape.job_count, blockIdx.x);
    const job &work = *reinterpret_cast<const job *>(batch.bytes + entry.job_offset);
    size_t tile = blockIdx.x - entry.first_tile;
    switch (work.kind) {
    case JOB_COPY:
        return copy_tile(work, tile);
    case JOB_FOLD_F32:
        return fold_tile<float, false>(work, tile);
    case JOB_FOLD_F64:
        return fold_tile<double, false>(work, tile);
    case JOB_FOLD_MIXED:
        return fold_tile<float, true>(work, tile);
    }
}

/* A launch copies all of a kernel's parameters, used or not, so most take a smaller kernel. */
constexpr int SMALL_BATCH_BYTES = 2048;

template <typename Unit> INLINE void copy_unit(char *to, const char *from) {
    *reinterpret_cast<Unit *>(to) = *reinterpret_cast<const Unit *>(from);
}

__global__ void copy_view(const __grid_constant__ view_copy copy) {
    for (uint64_t i = blockIdx.x * TILE_THREADS + threadIdx.x; i < copy.count;
         i += gridDim.x * TILE_THREADS) {
        view_offsets at = view_locate(&copy, copy.first + i);
        char *to = copy.to + at.to;
        const char *from = copy.from + at.from;
        switch (copy.unit_bytes) {
        case 8:
            copy_unit<uint64_t>(to, from);
            break;
        case 4:
            copy_unit<uint32_t>(to, from);
            break;
        case 2:
            copy_unit<uint16_t>(to, from);
            break;
        default:
            *to = *from;
        }
    }
}

} // namespace

cudaError_t kernel_load(void) {
    cudaFuncAttributes attributes;
    cudaError_t result = cudaFuncGetAttributes(&attributes, run_batch<SMALL_BATCH_BYTES>);
    if (result == cudaSuccess)
        result = cudaFuncGetAttributes(&attributes, run_batch<BATCH_BYTES>);
    return result != cudaSuccess ? result : cudaFuncGetAttributes(&attributes, copy_view);
}

cudaError_t kernel_copy_view(const view_copy *copy, cudaStream_t stream) {
    constexpr size_t MOST_BLOCKS = 1 << 16;
    void *arguments[] = {const_cast<view_copy *>(copy)};
    unsigned blocks = MIN(divide_up(copy->count, TILE_THREADS), MOST_BLOCKS);
    return cudaLaunchKernel(copy_view, blocks, TILE_THREADS, arguments, 0, stream);
}

cudaError_t kernel_launch(batch_shape shape, void *batch, cudaStream_t stream) {
    void *arguments[] = {&shape, batch};
    if (shape.directory_offset + shape.job_count * sizeof(directory_entry) <= SMALL_BATCH_BYTES)
        return cudaLaunchKernel(run_batch<SMALL_BATCH_BYTES>, shape.tile_count, TILE_THREADS,
                                arguments, 0, stream);
    return cudaLaunchKernel(run_batch<BATCH_BYTES>, shape.tile_count, TILE_THREADS, arguments, 0,
                            stream);
}
