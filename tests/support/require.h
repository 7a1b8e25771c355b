/* Checks for code that runs outside Criterion, or on a thread or in a child of its own. */
#ifndef REKNIT_TESTS_REQUIRE_H
#define REKNIT_TESTS_REQUIRE_H

#include <stdio.h>
#include <stdlib.h>

#include "common/base/error.h"

/* What a test program exits with when it cannot run here. */
enum { EXIT_SKIPPED = 77 };

#define REQUIRE_OK(condition, error)                                                               \
    ((condition) ? (void)0 : require_failed(__FILE__, __LINE__, #condition, (error)->text))
#define REQUIRE(condition)                                                                         \
    ((condition) ? (void)0 : require_failed(__FILE__, __LINE__, #condition, "false"))

/* With no exit handlers, since CUDA's wait for kernels that may never end. */
static inline _Noreturn void require_failed(const char *file, int line, const char *condition,
                                            const char *cause) {
    fflush(stdout);
    fprintf(stderr, "FAILED %s:%d: %s: %s\n", file, line, condition, cause);
    _Exit(EXIT_FAILURE);
}

#endif
