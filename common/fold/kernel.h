/* The fold, for vectors of any width: each variant's file includes it once. See vector.h.
 *
 * Elements are taken a tile at a time. A tile's running sum stays in registers while the inputs are
 * added to it in order. When an input begins a new subtree, the sum so far waits on a small stack
 * until that subtree is whole. The same few loops therefore serve any number of inputs. */
#ifndef REKNIT_FOLD_KERNEL_H
#define REKNIT_FOLD_KERNEL_H

#include <math.h>

#include "common/base/basics.h"
#include "common/fold/fold.h"
#include "common/fold/tree.h"
#include "common/fold/vector.h"

enum {
    TILE_VECTORS = 8,
    TILE_BYTES = TILE_VECTORS * VECTOR_BYTES,
    /* Each output is written this much at a time. With less, streaming stores to several outputs
     * get in each other's way; with more, reads and writes stop overlapping. */
    BURST_BYTES = 512,
    BURST_VECTORS = BURST_BYTES / VECTOR_BYTES,
    LINE_BYTES = 64,
    BF16_SHIFT = 16,
};
_Static_assert(BURST_BYTES % TILE_BYTES == 0, "a burst holds whole tiles");

/* A tile stays in registers only if every loop over it is unrolled. */
#define foreach(i, count) _Pragma("GCC unroll 8") for (size_t i = 0; (i) < (count); (i)++)

/* Always a constant where it is used, so that each gets loops of its own. IN_PAIRS is IN_F32 for a
 * task of nothing but bf16: two vectors hold the even and the odd elements of what one load brings,
 * so that nothing has to move between lanes. */
enum arithmetic { IN_F32, IN_F64, IN_BF16, IN_PAIRS };

/* The elements in hand. Only the last tile of a task can be short. */
struct tile {
    size_t first, elements;
    enum arithmetic arithmetic;
};

/* What is worked out once for a task. */
struct recipe {
    struct fold_task task; /* a copy, which the compiler knows that no store can change */
    double reciprocal;     /* of the divisor, if multiplying by it gives the same bits; else 0 */
    uint8_t joins[MAX_SHARES]; /* by input: how many nodes it completes */
};

INLINE size_t whole_tile(enum arithmetic arithmetic) {
    return TILE_BYTES / (arithmetic == IN_F64 ? sizeof(double) : sizeof(float));
}

/* Subtracting zero, unlike adding it, keeps the sign of -0.0. */
INLINE vector splat(double value, enum arithmetic arithmetic) {
    return arithmetic == IN_F64 ? (vector)(value - (doubles){0})
                                : (vector)((float)value - (floats){0});
}

#define APPLY(a, sign, b, arithmetic)                                                              \
    ((arithmetic) == IN_F64 ? (vector)((doubles)(a)sign(doubles)(b))                               \
                            : (vector)((floats)(a)sign(floats)(b)))

INLINE vector with_plain_nans(vector value, enum arithmetic arithmetic) {
    return choose(APPLY(value, !=, value, arithmetic), splat(NAN, arithmetic), value);
}

/* Clears the low `bits` of an f32, to nearest and ties to even. A NaN must have none of them set,
 * or it could come out as a number. */
INLINE vector round_off(vector value, int bits) {
    uint32_t dropped = (1U << bits) - 1;
    return (value + dropped / 2 + (value >> bits & 1)) & ~dropped;
}

INLINE vector add(vector a, vector b, enum arithmetic arithmetic) {
    vector sum = APPLY(a, +, b, arithmetic);
    return arithmetic == IN_BF16 ? round_off(sum, BF16_SHIFT) : sum;
}

INLINE vector load(const char *data, size_t index, enum dtype dtype) {
    if (dtype == DTYPE_BF16)
        return load_bf16(data + index * VECTOR_BYTES / 2);
    if (dtype == DTYPE_F16)
        return load_f16(data + index * VECTOR_BYTES / 2);
    vector value;
    memcpy(&value, data + index * VECTOR_BYTES, sizeof value);
    return value;
}

INLINE vector load_of_pair(const char *data, size_t index) {
    vector pairs = load(data, index / 2, DTYPE_F32);
    return index % 2 ? pairs & UINT32_MAX << BF16_SHIFT : pairs << BF16_SHIFT;
}

INLINE void store(char *data, size_t index, vector value) {
    memcpy(data + index * VECTOR_BYTES, &value, sizeof value);
}

INLINE void add_input_of(enum dtype dtype, vector *sum, const struct fold_input *input,
                         struct tile tile) {
    const char *data = (const char *)input->data + tile.first * dtype_bytes(dtype);
    foreach (line, whole_tile(tile.arithmetic) * dtype_bytes(dtype) / LINE_BYTES)
        __builtin_prefetch(data + BURST_BYTES + line * LINE_BYTES);
    char padded[TILE_BYTES];
    if (tile.elements < whole_tile(tile.arithmetic)) {
        foreach (i, TILE_VECTORS)
            store(padded, i, (vector){0});
        data = memmove(padded, data, tile.elements * dtype_bytes(dtype));
    }
    vector weight = splat(input->weight, tile.arithmetic);
    foreach (i, TILE_VECTORS) {
        vector leaf = tile.arithmetic == IN_PAIRS ? load_of_pair(data, i) : load(data, i, dtype);
        leaf = APPLY(leaf, *, weight, tile.arithmetic);
        if (tile.arithmetic == IN_BF16)
            leaf = round_off(with_plain_nans(leaf, IN_BF16), BF16_SHIFT);
        sum[i] = add(sum[i], leaf, tile.arithmetic);
    }
}

INLINE void add_input(vector *sum, const struct fold_input *input, struct tile tile) {
    if (tile.arithmetic == IN_F64)
        add_input_of(DTYPE_F64, sum, input, tile);
    else if (tile.arithmetic == IN_PAIRS || input->dtype == DTYPE_BF16)
        add_input_of(DTYPE_BF16, sum, input, tile);
    else if (input->dtype == DTYPE_F32)
        add_input_of(DTYPE_F32, sum, input, tile);
    else
        add_input_of(DTYPE_F16, sum, input, tile);
}

INLINE void sum_inputs(vector *sum, const struct recipe *recipe, struct tile tile) {
    vector stack[MAX_TREE_DEPTH][TILE_VECTORS];
    size_t depth = 0;
    vector nothing = splat(-0.0, tile.arithmetic);
    foreach (i, TILE_VECTORS)
        sum[i] = nothing;
    for (size_t input = 0; input < recipe->task.input_count; input++) {
        if (input && !recipe->joins[input]) {
            foreach (i, TILE_VECTORS) {
                stack[depth][i] = sum[i];
                sum[i] = nothing;
            }
            depth++;
        }
        /* Its nearest left side, if it has one, is the running sum. */
        add_input(sum, &recipe->task.inputs[input], tile);
        for (unsigned joined = 1; joined < recipe->joins[input]; joined++) {
            depth--;
            foreach (i, TILE_VECTORS)
                sum[i] = add(stack[depth][i], sum[i], tile.arithmetic);
        }
    }
}

INLINE void divide(vector *sum, const struct recipe *recipe, enum arithmetic arithmetic) {
    if (recipe->reciprocal == 0)
        foreach (i, TILE_VECTORS)
            sum[i] = APPLY(sum[i], /, splat(recipe->task.divisor, arithmetic), arithmetic);
    else if (recipe->reciprocal != 1)
        foreach (i, TILE_VECTORS)
            sum[i] = APPLY(sum[i], *, splat(recipe->reciprocal, arithmetic), arithmetic);
}

/* Writes a whole tile of the output's type, even if it was given a short one. */
INLINE void fold_tile(char *results, const struct recipe *recipe, struct tile tile) {
    enum dtype dtype = tile.arithmetic == IN_PAIRS ? DTYPE_BF16 : recipe->task.output_dtype;
    vector sum[TILE_VECTORS];
    sum_inputs(sum, recipe, tile);
    divide(sum, recipe, tile.arithmetic);
    foreach (i, TILE_VECTORS)
        sum[i] = with_plain_nans(sum[i], tile.arithmetic);
    if (tile.arithmetic == IN_BF16 || dtype == DTYPE_BF16)
        foreach (i, TILE_VECTORS)
            sum[i] = round_off(sum[i], BF16_SHIFT);

    if (tile.arithmetic == IN_F64 || dtype == DTYPE_F32)
        foreach (i, TILE_VECTORS)
            store(results, i, sum[i]);
    else if (tile.arithmetic == IN_PAIRS)
        foreach (i, TILE_VECTORS / 2)
            store(results, i, sum[2 * i] >> BF16_SHIFT | sum[2 * i + 1]);
    else if (dtype == DTYPE_BF16)
        foreach (i, TILE_VECTORS / 2)
            store(results, i, pack_upper_halves(sum[2 * i], sum[2 * i + 1]));
    else
        foreach (i, TILE_VECTORS / 2)
            store(results, i, pack_f16(sum[2 * i], sum[2 * i + 1]));
}

INLINE void write_burst(char *output, const char *results, size_t bytes, bool bypass_cache) {
    if (bytes < BURST_BYTES)
        memmove(output, results, bytes);
    else if (bypass_cache && (uintptr_t)output % LINE_BYTES == 0)
        foreach (i, BURST_VECTORS)
            stream(output + i * VECTOR_BYTES, load(results, i, DTYPE_F32));
    else
        foreach (i, BURST_VECTORS)
            store(output, i, load(results, i, DTYPE_F32));
}

INLINE void fold_burst(const struct recipe *recipe, size_t first, size_t elements,
                       enum arithmetic arithmetic) {
    const struct fold_task *task = &recipe->task;
    size_t value_bytes = dtype_bytes(task->output_dtype);
    size_t whole = whole_tile(arithmetic);
    _Alignas(LINE_BYTES) char staged[BURST_BYTES];
    /* The first output can serve as the staging area, unless a short tile would overrun it. */
    bool direct = !task->bypass_cache && elements % whole == 0;
    char *results = direct ? (char *)task->outputs[0] + first * value_bytes : staged;

    size_t done = 0;
    for (; elements - done >= whole; done += whole)
        fold_tile(results + done * value_bytes, recipe,
                  (struct tile){first + done, whole, arithmetic});
    if (done < elements)
        fold_tile(results + done * value_bytes, recipe,
                  (struct tile){first + done, elements - done, arithmetic});
    for (size_t i = direct; i < task->output_count; i++)
        write_burst((char *)task->outputs[i] + first * value_bytes, results, elements * value_bytes,
                    task->bypass_cache);
}

INLINE void fold_bursts(const struct recipe *recipe, size_t first, size_t end,
                        enum arithmetic arithmetic) {
    size_t burst = BURST_BYTES / dtype_bytes(recipe->task.output_dtype);
    for (; first < end; first += burst)
        fold_burst(recipe, first, MIN(burst, end - first), arithmetic);
}

INLINE void count_joins(const struct fold_task *task, uint8_t *joins) {
    uint32_t waiting = 0; /* a bit for each level at which a left side waits for its right */
    for (size_t i = 0; i < task->input_count; i++) {
        int next = i + 1 < task->input_count
                       ? tree_meeting_level(task->inputs[i].share, task->inputs[i + 1].share)
                       : MAX_TREE_DEPTH;
        uint32_t below = (1U << next) - 1;
        joins[i] = (uint8_t)__builtin_popcount(waiting & below);
        waiting = (waiting & ~below) | 1U << next;
    }
}

INLINE double exact_reciprocal(double divisor) {
    uint64_t bits;
    memcpy(&bits, &divisor, sizeof bits);
    bool power_of_two = bits << 12 == 0;
    return power_of_two && divisor >= 0x1p-126 && divisor <= 0x1p126 ? 1 / divisor : 0;
}

INLINE bool is_all_bf16(const struct fold_task *task) {
    bool is = task->output_dtype == DTYPE_BF16;
    for (size_t i = 0; is && i < task->input_count; i++)
        is = task->inputs[i].dtype == DTYPE_BF16;
    return is;
}

INLINE void fold_elements(const struct fold_task *task, size_t first, size_t end) {
    struct recipe recipe;
    recipe.task = *task;
    recipe.reciprocal = exact_reciprocal(task->divisor);
    count_joins(task, recipe.joins);
    if (task->output_dtype == DTYPE_F64)
        fold_bursts(&recipe, first, end, IN_F64);
    else if (task->compress)
        fold_bursts(&recipe, first, end, IN_BF16);
    else if (is_all_bf16(task))
        fold_bursts(&recipe, first, end, IN_PAIRS);
    else
        fold_bursts(&recipe, first, end, IN_F32);
    if (task->bypass_cache)
        end_streaming();
}

#endif
