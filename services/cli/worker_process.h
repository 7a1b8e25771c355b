/* Starts a trainer with the environment that libreknit and torchrun's scripts expect. */
#ifndef REKNIT_CLI_WORKER_PROCESS_H
#define REKNIT_CLI_WORKER_PROCESS_H

#include "common/command/process.h"
#include "common/settings/settings.h"
#include "services/cli/launch_options.h"

struct worker_recipe {
    const char *const *command;
    const struct settings *settings;
    uint64_t named; /* as when the settings were first resolved */
    const char *channel, *name;
    uint64_t ordinal, workers; /* on this machine */
    uint64_t host_worker_count;
    uint64_t restarts, attempt;
    const struct launch_options *options; /* of `reknit launch`, or NULL */
    int output, standard_output;          /* as in a process_recipe */
    const char *import_plan;              /* a path, or NULL */
    int fork_server;                      /* the socket of one that is ready, or 0 */
};

bool worker_process_start(struct process *process, const struct worker_recipe *worker,
                          struct error *error);
/* Starts the fork server for workers like this one. It inherits `socket`. */
bool worker_process_start_server(struct process *process, const struct worker_recipe *worker,
                                 int socket, struct error *error);

#endif
