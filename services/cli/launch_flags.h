/* torchrun's command line and PET_ variables. */
#ifndef REKNIT_CLI_LAUNCH_FLAGS_H
#define REKNIT_CLI_LAUNCH_FLAGS_H

#include "common/command/options.h"
#include "services/cli/launch_options.h"

struct launch_flags {
    const char *job_file, *directory;
    struct texts overrides;
    struct texts script; /* and its arguments */
    bool is_module, is_executable;
    const char *process_count; /* a number or a device type; NULL if it was not given */

    uint64_t min_nodes, max_nodes;
    bool is_static;          /* the rendezvous, in which each node is given its rank */
    struct address endpoint; /* its port is 0 if a job of one node takes any free one */
    int is_endpoint_host;    /* is_host of --rdzv-conf, or -1 */
    uint64_t join_timeout_seconds, last_call_timeout_seconds;
    const char *rendezvous_id, *local_address; /* or NULL */

    struct launch_options options;
};

/* Exits after --help or a syntax error. Call launch_flags_free whether or not it succeeds. */
bool launch_flags_parse(struct launch_flags *flags, int argc, char **argv, struct error *error);
void launch_flags_free(struct launch_flags *flags);

#endif
