/* Finds NaNs and infinities in floating-point data. */
#ifndef REKNIT_MODEL_NON_FINITE_H
#define REKNIT_MODEL_NON_FINITE_H

#include "common/base/dtype.h"

enum non_finite { HAS_INFINITY = 1, HAS_NAN = 2 };

/* Returns a mask of enum non_finite, which is 0 for a type that dtype_is_float rejects. `data` need
 * not be aligned, and `bytes` is a multiple of the element size. */
unsigned find_non_finite(enum dtype dtype, const void *data, size_t bytes);

#endif
