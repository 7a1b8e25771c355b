/* `reknit launch`: turns torchrun's flags into a job's settings and a worker command. */
#include <ctype.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/command/output.h"
#include "common/command/process.h"
#include "common/io/files.h"
#include "common/io/job_file.h"
#include "common/settings/scalars.h"
#include "services/cli/commands.h"
#include "services/cli/launch_nodes.h"
#include "services/cli/python_command.h"
#include "services/cli/supervisor.h"

static const char COUNT_DEVICES_CODE[] =
    "import sys; from torch.distributed.run import determine_local_world_size as count; "
    "print(count(sys.argv[1]))";

struct job {
    struct launch_flags flags;
    bool runs_membership;
    struct settings settings;
    struct texts overrides; /* owns its strings */
    struct texts command;
    char interpreter[PATH_MAX], directory[PATH_MAX];
};

/* ---- The command */

static bool build_command(struct job *job, struct error *error) {
    const struct launch_flags *flags = &job->flags;
    const char *script = flags->script.items[0];
    if (flags->is_executable) {
        if (python_convert_command(&job->command, flags->script.items))
            return true;
        texts_add_all(&job->command, &flags->script);
        return !flags->options.has_dynamic_ranks ||
               fail(error, "--no-python on several nodes needs a static rendezvous: use "
                           "--node-rank, --master-addr and the same --nproc-per-node on each");
    }
    if (!flags->is_module && access(script, R_OK) != 0)
        return fail_errno(error, "cannot read the script %s", script);
    if (!python_find_interpreter(job->interpreter, error))
        return false;
    python_add_runner(&job->command, job->interpreter);
    if (flags->is_module)
        texts_add(&job->command, "-m");
    texts_add_all(&job->command, &flags->script);
    return true;
}

/* Only PyTorch knows which devices its build can use. */
static bool count_devices(const char *device_type, char count[LAST_LINE_BYTES],
                          struct error *error) {
    char interpreter[PATH_MAX];
    if (!python_find_interpreter(interpreter, error))
        return false;
    struct output output = output_open(memfd_create("reknit-device-count", MFD_CLOEXEC));
    const struct process_recipe recipe = {
        .arguments =
            (const char *[]){interpreter, "-u", "-c", COUNT_DEVICES_CODE, device_type, NULL},
        .output = output.log,
    };
    struct process process;
    int wait_status = -1;
    processes_prepare();
    if (process_start(&process, &recipe, error)) {
        waitpid(process.pid, &wait_status, 0);
        process_release(&process);
        output_last_line(&output, count);
        error_set(error, "%s", count);
    }
    output_close(&output);
    return wait_status == 0;
}

static bool parse_process_count(const char *text, uint64_t *count, struct error *error) {
    char device_count[LAST_LINE_BYTES];
    bool is_device_type = isalpha((unsigned char)*text);
    return ((!is_device_type || count_devices(text, device_count, error)) &&
            scalar_parse_whole(is_device_type ? device_count : text, MEASURE_COUNT, 1,
                               MAX_WORKERS_PER_HOST, count, error)) ||
           fail_within(error, "--nproc-per-node %s", text);
}

/* ---- The settings */

static PRINTF_LIKE(2, 3) void add_override(struct job *job, const char *format, ...) {
    char override[PATH_MAX + NAME_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(override, sizeof override, format, arguments);
    va_end(arguments);
    texts_add(&job->overrides, copy_text(override));
}

static bool load_settings(struct job *job, struct error *error) {
    return job_file_load(&job->settings, job->flags.job_file, job->overrides.items,
                         job->overrides.count, error);
}

static bool is_explicit(const struct job *job, const char *key) {
    return settings_is_explicit(&job->settings, key);
}

static bool add_flag_overrides(struct job *job, struct error *error) {
    const struct launch_flags *flags = &job->flags;
    for (size_t i = 0; i < flags->overrides.count; i++)
        texts_add(&job->overrides, copy_text(flags->overrides.items[i]));
    if (flags->process_count) {
        uint64_t count;
        if (!parse_process_count(flags->process_count, &count, error))
            return false;
        add_override(job, "workers.count=%" PRIu64, count);
    }
    /* The settings would read it too, and accept only a number. */
    unsetenv("PET_NPROC_PER_NODE");
    if (flags->max_nodes > 1)
        add_override(job, "network.port=%u", flags->endpoint.port);
    if (flags->max_nodes > 1 && flags->local_address)
        add_override(job, "network.advertise=%s", flags->local_address);
    return true;
}

static bool add_multinode_defaults(struct job *job, struct error *error) {
    const struct launch_flags *flags = &job->flags;
    if (job->settings.hosts > 1)
        return fail(error, "hosts is %" PRIu64 ", but each of several nodes is one host",
                    job->settings.hosts);
    if (!is_explicit(job, "network.secret_file")) {
        char path[PATH_MAX];
        if (!launch_find_default_secret(path, error))
            return false;
        add_override(job, "network.secret_file=%s", path);
    }
    if (job->runs_membership && !is_explicit(job, "network.listen"))
        add_override(job, "network.listen=%s", launch_get_listen_host(&flags->endpoint));
    if (flags->options.has_dynamic_ranks && !is_explicit(job, "membership.expected_hosts"))
        add_override(job, "membership.expected_hosts=%" PRIu64, flags->max_nodes);
    bool has_last_call =
        job->runs_membership && !flags->is_static && flags->min_nodes < flags->max_nodes;
    if (!is_explicit(job, "workers.start_timeout"))
        add_override(job, "workers.start_timeout=%" PRIu64 "s",
                     has_last_call ? flags->last_call_timeout_seconds
                                   : flags->join_timeout_seconds);
    return true;
}

/* These apply to the settings that the user has not set. */
static bool add_defaults(struct job *job, struct error *error) {
    struct launch_flags *flags = &job->flags;
    bool has_count = is_explicit(job, "workers.count");
    uint64_t local_count = job->settings.hosts * (has_count ? job->settings.workers.count : 1);
    if (!local_count)
        return fail(error, "workers.count is 0, but reknit launch needs a worker on each node");
    if (!has_count)
        add_override(job, "workers.count=1");
    if (flags->rendezvous_id && !is_explicit(job, "name"))
        add_override(job, "name=%s", flags->options.run_id);

    /* workers.min must be equal on all nodes, which verifies the ranks of a static rendezvous. */
    uint64_t minimum = local_count * (flags->is_static ? flags->max_nodes : flags->min_nodes);
    if (is_explicit(job, "workers.min"))
        flags->options.has_dynamic_ranks = flags->max_nodes > 1;
    else if (!flags->options.has_dynamic_ranks || flags->min_nodes < flags->max_nodes)
        add_override(job, "workers.min=%" PRIu64, minimum);
    flags->options.has_explicit_threads = is_explicit(job, "workers.threads");
    flags->options.streams.is_plain =
        !is_explicit(job, "log.echo") && job->settings.log.format != LOG_JSON;
    return flags->max_nodes == 1 || add_multinode_defaults(job, error);
}

/* ---- The run */

/* Every node is given the same --dir, which may be on a shared file system. */
static bool choose_directory(struct job *job, struct error *error) {
    const char *directory = job->flags.directory, *temporary = getenv("TMPDIR");
    if (directory && !*directory)
        return fail(error, "--dir is empty");
    if (directory && job->runs_membership) {
        SET_TEXT(job->directory, directory);
    } else if (directory) {
        snprintf(job->directory, PATH_MAX, "%s/node-%s", directory, job->flags.options.host_label);
    } else if (access(".", W_OK) != 0 && access("runs", W_OK) != 0) {
        snprintf(job->directory, PATH_MAX, "%s/reknit-XXXXXX", temporary ? temporary : "/tmp");
        if (!mkdtemp(job->directory))
            return fail_errno(error, "cannot create a run directory; use --dir");
        fprintf(stderr, "Run directory: %s\n", job->directory);
    }
    return true;
}

static bool prepare_job(struct job *job, int argc, char **argv, struct error *error) {
    if (!launch_flags_parse(&job->flags, argc, argv, error))
        return false;
    /* A reload reads the job file again. */
    if (!job->flags.job_file)
        job->flags.job_file = "/dev/null";
    return launch_configure_node(&job->flags, &job->runs_membership, error) &&
           add_flag_overrides(job, error) && load_settings(job, error) &&
           add_defaults(job, error) && load_settings(job, error) &&
           (!job->runs_membership || job_file_find_plugins(&job->settings, error)) &&
           build_command(job, error) && choose_directory(job, error);
}

static int run_job(const struct job *job) {
    warn_of_deprecated_variables();
    return supervise(&(struct launch){
        .settings = &job->settings,
        .job_file = job->flags.job_file,
        .overrides = &job->overrides,
        .directory = *job->directory ? job->directory : NULL,
        .join = job->runs_membership ? NULL : &job->flags.endpoint,
        .command = job->command.items,
        .options = &job->flags.options,
    });
}

int command_launch(int argc, char **argv) {
    struct job *job = allocate(1, sizeof *job);
    struct error error;
    int status =
        prepare_job(job, argc, argv, &error) ? run_job(job) : complain(EXIT_BAD_INPUT, &error);
    for (size_t i = 0; i < job->overrides.count; i++)
        free((char *)job->overrides.items[i]);
    free(job->overrides.items);
    free(job->command.items);
    launch_flags_free(&job->flags);
    free(job);
    return supervisor_exit_status(status);
}
