#include <dirent.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/dtype.h"
#include "common/command/process.h"
#include "common/command/run_directory.h"
#include "common/io/files.h"
#include "common/io/job_file.h"
#include "common/settings/scalars.h"
#include "services/cli/bench_worker.h"
#include "services/cli/commands.h"
#include "services/cli/supervisor.h"

enum { FEWEST_TIMED_STEPS = 20, MOST_TIMED_STEPS = 1000 };
/* Of all shares' gradients over the timed steps: about half a second of memory traffic. */
#define TIMED_BYTES (8 * GIB)
#define MOST_BYTES (64 * GIB)

enum {
    OPTION_WORKERS = OPTION_OWN,
    OPTION_HOSTS,
    OPTION_BYTES,
    OPTION_TENSORS,
    OPTION_SHARES,
    OPTION_DTYPE,
};

static const char *const dtype_choices[] = {"f32", "bf16", NULL};
static const enum dtype dtypes[] = {DTYPE_F32, DTYPE_BF16};

struct bench_arguments {
    const char *kind;
    uint64_t workers, hosts, bytes, tensors, shares;
    int dtype_choice;
    bool json;
    struct texts overrides;
};

struct findings {
    double *step_ms;
    size_t step_count, step_capacity;
    uint64_t workers_verified;
    struct error mismatch;
};

static uint64_t parse_amount(const char *option, const char *text, enum measure measure,
                             uint64_t most, struct argp_state *state) {
    uint64_t amount = 0;
    struct error error;
    if (!scalar_parse_whole(text, measure, 1, most, &amount, &error))
        argp_failure(state, EXIT_BAD_INPUT, 0, "%s: %s", option, error.text);
    return amount;
}

static int parse_dtype(const char *text, struct argp_state *state) {
    int choice = 0;
    struct error error;
    if (!scalar_parse_choice(text, dtype_choices, &choice, &error))
        argp_failure(state, EXIT_BAD_INPUT, 0, "--dtype: %s", error.text);
    return choice;
}

static void check_arguments(const struct bench_arguments *arguments, struct argp_state *state) {
    if (strcmp(arguments->kind, "allreduce") != 0)
        argp_error(state, "there is no benchmark '%s'", arguments->kind);
    if (!arguments->workers || !arguments->bytes)
        argp_error(state, "--workers and --bytes are required");
    size_t element_bytes = dtype_bytes(dtypes[arguments->dtype_choice]);
    if (arguments->bytes % element_bytes != 0)
        argp_error(state, "--bytes must be a multiple of %zu, the size of one %s", element_bytes,
                   dtype_choices[arguments->dtype_choice]);
    if (arguments->tensors > arguments->bytes / element_bytes)
        argp_error(state, "--tensors needs at least %zu of --bytes for each", element_bytes);
    if (arguments->workers * arguments->hosts * arguments->shares > MAX_SHARES)
        argp_error(state, "--hosts times --workers times --shares must be at most %d", MAX_SHARES);
}

static error_t parse_option(int key, char *argument, struct argp_state *state) {
    struct bench_arguments *arguments = state->input;
    switch (key) {
    case OPTION_WORKERS:
        arguments->workers =
            parse_amount("--workers", argument, MEASURE_COUNT, MAX_WORKERS_PER_HOST, state);
        return 0;
    case OPTION_HOSTS:
        arguments->hosts = parse_amount("--hosts", argument, MEASURE_COUNT, MAX_HOSTS, state);
        return 0;
    case OPTION_BYTES:
        arguments->bytes = parse_amount("--bytes", argument, MEASURE_SIZE, MOST_BYTES, state);
        return 0;
    case OPTION_TENSORS:
        arguments->tensors = parse_amount("--tensors", argument, MEASURE_COUNT, MAX_TENSORS, state);
        return 0;
    case OPTION_SHARES:
        arguments->shares = parse_amount("--shares", argument, MEASURE_COUNT, MAX_SHARES, state);
        return 0;
    case OPTION_DTYPE:
        arguments->dtype_choice = parse_dtype(argument, state);
        return 0;
    case OPTION_SET:
        texts_add(&arguments->overrides, argument);
        return 0;
    case OPTION_JSON:
        arguments->json = true;
        return 0;
    case ARGP_KEY_END:
        check_arguments(arguments, state);
        return 0;
    default:
        return parse_operand(key, argument, state, &arguments->kind);
    }
}

static const struct argp parser = {
    .options =
        (const struct argp_option[]){
            {"workers", OPTION_WORKERS, "N", 0, "Workers on each host", 0},
            {"hosts", OPTION_HOSTS, "H", 0, "Hosts on this machine, talking over TCP (default: 1)",
             0},
            {"bytes", OPTION_BYTES, "B", 0, "Size of the gradient, such as 25MiB", 0},
            {"tensors", OPTION_TENSORS, "T", 0, "Tensors that it is cut into (default: 1)", 0},
            {"shares", OPTION_SHARES, "S", 0, "Shares for each worker (default: 1)", 0},
            {"dtype", OPTION_DTYPE, "TYPE", 0, "f32 or bf16 (default: f32)", 0},
            SET_OPTION,
            JSON_OPTION,
            {0},
        },
    .parser = parse_option,
    .args_doc = "allreduce",
    .doc = "Times whole committed steps of a real job whose gradients are already in their slots, "
           "or, with several shares a worker, in its own memory. "
           "Every worker checks every element of its result, before and after the timed steps.",
};

/* The user's overrides come last, and so win. */
static bool make_settings(const struct bench_arguments *arguments, struct settings *settings,
                          struct error *error) {
    uint64_t workers = arguments->workers * arguments->hosts;
    uint64_t shares = workers * arguments->shares;
    uint64_t timed_steps =
        MIN(MAX(TIMED_BYTES / (arguments->bytes * shares), FEWEST_TIMED_STEPS), MOST_TIMED_STEPS);
    const struct {
        const char *key;
        uint64_t value;
    } own[] = {
        {"hosts", arguments->hosts},
        {"workers.count", arguments->workers},
        {"workers.min", workers},
        {"batch.shares", shares},
        {"batch.size", shares},
        {"checkpoint.every", 0},
        {"steps", BENCH_WARM_UP_STEPS + timed_steps + BENCH_COOL_DOWN_STEPS},
    };
    char texts[COUNT_OF(own)][NAME_BYTES];
    struct texts overrides = {0};
    for (size_t i = 0; i < COUNT_OF(own); i++) {
        snprintf(texts[i], sizeof texts[i], "%s=%" PRIu64, own[i].key, own[i].value);
        texts_add(&overrides, texts[i]);
    }
    texts_add_all(&overrides, &arguments->overrides);
    bool made = job_file_load(settings, NULL, overrides.items, overrides.count, error);
    free(overrides.items);
    if (made &&
        (settings->hosts != arguments->hosts || settings->workers.count != arguments->workers))
        return fail(error, "give the numbers of hosts and workers with --hosts and --workers");
    return made;
}

static void take_report(struct findings *findings, json_t *report) {
    int verified;
    const char *mismatch;
    json_t *step_ms;
    if (json_unpack(report, "{si ss so}", "verified", &verified, "mismatch", &mismatch, "step_ms",
                    &step_ms) != 0)
        return;
    findings->workers_verified += verified > 0;
    if (*mismatch)
        error_set(&findings->mismatch, "a sum is wrong at %s", mismatch);
    findings->step_ms = reserve(findings->step_ms, &findings->step_capacity,
                                findings->step_count + json_array_size(step_ms), sizeof(double));
    for (size_t i = 0; i < json_array_size(step_ms); i++)
        findings->step_ms[findings->step_count++] = json_number_value(json_array_get(step_ms, i));
}

static bool gather(struct findings *findings, const char *directory, uint64_t workers,
                   struct error *error) {
    DIR *listing = opendir(directory);
    if (!listing)
        return fail_errno(error, "cannot read %s", directory);
    for (const struct dirent *entry; (entry = readdir(listing));) {
        if (strncmp(entry->d_name, BENCH_REPORT_PREFIX, strlen(BENCH_REPORT_PREFIX)) != 0)
            continue;
        json_t *report = run_file_load(directory, entry->d_name);
        take_report(findings, report);
        json_decref(report);
    }
    closedir(listing);
    if (*findings->mismatch.text)
        return fail(error, "%s", findings->mismatch.text);
    if (findings->workers_verified < workers)
        return fail(error, "only %" PRIu64 " of %" PRIu64 " workers verified their sums",
                    findings->workers_verified, workers);
    return findings->step_count > 0 || fail(error, "the job was too short to time a step");
}

static int ascending(const void *first, const void *second) {
    double a = *(const double *)first, b = *(const double *)second;
    return (a > b) - (a < b);
}

static void print_figures(const struct bench_arguments *arguments, struct findings *findings) {
    double *step_ms = findings->step_ms;
    size_t count = findings->step_count;
    qsort(step_ms, count, sizeof *step_ms, ascending);
    double median_ms = (step_ms[(count - 1) / 2] + step_ms[count / 2]) / 2;
    json_t *figures =
        json_pack("{sf sf sf sI sI sI sI sI sI ss sb}", "median_ms", median_ms, "min_ms",
                  step_ms[0], "p90_ms", step_ms[divide_up(9 * count, 10) - 1], "steps",
                  (json_int_t)count, "workers", (json_int_t)arguments->workers, "hosts",
                  (json_int_t)arguments->hosts, "bytes", (json_int_t)arguments->bytes, "tensors",
                  (json_int_t)arguments->tensors, "shares", (json_int_t)arguments->shares, "dtype",
                  dtype_choices[arguments->dtype_choice], "verified", true);
    size_t format = JSON_ENCODE_ANY | JSON_REAL_PRECISION(5);
    if (arguments->json) {
        json_dumpf(figures, stdout, format);
        putchar('\n');
    } else {
        const char *key;
        json_t *value;
        json_object_foreach(figures, key, value) {
            printf("%-10s ", key);
            json_dumpf(value, stdout, format);
            putchar('\n');
        }
    }
    json_decref(figures);
}

static int measure(const struct bench_arguments *arguments, const struct settings *settings,
                   const char *directory) {
    struct error error;
    char program[PATH_MAX], elements[NAME_BYTES], tensors[NAME_BYTES];
    if (!program_beside("reknit", program, &error))
        return complain(EXIT_TOOL_FAILED, &error);
    enum dtype dtype = dtypes[arguments->dtype_choice];
    snprintf(elements, sizeof elements, "%" PRIu64, arguments->bytes / dtype_bytes(dtype));
    snprintf(tensors, sizeof tensors, "%" PRIu64, arguments->tensors);
    int status = supervise(&(struct launch){
        .settings = settings,
        .overrides = &arguments->overrides,
        .directory = directory,
        .command = (const char *[]){program, BENCH_WORKER_COMMAND, directory, elements, tensors,
                                    dtype_name(dtype), NULL},
        .quiet = true,
    });
    if (status != EXIT_OK)
        return status;

    struct findings findings = {0};
    bool sound = gather(&findings, directory, arguments->workers * arguments->hosts, &error);
    if (sound)
        print_figures(arguments, &findings);
    free(findings.step_ms);
    return sound ? finish_output() : complain(EXIT_JOB_FAILED, &error);
}

static int bench(const struct bench_arguments *arguments) {
    struct settings settings;
    struct error error;
    if (!make_settings(arguments, &settings, &error))
        return complain(EXIT_BAD_INPUT, &error);

    const char *parent = getenv("TMPDIR");
    char directory[PATH_MAX];
    snprintf(directory, sizeof directory, "%s/reknit-bench-XXXXXX",
             parent && *parent ? parent : P_tmpdir);
    if (!mkdtemp(directory)) {
        error_set_errno(&error, "cannot make %s", directory);
        return complain(EXIT_TOOL_FAILED, &error);
    }
    int status = measure(arguments, &settings, directory);
    if (!tree_remove(directory, &error))
        complain(EXIT_TOOL_FAILED, &error);
    return status;
}

int command_bench(int argc, char **argv) {
    struct bench_arguments arguments = {.hosts = 1, .tensors = 1, .shares = 1};
    argp_parse(&parser, argc, argv, 0, NULL, &arguments);
    int status = bench(&arguments);
    free(arguments.overrides.items);
    return supervisor_exit_status(status);
}
