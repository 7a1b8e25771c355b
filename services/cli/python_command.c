#include "services/cli/python_command.h"

#include <stdlib.h>
#include <string.h>

#include "common/command/process.h"

/* The working directory, which -c puts first in sys.path, must not shadow the runner's imports. */
#define RUNNER_CODE                                                                                \
    "import sys; sys.path[:] = filter(None, sys.path); from reknit._runner import main; main()"

bool python_find_interpreter(char path[PATH_MAX], struct error *error) {
    const char *configured = getenv("PYTHON_EXEC");
    if (configured && *configured)
        return program_find(configured, path, error) || fail_within(error, "PYTHON_EXEC");
    return program_beside("python3", path, error) || program_find("python", path, error) ||
           program_find("python3", path, error) ||
           fail(error, "cannot find python or python3 in PATH: set PYTHON_EXEC");
}

void python_add_runner(struct texts *command, const char *interpreter) {
    texts_add_pair(command, interpreter, "-u");
    texts_add_pair(command, "-c", RUNNER_CODE);
}

static bool is_interpreter(const char *path) {
    const char *slash = strrchr(path, '/');
    const char *name = slash ? slash + 1 : path;
    if (strncmp(name, "python", strlen("python")) != 0)
        return false;
    const char *version = name + strlen("python");
    return version[strspn(version, "0123456789.")] == '\0';
}

static bool is_runner_command(const char *const *command) {
    return command[1] && command[2] && command[3] && strcmp(command[3], RUNNER_CODE) == 0;
}

bool python_convert_command(struct texts *converted, const char *const *command) {
    if (command && is_runner_command(command)) {
        while (*command)
            texts_add(converted, *command++);
        return true;
    }
    if (!command || !is_interpreter(command[0]))
        return false;
    const char *const *target = command + 1;
    if (*target && strcmp(*target, "-u") == 0)
        target++;
    if (!*target || (**target == '-' && (strcmp(*target, "-m") != 0 || !target[1])))
        return false;
    python_add_runner(converted, command[0]);
    while (*target)
        texts_add(converted, *target++);
    return true;
}
