#include <criterion/criterion.h>

#include "common/model/reduce.h"
#include "tests/support/fold_cases.h"

enum { ENTRIES = 4, ELEMENTS = ENTRIES * LAYOUT_GRAIN, UNTOUCHED = 77 };

static struct layout *layout;
static float ones[ELEMENTS], tens[ELEMENTS], output[ELEMENTS];
static size_t tasks_queued;

static void lay_out(void) {
    Tensor *tensor = PART(Tensor, tensor, .shape = (uint64_t[]){LAYOUT_GRAIN}, .n_shape = 1);
    Tensor *tensors[ENTRIES] = {tensor, tensor, tensor, tensor};
    layout = layout_new(PART(Model, model, .tensors = tensors, .n_tensors = ENTRIES), MIB);
    for (size_t i = 0; i < ELEMENTS; i++) {
        ones[i] = 1;
        tens[i] = 10;
        output[i] = UNTOUCHED;
    }
}

static void free_layout(void) {
    layout_free(layout);
}

TestSuite(reduce, .init = lay_out, .fini = free_layout, .timeout = 60);

static void count_and_fold(struct queue *queue, const struct fold_task *task) {
    (void)queue;
    tasks_queued++;
    reference_fold(task);
}

/* Halves the sum of ones and tens over a span that begins and ends within an entry. */
static void assert_reduces_to(const uint8_t *has_one, const uint8_t *has_ten, bool fill_absent,
                              const float expected[ENTRIES], size_t expected_tasks) {
    enum { MARGIN = 5 };
    const struct operand operands[] = {{{ones, DTYPE_F32, 0, 1}, has_one, 1},
                                       {{tens, DTYPE_F32, 1, 1}, has_ten, 1}};
    reduce(&(struct queue){&(struct queue_ops){.fold = count_and_fold}},
           &(struct reduction){.span = layout_span(layout, 0, MARGIN, ELEMENTS - 2 * MARGIN),
                               .operands = operands,
                               .operand_count = 2,
                               .outputs = (void *[]){output + MARGIN},
                               .output_count = 1,
                               .divisor = 2,
                               .fill_absent = fill_absent});
    for (size_t i = 0; i < ELEMENTS; i++) {
        float wanted =
            i < MARGIN || i >= ELEMENTS - MARGIN ? UNTOUCHED : expected[i / LAYOUT_GRAIN];
        cr_assert_arr_eq(&output[i], &wanted, sizeof wanted, "element %zu is %g", i, output[i]);
    }
    cr_assert_eq(tasks_queued, expected_tasks);
}

Test(reduce, a_span_with_nothing_absent_is_one_task) {
    assert_reduces_to(NULL, (uint8_t[]){1, 1, 1, 1}, false, (float[]){5.5F, 5.5F, 5.5F, 5.5F}, 1);
}

Test(reduce, leaves_alone_what_no_operand_has) {
    assert_reduces_to((uint8_t[]){1, 1, 0, 0}, (uint8_t[]){0, 0, 0, 1}, false,
                      (float[]){0.5F, 0.5F, UNTOUCHED, 5}, 2);
}

Test(reduce, or_fills_it_with_the_identity) {
    assert_reduces_to((uint8_t[]){0, 1, 1, 0}, (uint8_t[]){0, 1, 0, 0}, true,
                      (float[]){-0.0F, 5.5F, 0.5F, -0.0F}, 4);
}

Test(reduce, presence_is_the_union_even_in_place) {
    struct span span = layout_span(layout, 0, 0, ELEMENTS);
    uint8_t first[ENTRIES] = {0};
    struct operand operands[] = {
        {.present = first}, {.present = (uint8_t[]){0, 1, 0, 1}}, {.present = NULL}};
    cr_assert_not(reduce_presence(&span, operands, 1, first));
    cr_assert(reduce_presence(&span, operands, 2, first));
    cr_assert_arr_eq(first, ((uint8_t[]){0, 1, 0, 1}), ENTRIES);
    cr_assert(reduce_presence(&span, operands, 3, first));
    cr_assert_arr_eq(first, ((uint8_t[]){1, 1, 1, 1}), ENTRIES);
}

Test(reduce, sorted_operands_are_weighed_along_the_tree) {
    cr_assert_eq(reduce_weight(NULL, 0), 0);
    for (uint64_t seed = 0; seed < 300; seed++) {
        uint64_t random = seed;
        struct operand operands[40] = {0};
        struct fold_input inputs[COUNT_OF(operands)];
        double weights[COUNT_OF(operands)];
        size_t count = 1 + random_below(&random, COUNT_OF(operands));
        for (uint32_t i = 0, share = 0; i < count; i++, share += 1 + random_below(&random, 5)) {
            weights[i] = fabs(ordinary_value(&random));
            inputs[i] = (struct fold_input){&weights[i], DTYPE_F64, share, 1};
            size_t place = random_below(&random, i + 1);
            operands[i] = operands[place];
            operands[place] = (struct operand){.input = inputs[i], .total_weight = weights[i]};
        }
        double expected;
        reference_fold(&(struct fold_task){1, inputs, count, (void *[]){&expected}, 1, DTYPE_F64, 1,
                                           false, false});
        operands_sort(operands, count);
        cr_assert_eq(reduce_weight(operands, count), expected, "seed %d", (int)seed);
    }
}
