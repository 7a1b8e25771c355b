/* What `reknit bench allreduce` verifies its sums with. */
#include "services/cli/bench_pattern.h"

#include <criterion/criterion.h>

#include "common/base/basics.h"

enum { FIRST = 4000, COUNT = 200 };

static const enum dtype dtypes[] = {DTYPE_F32, DTYPE_BF16};
static struct error error;
static float data[COUNT];

static bool passes_for_mean(struct pattern written, size_t first, uint32_t shares) {
    const struct pattern mean = pattern_of_mean(written.dtype, shares);
    pattern_write(&written, data, first, COUNT);
    return pattern_check(&mean, data, FIRST, COUNT, 0, &error);
}

Test(bench_pattern, the_mean_is_rounded_once) {
    cr_assert(pattern_of_mean(DTYPE_F32, 1024).values[1] == 513.5f);
    cr_assert(pattern_of_mean(DTYPE_BF16, 4).values[60] == 62.5f);
    cr_assert(pattern_of_mean(DTYPE_BF16, 196).values[30] == 128.0f);
    cr_assert(pattern_of_mean(DTYPE_BF16, 196).values[31] == 130.0f);
}

Test(bench_pattern, only_the_mean_in_its_place_passes) {
    for (size_t i = 0; i < COUNT_OF(dtypes); i++) {
        cr_assert(passes_for_mean(pattern_of_mean(dtypes[i], 8), FIRST, 8));
        cr_assert_not(passes_for_mean(pattern_of_mean(dtypes[i], 8), FIRST + 1024, 8));
        cr_assert_not(passes_for_mean(pattern_of_mean(dtypes[i], 7), FIRST, 8));
        cr_assert_not(passes_for_mean(pattern_of_share(dtypes[i], 0), FIRST, 2));
        cr_assert_not(passes_for_mean(pattern_of_nans(dtypes[i]), FIRST, 8));
    }
}

Test(bench_pattern, one_wrong_element_is_named) {
    const struct pattern mean = pattern_of_mean(DTYPE_F32, 2);
    pattern_write(&mean, data, FIRST, COUNT);
    data[COUNT - 1] += 0.25f;
    cr_assert(pattern_check(&mean, data, FIRST, COUNT, 0.01, &error));
    cr_assert_not(pattern_check(&mean, data, FIRST, COUNT, 0, &error));
    cr_assert_str_eq(error.text, "element 4199 is 107.75, not 107.5");
}
