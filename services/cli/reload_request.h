/* Hands new settings to a job's membership service, and waits for its answer. */
#ifndef REKNIT_CLI_RELOAD_REQUEST_H
#define REKNIT_CLI_RELOAD_REQUEST_H

#include "common/io/secret.h"
#include "common/settings/settings.h"

struct reload_request {
    const char *directory; /* of the run, whose end ends the wait */
    const char *job_name, *membership;
    struct secret secret;
    const struct settings *settings;
};

/* EXIT_BAD_INPUT is a refusal. */
enum exit_status reload_request_send(const struct reload_request *request, uint64_t *first_step,
                                     struct error *error);

#endif
