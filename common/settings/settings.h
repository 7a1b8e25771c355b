/* A job's settings. One table drives the job file, --set, the environment, help and the manual. */
#ifndef REKNIT_SETTINGS_SETTINGS_H
#define REKNIT_SETTINGS_SETTINGS_H

#include <limits.h>
#include <stdint.h>

#include "common/base/basics.h"
#include "common/base/error.h"

enum device_kind { DEVICE_CPU, DEVICE_CUDA };
enum batch_mode { BATCH_FIXED, BATCH_PER_WORKER };
enum failure_policy { ON_FAILURE_SHRINK, ON_FAILURE_REPLACE };
enum compression { COMPRESSION_NONE, COMPRESSION_BF16 };
enum sum_order { SUM_ORDER_FIXED, SUM_ORDER_ANY };
enum gpu_path { GPU_PATH_AUTO, GPU_PATH_SHARED, GPU_PATH_NCCL, GPU_PATH_STAGED };
enum log_format { LOG_TEXT, LOG_JSON };
enum log_echo { ECHO_ONE, ECHO_ALL, ECHO_NONE };
/* The values travel on the wire. */
enum policy {
    POLICY_FIRST,
    POLICY_MEAN,
    POLICY_SUM,
    POLICY_DELTA,
    POLICY_MIN,
    POLICY_MAX,
    POLICY_LOCAL,
    POLICY_BATCH_NORM,
    POLICY_PLUGIN,
    POLICY_COUNT
};
enum timing { AFTER_FORWARD, BEFORE_FORWARD };

enum {
    MAX_BUFFER_RULES = 64,
    MAX_PLUGINS = 8,
    MAX_IGNORE_PATTERNS = 64,
    MAX_BUCKET_CAPS = 16,
    MAX_CUSTOM_SETTINGS = 64,
    MAX_HIDDEN_LAYERS = 16,
    PATTERN_BYTES = 128,
};
#define MAX_STEPS UINT64_C(1000000000000)

/* A plain value: it may be copied, and owns nothing. Every choice field holds one of the enums
 * above, and every number is 64 bits wide, so that the table needs few types. */
struct settings {
    char name[NAME_BYTES];
    uint64_t seed;
    uint64_t steps;  /* 0: as many as `epochs` take */
    uint64_t epochs; /* 0: only `steps` counts */
    uint64_t hosts;
    int device;
    struct {
        uint64_t count, min, threads, crash_limit, start_timeout_ms;
        bool restart, warm_start, check_data;
        int on_failure;
    } workers;
    struct {
        uint64_t size, shares;
        bool shuffle, drop_last;
        int mode;
    } batch;
    struct {
        uint64_t lease_ms, stall_ms, expected_hosts;
    } membership;
    struct {
        char listen[256], advertise[256], secret_file[PATH_MAX];
        uint64_t port;
        bool encrypt_tensors;
    } network;
    struct {
        size_t first_cap_count;
        uint64_t first_caps[MAX_BUCKET_CAPS - 1]; /* of the first buckets, in bytes */
        uint64_t bucket_bytes;                    /* of every later one */
        uint64_t chunk_bytes, budget_bytes, threads;
        int compression, order;
    } reducer;
    struct {
        int path;
        bool pool;
        uint64_t timeout_ms;
    } gpu;
    size_t ignore_count;
    char ignore[MAX_IGNORE_PATTERNS][PATTERN_BYTES];
    size_t buffer_rule_count;
    struct buffer_rule {
        char match[PATTERN_BYTES];
        int policy, when;
        uint64_t every;
        double momentum; /* of batch_norm */
        size_t plugin;   /* the index in `plugins`, if that is the policy */
    } buffer_rules[MAX_BUFFER_RULES];
    size_t plugin_count;
    struct plugin_setting {
        char path[1024], argument[256];
    } plugins[MAX_PLUGINS];
    struct {
        uint64_t every, interval_ms, keep;
    } checkpoint;
    struct {
        char listen[256];
        uint64_t port;
        bool enabled, other_users;
    } http;
    struct {
        int format, echo;
        uint64_t max_bytes;
    } log;
    struct {
        uint64_t max_bytes, keep;
    } history;
    struct {
        char data[PATH_MAX];
        size_t hidden_count;
        uint64_t hidden[MAX_HIDDEN_LAYERS];
        double dropout, learning_rate;
        bool decay;
    } trainer;
    size_t custom_count;
    struct custom_setting {
        char key[NAME_BYTES], value[256];
    } custom[MAX_CUSTOM_SETTINGS];
    /* A bit for each setting that the user named. Only settings_resolve knows. */
    uint64_t named;
};

/* The number of workers that the job expects at its start, on all machines. */
static inline uint64_t settings_count_workers(const struct settings *settings) {
    uint64_t expected_hosts = settings->membership.expected_hosts;
    return (expected_hosts ? expected_hosts : settings->hosts) * settings->workers.count;
}

/* Later sources win: defaults, the file, the environment, the overrides. */
struct settings_sources {
    const char *file_name; /* for messages, and relative paths in the file start at its folder */
    const char *file_text; /* bytes as they were saved; NULL for no file */
    size_t file_bytes;
    const char *file_key; /* the top-level key that holds the job; NULL for the whole file */
    const char *working_directory;  /* where other relative paths start; NULL leaves them be */
    const char *const *environment; /* NULL-terminated NAME=VALUE, or NULL */
    const char *const *overrides;   /* KEY=VALUE */
    size_t override_count;
};

/* Reads no file. An error names the source, its line and the key. */
bool settings_resolve(struct settings *settings, const struct settings_sources *sources,
                      struct error *error);

/* Every setting as YAML, in one canonical spelling. The caller frees it. */
char *settings_dump(const struct settings *settings);
/* Only those that the user named or that differ from their defaults, so that a trainer's proposals
 * hold in a job that is run from this text. */
char *settings_dump_as_given(const struct settings *settings);
/* The inverse of settings_dump, which is how settings travel between processes. */
bool settings_parse(struct settings *settings, const char *text, struct error *error);

/* The key must be a setting's. */
bool settings_is_default(const struct settings *settings, const char *key);
/* Whether the user has set it, even to its default. The key must be a setting's. */
bool settings_is_explicit(const struct settings *settings, const char *key);

/* A trainer's own default for a setting. It is checked, and then gives way to what the user named.
 */
bool settings_propose(struct settings *settings, const char *key, const char *text,
                      struct error *error);

/* Takes the job's settings from their text, and keeps those that are this host's own. */
bool settings_adopt(struct settings *settings, const char *job_text, struct error *error);

/* One value as plain text: sizes in bytes, durations in milliseconds, booleans as 1 or 0, lists
 * joined by commas. False if there is no such key. Allocates nothing. */
bool settings_format(const struct settings *settings, const char *key, char *text,
                     size_t text_bytes);

/* Who may differ in a setting. */
enum setting_scope {
    SCOPE_FIXED = 1, /* nobody: the same on every host from start to end */
    SCOPE_LIVE = 2,  /* a reload changes it for the whole job */
    SCOPE_HOST = 4,  /* each host has its own, from its start to its end */
};

/* True if no setting of the given scopes differs. Otherwise the error names the first that does:
 * "KEY is THEIRS, not OURS". */
bool settings_agree(const struct settings *ours, const struct settings *theirs, unsigned scopes,
                    struct error *error);

/* Whether a shell pattern matches any of a tensor's names. */
bool pattern_matches(const char *pattern, const char *name, char *const *aliases,
                     size_t alias_count);
/* The first rule that matches any of a buffer's names. With none, a rule that says `first`. */
const struct buffer_rule *settings_rule(const struct settings *settings, const char *name,
                                        char *const *aliases, size_t alias_count);
/* A rule without its pattern, for a person: "mean, every 10 steps". Cuts what does not fit. */
void settings_describe_rule(const struct settings *settings, const struct buffer_rule *rule,
                            char *text, size_t text_bytes);
const char *policy_name(enum policy policy);

/* Whether NAME=VALUE from the environment may be a setting. */
bool settings_reads_variable(const char *assignment);
/* A line of warning for each deprecated variable that is set. The caller frees it. */
char *settings_deprecations(const char *const *environment);

/* The caller frees these. */
char *settings_help(void);     /* for a terminal */
char *settings_markdown(void); /* the tables of the reference page */

#endif
