/* Operating faults travel up as one line for a person. Our own mistakes are assertions. */
#ifndef REKNIT_BASE_ERROR_H
#define REKNIT_BASE_ERROR_H

#include <stdbool.h>

#define PRINTF_LIKE(text, first) __attribute__((format(printf, text, first)))

enum { ERROR_TEXT_BYTES = 768 };

struct error {
    char text[ERROR_TEXT_BYTES];
};

/* What every command and service exits with. */
enum exit_status { EXIT_OK, EXIT_JOB_FAILED, EXIT_BAD_INPUT, EXIT_TOOL_FAILED };

void error_set(struct error *error, const char *format, ...) PRINTF_LIKE(2, 3);
/* Appends ": " and the text of errno. */
void error_set_errno(struct error *error, const char *format, ...) PRINTF_LIKE(2, 3);
/* Puts context and ": " in front of the text that is there. */
void error_prefix(struct error *error, const char *format, ...) PRINTF_LIKE(2, 3);

/* For `return fail(error, ...)`. They are macros so that analysers see the false. */
#define fail(...) (error_set(__VA_ARGS__), false)
#define fail_errno(...) (error_set_errno(__VA_ARGS__), false)
#define fail_within(...) (error_prefix(__VA_ARGS__), false)

#endif
