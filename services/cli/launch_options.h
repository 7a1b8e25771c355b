/* What the flags of `reknit launch` specify beyond the job's settings. */
#ifndef REKNIT_CLI_LAUNCH_OPTIONS_H
#define REKNIT_CLI_LAUNCH_OPTIONS_H

#include <signal.h>

#include "common/base/basics.h"
#include "common/io/address.h"

/* Bits, with the values that --redirects and --tee take. */
enum standard_stream { STREAM_OUTPUT = 1, STREAM_ERROR = 2 };

/* The arrays are indexed by local rank. */
struct stream_options {
    bool is_plain; /* false if the user has set log.echo or log.format */
    const char *log_directory;
    uint8_t redirected[MAX_WORKERS_PER_HOST], teed[MAX_WORKERS_PER_HOST];
    bool is_hidden[MAX_WORKERS_PER_HOST];
};

struct launch_options {
    const char *role;
    char run_id[NAME_BYTES];
    struct address master;       /* MASTER_ADDR and MASTER_PORT */
    char host_label[NAME_BYTES]; /* empty in a job of one node */
    uint64_t node_rank, node_count;
    bool has_dynamic_ranks; /* the first all-gather assigns them, not node_rank and node_count */
    bool has_virtual_local_rank;
    bool has_explicit_threads; /* the user has set workers.threads */
    uint64_t max_restarts, shutdown_timeout_ms;
    sigset_t stop_signals;
    struct stream_options streams;
};

#endif
