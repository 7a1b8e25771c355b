/* `reknit stop`: requests a checkpoint and a stop, waits for the run to exit, and reports how. */
#include <stdio.h>
#include <unistd.h>

#include "common/command/options.h"
#include "common/command/run_directory.h"
#include "services/cli/commands.h"

enum { POLL_INTERVAL_US = 20000 };

static error_t parse_option(int key, char *argument, struct argp_state *state) {
    return parse_operand(key, argument, state, state->input);
}

static const struct argp parser = {
    .parser = parse_option,
    .args_doc = "DIR",
    .doc = "Makes the run in DIR write a checkpoint and stop, as SIGTERM does, and waits until it "
           "has exited. The exit status is that of the run.",
};

static int report_outcome(const char *directory) {
    struct error reason;
    enum exit_status status = run_outcome_load(directory, &reason);
    if (status != EXIT_OK)
        return complain(status, &reason);
    printf("Ended: %s\n", reason.text);
    return finish_output();
}

int command_stop(int argc, char **argv) {
    const char *directory = NULL;
    argp_parse(&parser, argc, argv, 0, NULL, &directory);

    struct error error;
    json_t *record = run_record_load(directory, &error);
    int request = record ? run_request_stop(directory, &error) : -1;
    json_decref(record);
    if (request < 0)
        return complain(EXIT_BAD_INPUT, &error);
    while (run_is_live(directory))
        usleep(POLL_INTERVAL_US);
    close(request);
    return report_outcome(directory);
}
