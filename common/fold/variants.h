/* The fold is compiled once for each instruction set. All give the same bits. */
#ifndef REKNIT_FOLD_VARIANTS_H
#define REKNIT_FOLD_VARIANTS_H

#include "common/fold/fold.h"

/* Widest first. */
enum fold_variant { FOLD_AVX512, FOLD_AVX2, FOLD_NEON, FOLD_PLAIN, FOLD_VARIANT_COUNT };

const char *fold_variant_name(enum fold_variant variant);
/* Whether this processor can run it. */
bool fold_variant_supported(enum fold_variant variant);
/* The one that fold_run uses. */
enum fold_variant fold_variant_best(void);

/* Folds the elements from `first` up to `end`, with a supported variant. */
void fold_run_part(enum fold_variant variant, const struct fold_task *task, size_t first,
                   size_t end);

/* For fold_run_part, which sets the floating-point mode around them. */
typedef void fold_kernel(const struct fold_task *task, size_t first, size_t end);
fold_kernel fold_avx512, fold_avx2, fold_neon, fold_plain;

#endif
