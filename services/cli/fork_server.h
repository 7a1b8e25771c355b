/* Keeps a process that has imported PyTorch, from which workers of fixed rank are restarted. */
#ifndef REKNIT_CLI_FORK_SERVER_H
#define REKNIT_CLI_FORK_SERVER_H

#include "common/base/basics.h"
#include "common/command/options.h"
#include "common/command/output.h"
#include "common/command/process.h"

struct supervisor;
struct worker_recipe;

enum fork_server_state {
    FORK_SERVER_STOPPED,
    FORK_SERVER_LOADING,
    FORK_SERVER_READY,
    FORK_SERVER_FAILED, /* it is started again only if the import plan changes */
};

struct fork_server {
    struct texts command; /* of a worker, through the runner; empty if there is no warm start */
    int plan;             /* a file that cold workers append to; see reknit._import_plan */
    char plan_path[NAME_BYTES];
    off_t plan_bytes; /* when the server was started */

    enum fork_server_state state;
    struct process process;
    struct output output;
    int socket;
    struct watch *watch;
    bool is_readable;
    uint64_t started_ms;
};

void fork_server_initialize(struct supervisor *s);
/* Starts, restarts or stops the server, as the recovery mode and the import plan require. */
void fork_server_advance(struct supervisor *s);
/* True while waiting for it is likely to be faster than a cold start. */
bool fork_server_is_loading(struct supervisor *s);
/* Makes a worker of fixed rank start through the runner, and warm if the server is ready. */
void fork_server_amend_recipe(const struct supervisor *s, struct worker_recipe *recipe);
void fork_server_close(struct supervisor *s);

#endif
