#include <argp.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/base/basics.h"
#include "common/command/options.h"
#include "common/command/process.h"
#include "common/io/files.h"
#include "services/cli/bench_worker.h"
#include "services/cli/commands.h"
#include "services/drill/drill.h"

static const struct command {
    const char *name;
    int (*run)(int argc, char **argv);
} commands[] = {
    {"run", command_run},
    {"launch", command_launch},
    {"stop", command_stop},
    {"status", command_status},
    {"report", command_report},
    {"reload", command_reload},
    {"check", command_check},
    {"plan", command_plan},
    {"drill", command_drill},
    {"bench", command_bench},
    {BENCH_WORKER_COMMAND, bench_worker},
};

static const char about[] =
    "Keeps a data-parallel training job running, with the same bits, while its processes die, "
    "freeze, join and leave.\v"
    "Commands:\n"
    "  run [JOB.yaml]     Run a job, or add this host to one\n"
    "  stop DIR           Write a checkpoint and stop a run\n"
    "  launch SCRIPT      Run a script that was written for torchrun, with its flags\n"
    "  status DIR         Show a run's step, generation and processes\n"
    "  report DIR         Draw a run or a drill as one HTML page\n"
    "  reload DIR         Apply the edited job file at a step boundary\n"
    "  check FILE.yaml    Validate a job or a drill and print the settings in effect\n"
    "  plan JOB.yaml      Print the model's buckets and each buffer's policy\n"
    "  drill DRILL.yaml   Do faults to a job, and check that it gets the same bits\n"
    "  bench allreduce    Time whole committed steps\n"
    "\n"
    "`reknit COMMAND --help` says more.\n"
    "\n"
    "Exit status: 0 success, 1 the job or a check failed, 2 bad usage or a bad file, 3 the tool "
    "itself failed.";

static int dispatch(const struct command *command, int argc, char **argv) {
    static char title[NAME_BYTES];
    snprintf(title, sizeof title, "reknit %s", command->name);
    argv[0] = title;
    return command->run(argc, argv);
}

static const struct command *find_command(const char *name) {
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (strcmp(name, commands[i].name) == 0)
            return &commands[i];
    return NULL;
}

static error_t refuse_argument(int key, char *argument, struct argp_state *state) {
    if (key == ARGP_KEY_ARG)
        argp_error(state, "there is no command '%s'", argument);
    if (key == ARGP_KEY_NO_ARGS)
        argp_usage(state);
    return ARGP_ERR_UNKNOWN;
}

/* Otherwise the first files opened would be taken for the standard streams. */
static void fill_standard_descriptors(void) {
    int descriptor;
    do
        descriptor = open("/dev/null", O_RDWR);
    while (descriptor >= 0 && descriptor <= STDERR_FILENO);
    close_if_open(descriptor);
}

int main(int argc, char **argv) {
    fill_standard_descriptors();
    struct error error;
    if (!processes_leave_strangers(&error))
        return complain(EXIT_TOOL_FAILED, &error);
    argp_program_version = "reknit " REKNIT_RELEASE;
    argp_err_exit_status = EXIT_BAD_INPUT;

    const struct command *command = argc > 1 ? find_command(argv[1]) : NULL;
    if (command)
        return dispatch(command, argc - 1, argv + 1);
    struct argp parser = {
        .parser = refuse_argument, .args_doc = "COMMAND [ARGUMENT...]", .doc = about};
    argp_parse(&parser, argc, argv, ARGP_IN_ORDER, NULL, NULL);
    return EXIT_BAD_INPUT;
}
