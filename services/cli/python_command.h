/* Command lines that run a Python script through the package's runner, reknit._runner. */
#ifndef REKNIT_CLI_PYTHON_COMMAND_H
#define REKNIT_CLI_PYTHON_COMMAND_H

#include <limits.h>

#include "common/command/options.h"

/* PYTHON_EXEC, else the interpreter beside this program, else the one in PATH. */
bool python_find_interpreter(char path[PATH_MAX], struct error *error);

/* Appends the interpreter and the arguments that start the runner. `SCRIPT [ARGUMENT...]` or
 * `-m MODULE [ARGUMENT...]` must follow. */
void python_add_runner(struct texts *command, const char *interpreter);

/* If `command` is `python [-u] SCRIPT ...` or `python [-u] -m MODULE ...`, appends its equivalent
 * through the runner and returns true. One that starts the runner already is its own equivalent. */
bool python_convert_command(struct texts *converted, const char *const *command);

#endif
