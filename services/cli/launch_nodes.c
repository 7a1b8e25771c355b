#include "services/cli/launch_nodes.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/io/channel.h"
#include "common/io/clock.h"
#include "common/io/files.h"
#include "common/io/secret.h"

static bool find_free_port(const char *host, unsigned *port, struct error *error) {
    struct address address = {0};
    SET_TEXT(address.host, host);
    int reservation = address_reserve(&address, error);
    close_if_open(reservation);
    *port = address.port;
    return reservation >= 0;
}

/* Of several nodes on the endpoint's machine, the first to bind a name for the port is elected. The
 * name stays bound until this process exits. */
static bool claim_endpoint(const struct address *endpoint) {
    struct error ignored;
    unsigned port;
    char name[NAME_BYTES];
    snprintf(name, sizeof name, "reknit-launch-%u", endpoint->port);
    return find_free_port(endpoint->host, &port, &ignored) && channel_listen(name, &ignored) >= 0;
}

bool launch_configure_node(struct launch_flags *flags, bool *runs_membership, struct error *error) {
    struct launch_options *options = &flags->options;
    options->master = flags->endpoint;
    options->node_count = flags->max_nodes;
    if (flags->rendezvous_id || flags->max_nodes > 1)
        SET_TEXT(options->run_id, flags->rendezvous_id ? flags->rendezvous_id : "none");
    else
        snprintf(options->run_id, sizeof options->run_id, "%016" PRIx64, random_id());
    if (flags->max_nodes == 1) {
        *runs_membership = true;
        options->node_rank = 0;
        return options->master.port || find_free_port("127.0.0.1", &options->master.port, error);
    }

    if (!*flags->endpoint.host || !flags->endpoint.port)
        return fail(error, "a job of several nodes needs an endpoint with a host and a port "
                           "other than 0");
    /* Membership listens on the endpoint's port, and the script may listen on MASTER_PORT. */
    options->master.port += flags->endpoint.port < UINT16_MAX ? 1 : -1;
    *runs_membership = flags->is_static               ? options->node_rank == 0
                       : flags->is_endpoint_host >= 0 ? flags->is_endpoint_host
                                                      : claim_endpoint(&flags->endpoint);
    options->has_dynamic_ranks = !flags->is_static;
    if (!flags->is_static)
        options->node_rank = 0;
    /* Ranks follow the order of the labels, so rank 0 is on the node that MASTER_ADDR names. */
    if (flags->is_static || *runs_membership)
        snprintf(options->host_label, NAME_BYTES, "%" PRIu64, options->node_rank);
    else
        snprintf(options->host_label, NAME_BYTES, "n%08" PRIx32, (uint32_t)random_id());
    return true;
}

/* A machine's own name often resolves to a loopback address there, and to another elsewhere. */
const char *launch_get_listen_host(const struct address *endpoint) {
    if (host_is_numeric(endpoint->host) || strcmp(endpoint->host, "localhost") == 0)
        return endpoint->host;
    return "0.0.0.0";
}

/* Nodes that share a home directory may all create it at once, so it appears complete or not at
 * all. */
static bool create_shared_secret(const char *path, struct error *error) {
    char temporary[PATH_MAX];
    snprintf(temporary, sizeof temporary, "%s.%016" PRIx64, path, random_id());
    bool exists =
        secret_create(temporary, error) && (link(temporary, path) == 0 || errno == EEXIST ||
                                            fail_errno(error, "cannot create %s", path));
    unlink(temporary);
    return exists;
}

bool launch_find_default_secret(char path[PATH_MAX], struct error *error) {
    const char *configuration = getenv("XDG_CONFIG_HOME"), *home = getenv("HOME");
    char directory[PATH_MAX - NAME_BYTES];
    if (configuration && *configuration == '/')
        snprintf(directory, sizeof directory, "%s/reknit", configuration);
    else if (home && *home)
        snprintf(directory, sizeof directory, "%s/.config/reknit", home);
    else
        return fail(error, "nodes need a shared secret, and HOME is not set: "
                           "set network.secret_file to a copy of one file on each node");
    snprintf(path, PATH_MAX, "%s/secret", directory);
    return access(path, F_OK) == 0 ||
           (directory_make(directory, error) && create_shared_secret(path, error)) ||
           fail_within(error, "network.secret_file is not set");
}
