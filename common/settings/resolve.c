/* From sources to settings: their order, where paths start, and what cannot go together. */
#include <inttypes.h>

#include "common/settings/environment.h"
#include "common/settings/values.h"

#define UNNAMED_FILE "settings"

static bool read_override(struct reader *reader, const char *override, struct error *error) {
    const char *equals = strchr(override, '=');
    if (!equals || equals == override)
        return fail(error, "--set: expected KEY=VALUE, not \"%s\"", scalar_excerpt(override).text);
    char key[KEY_BYTES];
    snprintf(key, sizeof key, "%.*s", (int)(equals - override), override);
    return reader_assign(reader, SOURCE_OVERRIDE, key, equals + 1, error);
}

/* Follows `part` from where `path` leads, as `cd` would. */
static void descend(char *path, size_t path_bytes, const char *part, size_t part_bytes) {
    if (part_bytes && *part == '/')
        *path = '\0';
    for (; part_bytes >= 2 && strncmp(part, "./", 2) == 0 && part[2] != '/'; part_bytes -= 2)
        part += 2;
    bool needs_slash = part_bytes && *path && path[strlen(path) - 1] != '/';
    text_append(path, path_bytes, "%s%.*s", needs_slash ? "/" : "", (int)part_bytes, part);
}

static bool anchor_path(const struct reader *reader, const struct setting *setting, char *field,
                        size_t longest, const struct settings_sources *sources,
                        struct error *error) {
    const char *start = sources->working_directory, *rest = field;
    bool from_home = field[0] == '~' && (field[1] == '/' || !field[1]);
    if (from_home) {
        start = environment_find(sources->environment, "HOME");
        rest += 1 + strspn(field + 1, "/");
        if (!start)
            return fail(error, "~ stands for HOME, which is not set");
    }
    char path[PATH_MAX + 1]; /* one more than fits, so that a path that was cut is refused */
    SET_TEXT(path, start ? start : "");
    const char *slash = strrchr(reader->file_name, '/');
    if (!from_home && slash && reader_origin(reader, setting)->source == SOURCE_FILE)
        descend(path, sizeof path, reader->file_name, (size_t)(slash + 1 - reader->file_name));
    descend(path, sizeof path, rest, strlen(rest));
    return !*field || value_store_text(field, 0, longest, path, error);
}

static bool anchor_setting(const struct reader *reader, const struct setting *setting,
                           const struct settings_sources *sources, struct error *error) {
    struct settings *settings = reader->settings;
    if (setting->type == TYPE_PATH)
        return anchor_path(reader, setting, (char *)settings + setting->offset, setting->most,
                           sources, error);
    for (size_t i = 0; setting->type == TYPE_RULES && i < settings->plugin_count; i++)
        if (!anchor_path(reader, setting, settings->plugins[i].path,
                         sizeof settings->plugins[i].path - 1, sources, error))
            return fail_within(error, "plugin");
    return true;
}

static bool anchor_paths(const struct reader *reader, const struct settings_sources *sources,
                         struct error *error) {
    for (const struct setting *setting = SETTINGS; setting < SETTINGS_END; setting++)
        if (!anchor_setting(reader, setting, sources, error)) {
            reader_locate(reader, setting, error);
            return false;
        }
    return true;
}

/* Of the keys in a conflict, points at the one from the strongest source. Returns false. */
static bool blame_conflict(const struct reader *reader, const char *const *keys,
                           struct error *error) {
    const struct setting *culprit = setting_find(*keys);
    while (*++keys) {
        const struct setting *other = setting_find(*keys);
        if (reader_origin(reader, other)->source > reader_origin(reader, culprit)->source)
            culprit = other;
    }
    reader_locate(reader, culprit, error);
    return false;
}

#define KEYS(...) ((const char *const[]){__VA_ARGS__, NULL})

static bool check_combinations(const struct reader *reader, struct error *error) {
    const struct settings *settings = reader->settings;
    if (settings->batch.shares > settings->batch.size) {
        error_set(error,
                  "%" PRIu64 " shares need more samples than a batch of %" PRIu64
                  "; set batch.shares to at most batch.size",
                  settings->batch.shares, settings->batch.size);
        return blame_conflict(reader, KEYS("batch.shares", "batch.size"), error);
    }
    uint64_t workers = settings->hosts * settings->workers.count;
    if (settings->workers.min > workers && !settings->network.port) {
        error_set(error,
                  "workers.min is %" PRIu64 " but hosts x workers.count is only %" PRIu64
                  "; add workers, or set network.port so that other hosts can join",
                  settings->workers.min, workers);
        return blame_conflict(reader, KEYS("workers.min", "workers.count", "hosts"), error);
    }
    if (settings->reducer.compression == COMPRESSION_BF16 &&
        settings->reducer.order == SUM_ORDER_ANY) {
        error_set(error, "bf16 rounds the nodes of the fixed sum; set reducer.order to fixed or "
                         "reducer.compression to none");
        return blame_conflict(reader, KEYS("reducer.compression", "reducer.order"), error);
    }
    return true;
}

bool settings_is_explicit(const struct settings *settings, const char *key) {
    return settings->named & setting_bit(setting_find(key));
}

bool settings_propose(struct settings *settings, const char *key, const char *text,
                      struct error *error) {
    struct settings proposed = *settings;
    if (!reader_assign(&(struct reader){.settings = &proposed}, SOURCE_DEFAULT, key, text, error))
        return false;
    if (!settings_is_explicit(settings, key))
        *settings = proposed;
    return true;
}

bool settings_resolve(struct settings *settings, const struct settings_sources *sources,
                      struct error *error) {
    struct reader reader;
    reader_start(&reader, settings, sources->file_name ? sources->file_name : UNNAMED_FILE);
    reader.file_key = sources->file_key;
    if (sources->file_text &&
        !reader_read_file(&reader, sources->file_text, sources->file_bytes, error))
        return false;
    if (!environment_read(&reader, sources->environment, error))
        return false;
    for (size_t i = 0; i < sources->override_count; i++)
        if (!read_override(&reader, sources->overrides[i], error))
            return false;
    reader_finish(&reader);
    for (const struct setting *setting = SETTINGS; setting < SETTINGS_END; setting++)
        if (reader_origin(&reader, setting)->source != SOURCE_DEFAULT)
            settings->named |= setting_bit(setting);
    return anchor_paths(&reader, sources, error) && check_combinations(&reader, error);
}

/* Combinations are not judged again: one host's part of a sound job need not be a job itself. */
bool settings_parse(struct settings *settings, const char *text, struct error *error) {
    struct reader reader;
    reader_start(&reader, settings, UNNAMED_FILE);
    if (!reader_read_file(&reader, text, strlen(text), error))
        return false;
    reader_finish(&reader);
    return true;
}
