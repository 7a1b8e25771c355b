#include "services/cli/worker_process.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/command/options.h"
#include "common/io/lifeline.h"
#include "services/cli/fork_request.h"
#include "services/cli/template.h"

/* NCCL refuses two ranks on one GPU, unless it takes them for different machines. */
#define ENV_TEST_NCCL "REKNIT_TEST_NCCL_ON_ONE_GPU"

struct decimal {
    char text[sizeof "18446744073709551615"];
};

static struct decimal decimal(uint64_t number) {
    struct decimal spelled;
    snprintf(spelled.text, sizeof spelled.text, "%" PRIu64, number);
    return spelled;
}

/* `variables` owns the copies. */
static void add_text(struct texts *variables, const char *name, const char *value) {
    texts_add_pair(variables, copy_text(name), copy_text(value));
}

static void add_number(struct texts *variables, const char *name, uint64_t value) {
    add_text(variables, name, decimal(value).text);
}

static void add_unless_set(struct texts *variables, const char *name, const char *value) {
    if (!getenv(name))
        add_text(variables, name, value);
}

static void free_owned_texts(struct texts *texts) {
    for (size_t i = 0; i < texts->count; i++)
        free((char *)texts->items[i]);
    free(texts->items);
}

static bool tests_nccl_on_one_gpu(const struct settings *settings) {
    const char *flag = getenv(ENV_TEST_NCCL);
    return settings->gpu.path == GPU_PATH_NCCL && flag && strcmp(flag, "1") == 0;
}

static void add_job_variables(struct texts *variables, const struct worker_recipe *worker) {
    char *settings_text = settings_dump(worker->settings);
    add_text(variables, ENV_SETTINGS, settings_text);
    free(settings_text);
    add_text(variables, ENV_CHANNEL, worker->channel);
    add_text(variables, ENV_WORKER, worker->name);
    add_number(variables, ENV_ORDINAL, worker->ordinal);
    add_number(variables, ENV_NAMED, worker->named);
    add_number(variables, ENV_ATTEMPT, worker->attempt);
    add_number(variables, ENV_HOST_WORKER_COUNT, worker->host_worker_count);
    if (tests_nccl_on_one_gpu(worker->settings))
        add_text(variables, "NCCL_HOSTID", worker->name);
}

/* As torchrun sets them. Where the ranks are not known yet, they are those of a job of one machine,
 * and the PyTorch binding corrects them. */
static void add_rank_variables(struct texts *variables, const struct worker_recipe *worker) {
    const struct launch_options *options = worker->options;
    bool is_static = options && !options->has_dynamic_ranks;
    uint64_t node_rank = is_static ? options->node_rank : 0;
    uint64_t node_count = is_static ? options->node_count : 1;
    add_number(variables, "RANK", node_rank * worker->workers + worker->ordinal);
    add_number(variables, "ROLE_RANK", node_rank * worker->workers + worker->ordinal);
    add_number(variables, "WORLD_SIZE", node_count * worker->workers);
    add_number(variables, "ROLE_WORLD_SIZE", node_count * worker->workers);
    add_number(variables, "LOCAL_RANK",
               options && options->has_virtual_local_rank ? 0 : worker->ordinal);
    add_number(variables, "LOCAL_WORLD_SIZE", worker->workers);
    add_number(variables, "GROUP_RANK", node_rank);
    add_number(variables, "GROUP_WORLD_SIZE", node_count);
    add_number(variables, "TORCHELASTIC_RESTART_COUNT", worker->restarts);
}

static void add_run_variables(struct texts *variables, const struct worker_recipe *worker) {
    add_text(variables, "ROLE_NAME", "default");
    add_text(variables, "TORCHELASTIC_RUN_ID", worker->settings->name);
    add_unless_set(variables, "MASTER_ADDR", "127.0.0.1");
    add_unless_set(variables, "MASTER_PORT", "29500");
}

/* The worker's one entry of CUDA_VISIBLE_DEVICES, which is empty if there are too few. */
static void add_visible_device(struct texts *variables, uint64_t local_rank) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    char *devices = copy_text(visible ? visible : decimal(local_rank).text), *rest = devices;
    for (uint64_t i = 0; visible && i < local_rank; i++)
        strsep(&rest, ",");
    add_text(variables, "CUDA_VISIBLE_DEVICES", rest ? strsep(&rest, ",") : "");
    free(devices);
}

static void add_launch_variables(struct texts *variables, const struct worker_recipe *worker) {
    const struct launch_options *options = worker->options;
    add_text(variables, ENV_LAUNCH, "1");
    if (options->has_dynamic_ranks)
        add_text(variables, ENV_DYNAMIC_RANKS, "1");
    add_text(variables, "ROLE_NAME", options->role);
    add_text(variables, "MASTER_ADDR", options->master.host);
    add_number(variables, "MASTER_PORT", options->master.port);
    add_text(variables, "TORCHELASTIC_RUN_ID", options->run_id);
    add_number(variables, "TORCHELASTIC_MAX_RESTARTS", options->max_restarts);
    /* Nothing listens on MASTER_PORT unless rank 0 does. */
    add_text(variables, "TORCHELASTIC_USE_AGENT_STORE", "False");
    add_unless_set(variables, "TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
}

static void add_thread_variables(struct texts *variables, const struct worker_recipe *worker) {
    uint64_t thread_count = worker->settings->workers.threads;
    if (!worker->options || worker->options->has_explicit_threads) {
        add_number(variables, "OPENBLAS_NUM_THREADS", thread_count);
        add_number(variables, "OMP_NUM_THREADS", thread_count);
        add_number(variables, "MKL_NUM_THREADS", thread_count);
    } else if (worker->workers > 1) {
        add_unless_set(variables, "OMP_NUM_THREADS", "1");
    }
}

static void add_library_variables(struct texts *variables) {
    /* Python holds back what it prints to a file, and loses it when it is killed. */
    add_unless_set(variables, "PYTHONUNBUFFERED", "1");
    /* A vocabulary made from a set of strings would have another order on every worker. */
    add_unless_set(variables, "PYTHONHASHSEED", "0");
    /* Whatever `device` says: a PyTorch script chooses its own. */
    add_unless_set(variables, ENV_NCCL_CHUNK, NCCL_CHUNK_BYTES);
}

/* torchrun replaces ${local_rank} in the script's arguments. */
static void add_arguments(struct texts *arguments, const struct worker_recipe *worker) {
    const struct decimal local_rank = decimal(worker->ordinal);
    const char *const pairs[] = {worker->options ? "local_rank" : NULL, local_rank.text, NULL};
    for (const char *const *argument = worker->command; *argument; argument++)
        texts_add(arguments, template_expand(*argument, pairs));
}

/* Those that are equal for all workers and attempts. */
static void add_common_variables(struct texts *variables, const struct worker_recipe *worker) {
    if (worker->options)
        add_launch_variables(variables, worker);
    else
        add_run_variables(variables, worker);
    add_thread_variables(variables, worker);
    add_library_variables(variables);
    if (worker->import_plan)
        add_text(variables, ENV_IMPORT_PLAN, worker->import_plan);
}

/* Frees `variables`. */
static bool start_process(struct process *process, const struct worker_recipe *worker,
                          struct texts *variables, const int *inherited, struct error *error) {
    struct texts arguments = {0};
    add_arguments(&arguments, worker);
    add_common_variables(variables, worker);
    const struct process_recipe recipe = {
        .arguments = arguments.items,
        .variables = variables->items,
        .inherited = inherited,
        .inherited_count = inherited != NULL,
        .output = worker->output,
        .standard_output = worker->standard_output,
        .receives_sighup = worker->options && sigismember(&worker->options->stop_signals, SIGHUP),
    };
    bool started =
        (worker->fork_server && fork_request_start(process, &recipe, worker->fork_server)) ||
        process_start(process, &recipe, error);
    free_owned_texts(&arguments);
    free_owned_texts(variables);
    return started;
}

bool worker_process_start(struct process *process, const struct worker_recipe *worker,
                          struct error *error) {
    struct texts variables = {0};
    add_job_variables(&variables, worker);
    add_rank_variables(&variables, worker);
    if (worker->options && worker->options->has_virtual_local_rank)
        add_visible_device(&variables, worker->ordinal);
    return start_process(process, worker, &variables, NULL, error);
}

bool worker_process_start_server(struct process *process, const struct worker_recipe *worker,
                                 int socket, struct error *error) {
    struct texts variables = {0};
    add_number(&variables, ENV_FORK_SERVER, socket);
    return start_process(process, worker, &variables, &socket, error);
}
