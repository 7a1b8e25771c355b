/* Starts the processes of this machine's hosts, replaces those that die, and ends them all. */
#ifndef REKNIT_CLI_SUPERVISOR_H
#define REKNIT_CLI_SUPERVISOR_H

#include "common/command/options.h"
#include "common/io/address.h"
#include "common/settings/settings.h"
#include "services/cli/launch_options.h"

/* What of a job this run starts. One that joins starts only hosts, even if it is whole. */
enum portion { WHOLE_RUN, ONLY_MEMBERSHIP, ONLY_BUFFERS, ONLY_HOST };

struct launch {
    const struct settings *settings;
    const char *job_file;                 /* that they came from, or NULL; for reloads */
    const struct texts *overrides;        /* likewise */
    const char *directory;                /* NULL for a new one under runs/ */
    const struct address *join;           /* of a running job's membership; NULL starts a job */
    const char *const *command;           /* of a worker; NULL for the built-in trainer */
    const struct launch_options *options; /* of `reknit launch`; NULL for other commands */
    enum portion portion;
    uint64_t watched; /* the job file's fingerprint before it was read, to follow edits; or 0 */
    bool stay;        /* after the job has finished, until a signal comes */
    bool quiet;       /* print only why it failed */
};

/* Returns an exit status, having said why, once no process is left. It keeps the signals that it
 * handles blocked, so that the caller can clean up before supervisor_exit_status. */
int supervise(const struct launch *launch);
/* Returns `status`, or, after a Ctrl-C, dies by SIGINT, so that a calling shell stops too. */
int supervisor_exit_status(int status);

#endif
