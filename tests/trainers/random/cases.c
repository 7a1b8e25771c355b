#include "tests/support/reference_fold.h"
#include "tests/trainers/random/random.h"

void draw_order(uint64_t *random, size_t *order, size_t count) {
    for (size_t i = 0; i < count; i++) {
        size_t other = random_below(random, i + 1);
        order[i] = i;
        order[i] = order[other];
        order[other] = i;
    }
}

void draw_strides(uint64_t *random, reknit_tensor *tensor) {
    memset(tensor->strides, 0, sizeof tensor->strides);
    if (one_in(random, 3))
        return;
    size_t order[MAX_DIMENSIONS];
    draw_order(random, order, (size_t)tensor->ndim);
    bool has_gaps = one_in(random, 3);
    int64_t stride = 1;
    for (int i = 0; i < tensor->ndim; i++) {
        stride += has_gaps && one_in(random, 2);
        tensor->strides[order[i]] = stride;
        stride *= MAX(tensor->shape[order[i]], 1);
    }
}

reknit_tensor draw_tensor(uint64_t *random, bool is_first) {
    static const uint64_t longest[] = {0, 1100, 23, 7, 5};
    reknit_tensor tensor = {0};
    tensor.dtype = one_in(random, 2) ? REKNIT_F32 : random_below(random, REKNIT_BF16 + 1);
    tensor.ndim = (int)random_below(random, COUNT_OF(longest));
    for (int i = 0; i < tensor.ndim; i++)
        if (is_first || !one_in(random, 20))
            tensor.shape[i] = 1 + (int64_t)random_below(random, longest[tensor.ndim]);
    draw_strides(random, &tensor);
    return tensor;
}

/* Near enough in size for the order of a sum to show, and now and then at the edge of a type. */
static double draw_value(uint64_t *random) {
    static const double edges[] = {0.0,   -0.0,    INFINITY, -INFINITY, NAN,
                                   65504, 0x1p-24, 0x1p-133, 0x1p127,   0x1p-1070};
    if (one_in(random, 200))
        return edges[random_below(random, COUNT_OF(edges))];
    double size = (double)(1 << random_below(random, 8));
    return (double)(int64_t)random_next(random) * 0x1p-66 * size;
}

void draw_values(uint64_t seed, const reknit_tensor *tensor, void *memory) {
    for (size_t i = 0, count = count_of(tensor); i < count; i++)
        reference_store(memory, place_of(tensor, i), (enum dtype)tensor->dtype, draw_value(&seed));
}

void draw_state_values(uint64_t seed, const reknit_tensor *tensor, void *memory) {
    for (size_t i = 0, count = count_of(tensor); i < count; i++) {
        double value = draw_value(&seed);
        bool is_finite_in_f16 = fabs(value) <= 65504;
        reference_store(memory, place_of(tensor, i), (enum dtype)tensor->dtype,
                        is_finite_in_f16 ? value : 1);
    }
}
