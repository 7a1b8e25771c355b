#include "common/settings/table.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>

#define AT(field) .offset = offsetof(struct settings, field)
#define LONGEST(field) .most = (sizeof((struct settings *)0)->field - 1)
#define RANGE(low, high) .least = (low), .most = (high)

#define COUNT(field, low, high) AT(field), TYPE_WHOLE, MEASURE_COUNT, RANGE(low, high)
#define SIZE(field, low, high) AT(field), TYPE_WHOLE, MEASURE_SIZE, RANGE(low, high)
#define DURATION(field, low) AT(field), TYPE_WHOLE, MEASURE_DURATION, RANGE(low, WEEK_MS)
#define BOOLEAN(field) AT(field), TYPE_BOOLEAN
#define CHOICE(field, names) AT(field), TYPE_CHOICE, .choices = (names)
#define TEXT(field, shortest) AT(field), TYPE_TEXT, .least = (shortest), LONGEST(field)
#define PATH(field) AT(field), TYPE_PATH, LONGEST(field)

#define MILLION UINT64_C(1000000)
#define BILLION (1000 * MILLION)
#define WEEK_MS (7 * 24 * 3600 * 1000)
#define MAX_WORKERS (MAX_HOSTS * MAX_WORKERS_PER_HOST)

static const char *const DEVICES[] = {[DEVICE_CPU] = "cpu", [DEVICE_CUDA] = "cuda", NULL};
static const char *const BATCH_MODES[] = {
    [BATCH_FIXED] = "fixed", [BATCH_PER_WORKER] = "per_worker", NULL};
static const char *const FAILURE_POLICIES[] = {
    [ON_FAILURE_SHRINK] = "shrink", [ON_FAILURE_REPLACE] = "replace", NULL};
static const char *const COMPRESSIONS[] = {
    [COMPRESSION_NONE] = "none", [COMPRESSION_BF16] = "bf16", NULL};
static const char *const ORDERS[] = {[SUM_ORDER_FIXED] = "fixed", [SUM_ORDER_ANY] = "any", NULL};
static const char *const GPU_PATHS[] = {[GPU_PATH_AUTO] = "auto",
                                        [GPU_PATH_SHARED] = "shared",
                                        [GPU_PATH_NCCL] = "nccl",
                                        [GPU_PATH_STAGED] = "staged",
                                        NULL};
static const char *const LOG_FORMATS[] = {[LOG_TEXT] = "text", [LOG_JSON] = "json", NULL};
static const char *const ECHOES[] = {
    [ECHO_ONE] = "one", [ECHO_ALL] = "all", [ECHO_NONE] = "none", NULL};

const struct setting SETTINGS[] = {
    {"name", "job", SCOPE_FIXED, "What the job is called.", TEXT(name, 1)},
    {"seed", "0", SCOPE_FIXED, "Decides the order of the samples and every random seed.",
     COUNT(seed, 0, UINT64_MAX)},
    {"steps", "0", SCOPE_FIXED, "The job ends after this many steps. 0 leaves it to `epochs`.",
     COUNT(steps, 0, MAX_STEPS)},
    {"epochs", "0", SCOPE_FIXED,
     "The job ends after this many passes over the data, or after `steps` if that comes first. "
     "With both at 0 it runs one epoch, or 100 steps if there is no data set.",
     COUNT(epochs, 0, BILLION)},
    {"hosts", "1", SCOPE_HOST, "Hosts to start on this machine. They talk over TCP.",
     COUNT(hosts, 1, MAX_HOSTS)},
    {"device", "cpu", SCOPE_HOST, "Where workers keep their tensors.", CHOICE(device, DEVICES)},
    {"ignore", "[]", SCOPE_FIXED,
     "Parameters and buffers that match one of these shell patterns, under any of their names, "
     "stay local to each worker.",
     AT(ignore), TYPE_PATTERNS},
    {"buffers", "[]", SCOPE_LIVE,
     "How the shares' buffers become one. The first rule whose shell pattern matches a buffer's "
     "name applies: `first` (the default), `mean`, `sum`, `delta`, `min`, `max`, `local`, "
     "`batch_norm` or `plugin`. docs/buffers.md has the other keys of a rule.",
     AT(buffer_rules), TYPE_RULES, .affects_results = true},

    {"workers.count", "2", SCOPE_LIVE, "Workers on each host. A host with 0 only serves chunks.",
     COUNT(workers.count, 0, MAX_WORKERS_PER_HOST),
     .old_variables = {{.name = "PET_NPROC_PER_NODE"}}},
    {"workers.min", "1", SCOPE_FIXED, "The fewest workers, over all hosts, that the job runs with.",
     COUNT(workers.min, 1, MAX_WORKERS)},
    {"workers.restart", "true", SCOPE_HOST, "Start a new worker in place of one that dies.",
     BOOLEAN(workers.restart)},
    {"workers.warm_start", "true", SCOPE_HOST,
     "Restart the ranks of a torchrun script by forking a process that has imported PyTorch.",
     BOOLEAN(workers.warm_start)},
    {"workers.on_failure", "shrink", SCOPE_HOST,
     "What the death of a rank does to a torchrun script. `replace`, which such a script proposes, "
     "keeps every rank and the world size. `shrink` renumbers the survivors.",
     CHOICE(workers.on_failure, FAILURE_POLICIES)},
    {"workers.threads", "1", SCOPE_FIXED,
     "Compute threads in each worker. Another number may give other bits.",
     COUNT(workers.threads, 1, 1024)},
    {"workers.start_timeout", "30s", SCOPE_HOST,
     "How long to wait for every worker before starting with as few as `workers.min`.",
     DURATION(workers.start_timeout_ms, 0)},
    {"workers.check_data", "true", SCOPE_HOST,
     "Compare a sample of this host's data with that of the job and of its checkpoint.",
     BOOLEAN(workers.check_data)},
    {"workers.crash_limit", "5", SCOPE_LIVE,
     "Deaths in one share of one step before the job writes a checkpoint and stops.",
     COUNT(workers.crash_limit, 1, MILLION)},

    {"batch.size", "256", SCOPE_FIXED, "Samples in a step, over all workers.",
     COUNT(batch.size, 1, BILLION)},
    {"batch.shares", "8", SCOPE_FIXED,
     "Parts that a batch is cut into, and so the most workers that compute at once.",
     COUNT(batch.shares, 1, MAX_SHARES)},
    {"batch.shuffle", "true", SCOPE_FIXED, "Take the samples in a new order each epoch.",
     BOOLEAN(batch.shuffle)},
    {"batch.drop_last", "false", SCOPE_FIXED, "Leave out an epoch's short last batch.",
     BOOLEAN(batch.drop_last)},
    {"batch.mode", "fixed", SCOPE_FIXED,
     "`per_worker` gives each worker one share and leaves the data to the trainer. See "
     "`workers.on_failure`.",
     CHOICE(batch.mode, BATCH_MODES)},

    {"membership.lease", "2s", SCOPE_LIVE, "Silence after which a process is evicted.",
     DURATION(membership.lease_ms, 20)},
    {"membership.stall", "10m", SCOPE_LIVE,
     "Time without progress after which a worker that still sends heartbeats is evicted, and "
     "a checkpoint's write fails.",
     DURATION(membership.stall_ms, 20)},
    {"membership.expected_hosts", "0", SCOPE_HOST,
     "Hosts, on all machines, that the job waits for at its start. It starts with fewer only if "
     "you set `workers.min`. 0 waits for `hosts` hosts, up to `workers.start_timeout`.",
     COUNT(membership.expected_hosts, 0, MAX_HOSTS)},

    {"network.listen", "127.0.0.1", SCOPE_HOST, "The address that this host listens on.",
     TEXT(network.listen, 1)},
    {"network.port", "0", SCOPE_HOST, "The port where other hosts join. 0 takes any free one.",
     COUNT(network.port, 0, UINT16_MAX)},
    {"network.advertise", "", SCOPE_HOST,
     "The address where other hosts reach this one, if that is not `network.listen`.",
     TEXT(network.advertise, 0)},
    {"network.secret_file", "", SCOPE_HOST,
     "Holds the secret that a job's hosts share. If empty, one is made in the run directory.",
     PATH(network.secret_file)},
    {"network.encrypt_tensors", "true", SCOPE_FIXED, "Encrypt tensors that travel between hosts.",
     BOOLEAN(network.encrypt_tensors)},

    {"reducer.bucket_size", "25MiB", SCOPE_LIVE,
     "Gradients are reduced in buckets of about this size. 0 gives each gradient its own. "
     "A list gives the sizes of the first buckets, and its last size repeats.",
     AT(reducer.bucket_bytes), TYPE_CAPS, MEASURE_SIZE, RANGE(0, 1024 * GIB)},
    {"reducer.chunk_size", "1MiB", SCOPE_LIVE, "The most that travels between hosts at once.",
     SIZE(reducer.chunk_bytes, 128, MIB)},
    {"reducer.budget", "8MiB", SCOPE_LIVE, "Gradient bytes that a host may have in flight.",
     SIZE(reducer.budget_bytes, 1, GIB)},
    {"reducer.threads", "0", SCOPE_HOST, "Threads that sum gradients. 0 is automatic.",
     COUNT(reducer.threads, 0, 256)},
    {"reducer.compression", "none", SCOPE_LIVE,
     "`bf16` rounds every partial sum of f32 gradients to 16 bits, so fewer bytes travel.",
     CHOICE(reducer.compression, COMPRESSIONS), .affects_results = true},
    {"reducer.order", "fixed", SCOPE_LIVE,
     "`any` uses ncclAllReduce on the NCCL path, and gives up equal bits across group sizes.",
     CHOICE(reducer.order, ORDERS), .affects_results = true},

    {"gpu.path", "auto", SCOPE_FIXED,
     "How GPU gradients are reduced: in the memory of one `shared` GPU, over `nccl`, or `staged` "
     "through host memory.",
     CHOICE(gpu.path, GPU_PATHS)},
    {"gpu.pool", "true", SCOPE_HOST, "Take gradient slots from NCCL's allocator.",
     BOOLEAN(gpu.pool), .old_variables = {{"DDP_DISABLE_COMM_MEM", .negated = true}}},
    {"gpu.timeout", "30s", SCOPE_HOST, "How long forming or aborting an NCCL group may take.",
     DURATION(gpu.timeout_ms, 1)},

    {"checkpoint.every", "1000", SCOPE_LIVE,
     "Steps between checkpoints. 0 leaves them to `checkpoint.interval`.",
     COUNT(checkpoint.every, 0, MAX_STEPS)},
    {"checkpoint.interval", "10m", SCOPE_LIVE,
     "The first commit this long after the last checkpoint also writes one. 0 turns that off.",
     DURATION(checkpoint.interval_ms, 0)},
    {"checkpoint.keep", "3", SCOPE_LIVE, "How many of the newest checkpoints are kept.",
     COUNT(checkpoint.keep, 1, MILLION)},

    {"http.enabled", "true", SCOPE_HOST,
     "Membership serves probes, metrics, the status and the report over HTTP.",
     BOOLEAN(http.enabled)},
    {"http.listen", "127.0.0.1", SCOPE_HOST,
     "The address that it serves on. Beyond loopback, whoever can reach it may read.",
     TEXT(http.listen, 1)},
    {"http.port", "0", SCOPE_HOST, "The port that it serves on. 0 takes any free one.",
     COUNT(http.port, 0, UINT16_MAX)},
    {"http.other_users", "false", SCOPE_HOST,
     "On loopback, let this machine's other users read more than the probes.",
     BOOLEAN(http.other_users)},

    {"log.format", "text", SCOPE_HOST,
     "`json` makes each line that `reknit run` prints, and that its services log, a JSON object.",
     CHOICE(log.format, LOG_FORMATS)},
    {"log.echo", "one", SCOPE_HOST,
     "Whose output `reknit run` shows: that of the `one` worker that has run longest, of `all` "
     "with their names, or of `none`.",
     CHOICE(log.echo, ECHOES)},
    {"log.max_size", "16MiB", SCOPE_HOST,
     "A log that outgrows this replaces its older part, NAME.log.1, and starts again.",
     SIZE(log.max_bytes, 4 * KIB, GIB)},

    {"history.max_size", "64MiB", SCOPE_HOST,
     "A history that outgrows this is set aside as a numbered part, and starts again.",
     SIZE(history.max_bytes, 4 * KIB, 1024 * GIB)},
    {"history.keep", "3", SCOPE_HOST,
     "How many of the newest parts are kept whole. Older ones are thinned into one file.",
     COUNT(history.keep, 1, 256)},

    {"trainer.data", "", SCOPE_HOST,
     "A folder of IDX files for the built-in trainer. If empty, it makes up a small task.",
     PATH(trainer.data)},
    {"trainer.hidden", "[256, 128]", SCOPE_FIXED,
     "Widths of the hidden layers. `256,128` and a single number work too.", AT(trainer.hidden),
     TYPE_WIDTHS, RANGE(1, MILLION)},
    {"trainer.dropout", "0.1", SCOPE_FIXED, "The chance that a hidden unit is dropped.",
     AT(trainer.dropout), TYPE_FRACTION},
    {"trainer.learning_rate", "0.001", SCOPE_LIVE, "Adam's step size.", AT(trainer.learning_rate),
     TYPE_REAL, .affects_results = true},
    {"trainer.decay", "false", SCOPE_FIXED,
     "Lower the learning rate to zero over the job, along a cosine.", BOOLEAN(trainer.decay)},

    {CUSTOM_PREFIX "KEY", NULL, SCOPE_LIVE,
     "Any value for a trainer of your own, which reads it with `reknit_setting`.", AT(custom),
     TYPE_CUSTOM, LONGEST(custom[0].value), .affects_results = true},
};

const struct setting *const SETTINGS_END = SETTINGS + COUNT_OF(SETTINGS);
static_assert(COUNT_OF(SETTINGS) <= MAX_SETTINGS, "raise MAX_SETTINGS");

const struct setting *setting_find(const char *key) {
    for (const struct setting *setting = SETTINGS; setting < SETTINGS_END; setting++) {
        size_t compared = setting->type == TYPE_CUSTOM ? strlen(CUSTOM_PREFIX) : KEY_BYTES;
        if (strncmp(setting->key, key, compared) == 0)
            return setting;
    }
    return NULL;
}

size_t setting_section_length(const struct setting *setting) {
    const char *dot = strchr(setting->key, '.');
    return dot ? (size_t)(dot - setting->key) : 0;
}

bool setting_opens_section(const struct setting *setting) {
    size_t length = setting_section_length(setting);
    return length &&
           (setting == SETTINGS || strncmp(setting[-1].key, setting->key, length + 1) != 0);
}

bool setting_is_in(const struct setting *setting, const char *section) {
    size_t length = setting_section_length(setting);
    return length && strncmp(setting->key, section, length) == 0 && !section[length];
}

bool is_section(const char *key) {
    for (const struct setting *setting = SETTINGS; setting < SETTINGS_END; setting++)
        if (setting_is_in(setting, key))
            return true;
    return false;
}

struct phrase setting_variable(const char *key) {
    struct phrase name;
    snprintf(name.text, sizeof name.text, VARIABLE_PREFIX "%s", key);
    for (char *letter = name.text; *letter; letter++)
        if (*letter == '.' || *letter == '-')
            *letter = '_';
        else if (*letter >= 'a' && *letter <= 'z')
            *letter += 'A' - 'a';
    return name;
}

size_t setting_old_variable_count(const struct setting *setting) {
    size_t count = 0;
    while (count < MAX_OLD_VARIABLES && setting->old_variables[count].name)
        count++;
    return count;
}

size_t custom_find(const struct settings *settings, const char *name) {
    size_t index = 0;
    while (index < settings->custom_count && strcmp(settings->custom[index].key, name) != 0)
        index++;
    return index;
}
