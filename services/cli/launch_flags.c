#include "services/cli/launch_flags.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/settings/scalars.h"

enum {
    DEFAULT_STATIC_PORT = 29500,
    DEFAULT_C10D_PORT = 29400,
    DEFAULT_JOIN_TIMEOUT_SECONDS = 600,
    DEFAULT_LAST_CALL_TIMEOUT_SECONDS = 30,
    MAX_TIMEOUT_SECONDS = 168 * 3600,
};

enum flag {
    FLAG_NPROC_PER_NODE,
    FLAG_NNODES,
    FLAG_NODE_RANK,
    FLAG_MASTER_ADDR,
    FLAG_MASTER_PORT,
    FLAG_RDZV_BACKEND,
    FLAG_RDZV_ENDPOINT,
    FLAG_RDZV_ID,
    FLAG_RDZV_CONF,
    FLAG_STANDALONE,
    FLAG_LOCAL_ADDR,
    FLAG_MAX_RESTARTS,
    FLAG_ROLE,
    FLAG_MODULE,
    FLAG_NO_PYTHON,
    FLAG_RUN_PATH,
    FLAG_LOG_DIR,
    FLAG_REDIRECTS,
    FLAG_TEE,
    FLAG_LOCAL_RANKS_FILTER,
    FLAG_SIGNALS_TO_HANDLE,
    FLAG_SHUTDOWN_TIMEOUT,
    FLAG_VIRTUAL_LOCAL_RANK,
    FLAG_MONITOR_INTERVAL,
    FLAG_START_METHOD,
    /* These are refused unless they have their default value. */
    FLAG_EVENT_LOG_HANDLER,
    FLAG_LOGS_SPECS,
    FLAG_DUPLICATE_STDOUT_FILTERS,
    FLAG_DUPLICATE_STDERR_FILTERS,
    FLAG_NUMA_BINDING,
    FLAG_COUNT
};

enum { OPTION_CONFIG = OPTION_OWN, OPTION_FIRST_FLAG };

static const struct flag_definition {
    const char *name;
    const char *argument; /* NULL for a switch */
    const char *default_value;
    const char *help; /* NULL leaves it out of --help */
    char short_name;
} FLAGS[FLAG_COUNT] = {
    [FLAG_NPROC_PER_NODE] = {"nproc-per-node", "COUNT", "",
                             "Workers on this node: a number, gpu, cpu or auto (default: 1)"},
    [FLAG_NNODES] = {"nnodes", "N|MIN:MAX", "1", "The number of nodes (default: 1)"},
    [FLAG_NODE_RANK] = {"node-rank", "RANK", "0", "This node's rank, in a static rendezvous"},
    [FLAG_MASTER_ADDR] = {"master-addr", "HOST", "127.0.0.1", "The address of node 0"},
    [FLAG_MASTER_PORT] = {"master-port", "PORT", "", "The port on node 0"},
    [FLAG_RDZV_BACKEND] = {"rdzv-backend", "NAME", "static", "static (the default) or c10d"},
    [FLAG_RDZV_ENDPOINT] = {"rdzv-endpoint", "HOST:PORT", "", "Where the nodes connect"},
    [FLAG_RDZV_ID] = {"rdzv-id", "ID", "", "The job's name"},
    [FLAG_RDZV_CONF] = {"rdzv-conf", "KEY=VALUE,...", "",
                        "is_host, timeout, join_timeout and last_call_timeout take effect"},
    [FLAG_STANDALONE] = {"standalone", NULL, "0", "One node, on free ports"},
    [FLAG_LOCAL_ADDR] = {"local-addr", "HOST", "", "Where other nodes reach this one"},
    [FLAG_MAX_RESTARTS] = {"max-restarts", "COUNT", "3",
                           "Restarts and replacements before the job fails (default: 3)"},
    [FLAG_ROLE] = {"role", "NAME", "default", "The workers' ROLE_NAME"},
    [FLAG_MODULE] = {"module", NULL, "0", "Run SCRIPT as `python -m` does", 'm'},
    [FLAG_NO_PYTHON] = {"no-python", NULL, "0", "Execute SCRIPT directly"},
    [FLAG_RUN_PATH] = {"run-path", NULL, "0", "Run SCRIPT with Python, despite -m or --no-python"},
    [FLAG_LOG_DIR] = {"log-dir", "DIR", "", "For the files of --redirects and --tee"},
    [FLAG_REDIRECTS] = {"redirects", "STREAMS", "0",
                        "Write stdout (1), stderr (2) or both (3) to files; or LOCAL_RANK:N,...",
                        'r'},
    [FLAG_TEE] = {"tee", "STREAMS", "0", "Like --redirects, and also show them", 't'},
    [FLAG_LOCAL_RANKS_FILTER] = {"local-ranks-filter", "RANK,...", "",
                                 "Show the output of only these local ranks"},
    [FLAG_SIGNALS_TO_HANDLE] = {"signals-to-handle", "SIGNAL,...", "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
                                "Signals that are passed to the workers and end the run"},
    [FLAG_SHUTDOWN_TIMEOUT] = {"shutdown-timeout", "SECONDS", "",
                               "From such a signal until SIGKILL (default: 30)"},
    [FLAG_VIRTUAL_LOCAL_RANK] = {"virtual-local-rank", NULL, "0",
                                 "Give each worker LOCAL_RANK 0 and one visible GPU"},
    [FLAG_MONITOR_INTERVAL] = {"monitor-interval", "SECONDS", ""},
    [FLAG_START_METHOD] = {"start-method", "METHOD", ""},
    [FLAG_EVENT_LOG_HANDLER] = {"event-log-handler", "NAME", "null"},
    [FLAG_LOGS_SPECS] = {"logs-specs", "NAME", "default"},
    [FLAG_DUPLICATE_STDOUT_FILTERS] = {"duplicate-stdout-filters", "FILTERS", ""},
    [FLAG_DUPLICATE_STDERR_FILTERS] = {"duplicate-stderr-filters", "FILTERS", ""},
    [FLAG_NUMA_BINDING] = {"numa-binding", "MODE", ""},
};

/* ---- Collecting each flag's text */

struct parser_state {
    struct launch_flags *flags;
    const char *values[FLAG_COUNT]; /* never NULL */
};

static int get_option_key(enum flag flag) {
    return FLAGS[flag].short_name ? FLAGS[flag].short_name : OPTION_FIRST_FLAG + (int)flag;
}

static void spell_with_underscores(enum flag flag, char name[NAME_BYTES]) {
    set_text(name, NAME_BYTES, FLAGS[flag].name);
    for (char *dash; (dash = strchr(name, '-'));)
        *dash = '_';
}

static const char *get_initial_value(enum flag flag) {
    char variable[sizeof "PET_" + NAME_BYTES] = "PET_";
    spell_with_underscores(flag, variable + strlen(variable));
    for (char *letter = variable; *letter; letter++)
        *letter = (char)toupper((unsigned char)*letter);
    const char *value = getenv(variable);
    return value && *value ? value : FLAGS[flag].default_value;
}

static error_t parse_option(int key, char *argument, struct argp_state *state) {
    struct parser_state *parser = state->input;
    switch (key) {
    case OPTION_CONFIG:
        parser->flags->job_file = argument;
        return 0;
    case OPTION_SET:
        texts_add(&parser->flags->overrides, argument);
        return 0;
    case OPTION_DIR:
        parser->flags->directory = argument;
        return 0;
    case ARGP_KEY_ARG:
        texts_add(&parser->flags->script, argument);
        while (state->next < state->argc)
            texts_add(&parser->flags->script, state->argv[state->next++]);
        return 0;
    case ARGP_KEY_NO_ARGS:
        argp_usage(state);
        return 0;
    default:
        for (enum flag flag = 0; flag < FLAG_COUNT; flag++) {
            if (key != get_option_key(flag))
                continue;
            parser->values[flag] = argument ? argument : "1";
            return 0;
        }
        return ARGP_ERR_UNKNOWN;
    }
}

static void collect_values(struct parser_state *parser, int argc, char **argv) {
    enum { OWN_OPTION_COUNT = 3 };
    struct argp_option options[OWN_OPTION_COUNT + 2 * FLAG_COUNT + 1] = {
        {"config", OPTION_CONFIG, "JOB.yaml", 0, "Read settings from this job file", 0},
        SET_OPTION,
        {"dir", OPTION_DIR, "DIR", 0, "The run directory (default: a new one under runs/)", 0},
    };
    struct argp_option *option = options + OWN_OPTION_COUNT;
    char aliases[FLAG_COUNT][NAME_BYTES];
    for (enum flag flag = 0; flag < FLAG_COUNT; flag++) {
        const struct flag_definition *definition = &FLAGS[flag];
        parser->values[flag] = get_initial_value(flag);
        *option++ = (struct argp_option){definition->name,     get_option_key(flag),
                                         definition->argument, definition->help ? 0 : OPTION_HIDDEN,
                                         definition->help,     0};
        spell_with_underscores(flag, aliases[flag]);
        if (strcmp(aliases[flag], definition->name) != 0)
            *option++ = (struct argp_option){.name = aliases[flag],
                                             .key = get_option_key(flag),
                                             .flags = OPTION_ALIAS | OPTION_HIDDEN};
    }
    const struct argp argp = {
        .options = options,
        .parser = parse_option,
        .args_doc = "SCRIPT [ARGUMENT...]",
        .doc = "Runs a script that was written for torchrun, and restarts its ranks after a "
               "failure.\v"
               "As in torchrun, a flag may be spelled with underscores, or given as a variable "
               "such as PET_NPROC_PER_NODE. `reknit run --help` lists the settings.",
    };
    argp_parse(&argp, argc, argv, ARGP_IN_ORDER, NULL, parser);
}

/* ---- Interpreting it */

static bool parse_count(const char *text, uint64_t minimum, uint64_t maximum, uint64_t *count,
                        struct error *error) {
    return scalar_parse_whole(text, MEASURE_COUNT, minimum, maximum, count, error);
}

/* Calls `parse_item` on each item of a comma-separated list, which it may modify. */
static bool parse_list(const char *text, bool (*parse_item)(void *, char *, struct error *),
                       void *context, struct error *error) {
    char *copy = copy_text(text);
    bool is_valid = true;
    for (char *rest = copy, *item; is_valid && (item = strsep(&rest, ", "));)
        is_valid = !*item || parse_item(context, item, error);
    free(copy);
    return is_valid;
}

static bool parse_node_range(struct launch_flags *flags, const char *text, struct error *error) {
    char minimum[NAME_BYTES];
    const char *colon = strchrnul(text, ':');
    set_text(minimum, MIN(sizeof minimum, (size_t)(colon - text) + 1), text);
    return parse_count(minimum, 1, MAX_HOSTS, &flags->min_nodes, error) &&
           parse_count(*colon ? colon + 1 : text, flags->min_nodes, MAX_HOSTS, &flags->max_nodes,
                       error);
}

static bool parse_rendezvous_item(void *context, char *item, struct error *error) {
    struct launch_flags *flags = context;
    const char *key = strsep(&item, "=");
    if (!item)
        return fail(error, "'%s' is not KEY=VALUE", key);
    if (strcmp(key, "timeout") == 0 || strcmp(key, "join_timeout") == 0)
        return parse_count(item, 1, MAX_TIMEOUT_SECONDS, &flags->join_timeout_seconds, error);
    if (strcmp(key, "last_call_timeout") == 0)
        return parse_count(item, 1, MAX_TIMEOUT_SECONDS, &flags->last_call_timeout_seconds, error);
    /* The other keys configure torchrun's store and heartbeats. */
    if (strcmp(key, "is_host") != 0)
        return true;
    bool is_host;
    if (!scalar_parse_boolean(item, &is_host, error))
        return false;
    flags->is_endpoint_host = is_host;
    return true;
}

static bool parse_stream_item(void *context, char *item, struct error *error) {
    uint8_t *streams_by_rank = context;
    const char *first = strsep(&item, ":");
    uint64_t local_rank = 0, streams;
    if ((item && !parse_count(first, 0, MAX_WORKERS_PER_HOST - 1, &local_rank, error)) ||
        !parse_count(item ? item : first, 0, STREAM_OUTPUT | STREAM_ERROR, &streams, error))
        return false;
    memset(streams_by_rank + local_rank, (int)streams, item ? 1 : MAX_WORKERS_PER_HOST);
    return true;
}

static bool parse_visible_rank(void *context, char *item, struct error *error) {
    bool *is_hidden = context;
    uint64_t local_rank;
    if (!parse_count(item, 0, MAX_WORKERS_PER_HOST - 1, &local_rank, error))
        return false;
    is_hidden[local_rank] = false;
    return true;
}

static bool parse_signal_name(void *context, char *item, struct error *error) {
    for (int number = 1; number <= SIGSYS; number++)
        if (strncmp(item, "SIG", 3) == 0 && strcmp(item + 3, sigabbrev_np(number)) == 0 &&
            number != SIGKILL && number != SIGSTOP && number != SIGCHLD && number != SIGPIPE)
            return sigaddset(context, number) == 0;
    return fail(error, "'%s' is not a signal that can be passed on, such as SIGUSR1", item);
}

static bool parse_stop_signals(const char *text, sigset_t *signals, struct error *error) {
    if (!parse_list(text, parse_signal_name, signals, error))
        return false;
    /* Under nohup, a hangup must not end the job. */
    struct sigaction hangup;
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler == SIG_IGN)
        sigdelset(signals, SIGHUP);
    return true;
}

static bool parse_shutdown_timeout(const char *text, uint64_t *timeout_ms, struct error *error) {
    const char *variable = getenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT");
    const char *fallback = variable && *variable ? variable : "30";
    uint64_t seconds;
    if (!parse_count(*text ? text : fallback, 0, MAX_TIMEOUT_SECONDS, &seconds, error))
        return false;
    *timeout_ms = seconds * 1000;
    return true;
}

static bool parse_value(struct launch_flags *flags, enum flag flag, const char *text,
                        struct error *error) {
    struct launch_options *options = &flags->options;
    const char *optional_text = *text ? text : NULL;
    switch (flag) {
    case FLAG_NPROC_PER_NODE:
        flags->process_count = optional_text;
        return true;
    case FLAG_NNODES:
        return parse_node_range(flags, text, error);
    case FLAG_NODE_RANK:
        return parse_count(text, 0, MAX_HOSTS - 1, &options->node_rank, error);
    case FLAG_RDZV_ID:
        flags->rendezvous_id = optional_text;
        return true;
    case FLAG_RDZV_CONF:
        return parse_list(text, parse_rendezvous_item, flags, error);
    case FLAG_LOCAL_ADDR:
        flags->local_address = optional_text;
        return true;
    case FLAG_MAX_RESTARTS:
        return parse_count(text, 0, UINT64_MAX - 1, &options->max_restarts, error);
    case FLAG_ROLE:
        options->role = text;
        return true;
    case FLAG_MODULE:
        return scalar_parse_boolean(text, &flags->is_module, error);
    case FLAG_NO_PYTHON:
        return scalar_parse_boolean(text, &flags->is_executable, error);
    case FLAG_LOG_DIR:
        options->streams.log_directory = optional_text;
        return true;
    case FLAG_REDIRECTS:
        return parse_list(text, parse_stream_item, options->streams.redirected, error);
    case FLAG_TEE:
        return parse_list(text, parse_stream_item, options->streams.teed, error);
    case FLAG_LOCAL_RANKS_FILTER:
        memset(options->streams.is_hidden, *text != '\0', sizeof options->streams.is_hidden);
        return parse_list(text, parse_visible_rank, options->streams.is_hidden, error);
    case FLAG_SIGNALS_TO_HANDLE:
        return parse_stop_signals(text, &options->stop_signals, error);
    case FLAG_SHUTDOWN_TIMEOUT:
        return parse_shutdown_timeout(text, &options->shutdown_timeout_ms, error);
    case FLAG_VIRTUAL_LOCAL_RANK:
        return scalar_parse_boolean(text, &options->has_virtual_local_rank, error);
    default:
        return flag < FLAG_EVENT_LOG_HANDLER || strcmp(text, FLAGS[flag].default_value) == 0 ||
               fail(error, "reknit launch does not support this flag of torchrun's; remove it");
    }
}

static bool parse_switch(const struct parser_state *parser, enum flag flag, bool *is_set,
                         struct error *error) {
    return scalar_parse_boolean(parser->values[flag], is_set, error) ||
           fail_within(error, "--%s", FLAGS[flag].name);
}

/* HOST or HOST:PORT, with an IPv6 host in brackets. */
static bool parse_endpoint(struct address *endpoint, const char *text, unsigned default_port,
                           struct error *error) {
    const char *colon = strrchr(text, ':');
    if (colon && !strchr(colon, ']'))
        return address_parse(endpoint, text, error);
    char with_port[2 * ADDRESS_BYTES];
    snprintf(with_port, sizeof with_port, "%.*s:%u", ADDRESS_BYTES, text, default_port);
    return address_parse(endpoint, with_port, error);
}

static bool parse_rendezvous(const struct parser_state *parser, struct error *error) {
    struct launch_flags *flags = parser->flags;
    const char *backend = parser->values[FLAG_RDZV_BACKEND];
    const char *endpoint = parser->values[FLAG_RDZV_ENDPOINT];
    bool is_standalone;
    if (!parse_switch(parser, FLAG_STANDALONE, &is_standalone, error))
        return false;
    if (is_standalone) {
        if (flags->min_nodes > 1)
            return fail(error, "--standalone runs one node, but --nnodes is %s",
                        parser->values[FLAG_NNODES]);
        flags->max_nodes = 1;
        flags->rendezvous_id = NULL;
        return true;
    }
    flags->is_static = strcmp(backend, "static") == 0;
    if (!flags->is_static && strcmp(backend, "c10d") != 0)
        return fail(error, "--rdzv-backend: reknit launch supports static and c10d, not '%s'",
                    backend);
    if (flags->is_static && flags->options.node_rank >= flags->max_nodes)
        return fail(error, "--node-rank %" PRIu64 " is not below --nnodes %" PRIu64,
                    flags->options.node_rank, flags->max_nodes);
    if (!flags->is_static)
        return flags->max_nodes == 1 ||
               parse_endpoint(&flags->endpoint, *endpoint ? endpoint : "localhost",
                              DEFAULT_C10D_PORT, error) ||
               fail_within(error, "--rdzv-endpoint");
    if (*endpoint)
        return parse_endpoint(&flags->endpoint, endpoint, DEFAULT_STATIC_PORT, error) ||
               fail_within(error, "--rdzv-endpoint");
    uint64_t port = flags->max_nodes > 1 ? DEFAULT_STATIC_PORT : 0;
    const char *port_text = parser->values[FLAG_MASTER_PORT];
    if (*port_text && !parse_count(port_text, 0, UINT16_MAX, &port, error))
        return fail_within(error, "--master-port");
    return parse_endpoint(&flags->endpoint, parser->values[FLAG_MASTER_ADDR], (unsigned)port,
                          error) ||
           fail_within(error, "--master-addr");
}

bool launch_flags_parse(struct launch_flags *flags, int argc, char **argv, struct error *error) {
    *flags = (struct launch_flags){
        .endpoint.host = "127.0.0.1",
        .is_endpoint_host = -1,
        .join_timeout_seconds = DEFAULT_JOIN_TIMEOUT_SECONDS,
        .last_call_timeout_seconds = DEFAULT_LAST_CALL_TIMEOUT_SECONDS,
    };
    sigemptyset(&flags->options.stop_signals);
    struct parser_state parser = {.flags = flags};
    collect_values(&parser, argc, argv);
    for (enum flag flag = 0; flag < FLAG_COUNT; flag++)
        if (!parse_value(flags, flag, parser.values[flag], error))
            return fail_within(error, "--%s", FLAGS[flag].name);
    bool is_run_path;
    if (!parse_switch(&parser, FLAG_RUN_PATH, &is_run_path, error))
        return false;
    if (is_run_path)
        flags->is_module = flags->is_executable = false;
    if (flags->is_module && flags->is_executable)
        return fail(error, "--module and --no-python cannot be used together");
    return parse_rendezvous(&parser, error);
}

void launch_flags_free(struct launch_flags *flags) {
    free(flags->overrides.items);
    free(flags->script.items);
}
