/* A plain program, so that it cross-compiles with nothing but a C library. */
#include "tests/support/fold_trials.h"

int main(void) {
    bool passed = fold_variant_best() == FOLD_NEON;
    if (!passed)
        puts("FAIL: NEON is not the variant in use");
    for (enum fold_variant variant = 0; variant < FOLD_VARIANT_COUNT; variant++)
        if (fold_variant_supported(variant)) {
            bool passes = fold_variant_passes(variant);
            printf("%s: %s\n", passes ? "PASS" : "FAIL", fold_variant_name(variant));
            passed &= passes;
        }
    return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
