/* This node's part in a job of `reknit launch`: whether it runs membership, and its addresses. */
#ifndef REKNIT_CLI_LAUNCH_NODES_H
#define REKNIT_CLI_LAUNCH_NODES_H

#include <limits.h>

#include "services/cli/launch_flags.h"

/* Fills in the node's fields of `flags->options`. */
bool launch_configure_node(struct launch_flags *flags, bool *runs_membership, struct error *error);

/* The address to listen on, so that those who dial the endpoint reach this node. */
const char *launch_get_listen_host(const struct address *endpoint);

/* The file in the user's configuration directory that nodes share by default. Creates it. */
bool launch_find_default_secret(char path[PATH_MAX], struct error *error);

#endif
