#include "services/cli/reload_overrides.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/io/files.h"
#include "common/io/history_tail.h"
#include "common/io/job_file.h"
#include "common/settings/table.h"
#include "common/settings/value_map.h"
#include "services/cli/supervision.h"

#define BASE_FILE "reload-base.json"

enum { ALL_SCOPES = SCOPE_FIXED | SCOPE_LIVE | SCOPE_HOST };

static bool store_json(const char *directory, const char *file_name, const json_t *value,
                       struct error *error) {
    char *path = file_path(directory, file_name), *text = json_dumps(value, JSON_INDENT(2));
    bool is_stored = text ? file_replace(path, text, strlen(text), error)
                          : fail(error, "cannot write %s: out of memory", path);
    free(path);
    free(text);
    return is_stored;
}

bool reload_overrides_store(const char *directory, const json_t *overrides,
                            const struct settings *base, struct error *error) {
    json_t *values = base ? settings_get_values(base, ALL_SCOPES) : NULL;
    bool is_stored = (!values || store_json(directory, BASE_FILE, values, error)) &&
                     store_json(directory, RELOADS_FILE, overrides, error);
    json_decref(values);
    return is_stored;
}

struct comparison {
    json_t *previous_base, *current_base;
    const json_t *previous_arguments; /* the --set of the previous run */
    const struct texts *current_arguments;
};

static bool contains_string(const json_t *array, const char *text) {
    for (size_t i = 0; i < json_array_size(array); i++) {
        const char *item = json_string_value(json_array_get(array, i));
        if (item && strcmp(item, text) == 0)
            return true;
    }
    return false;
}

/* Whether this run's job file, environment or --set differs from the previous run's for the key. */
static bool is_superseded(const struct comparison *comparison, const char *override) {
    int key_bytes = (int)strcspn(override, "=");
    for (size_t i = 0; i < comparison->current_arguments->count; i++) {
        const char *argument = comparison->current_arguments->items[i];
        if (strncmp(argument, override, key_bytes + 1) == 0 &&
            !contains_string(comparison->previous_arguments, argument))
            return true;
    }
    char key[KEY_BYTES];
    snprintf(key, sizeof key, "%.*s", key_bytes, override);
    json_t *previous = json_object_get(comparison->previous_base, key);
    json_t *current = json_object_get(comparison->current_base, key);
    return (previous || current) && !json_equal(previous, current);
}

static json_t *select_overrides(struct supervisor *s, const json_t *stored) {
    json_t *record = run_file_load(s->directory.path, RECORD_FILE);
    struct comparison comparison = {.previous_base = run_file_load(s->directory.path, BASE_FILE),
                                    .current_base = settings_get_values(&s->settings, ALL_SCOPES),
                                    .previous_arguments = json_object_get(record, "overrides"),
                                    .current_arguments = s->launch->overrides};
    if (!comparison.previous_base)
        comparison.previous_base = json_incref(comparison.current_base);
    json_t *kept = json_array();
    for (size_t i = 0; i < json_array_size(stored); i++) {
        const char *override = json_string_value(json_array_get(stored, i));
        if (override && is_superseded(&comparison, override)) {
            display_line(&s->display, "Dropping %s from an earlier reload: this run sets it.",
                         override);
        } else if (override) {
            display_line(&s->display, "Keeping %s from an earlier reload.", override);
            json_array_append(kept, json_array_get(stored, i));
        }
    }
    json_decref(comparison.previous_base);
    json_decref(comparison.current_base);
    json_decref(record);
    return kept;
}

static bool apply_overrides(struct supervisor *s, const json_t *kept, struct error *error) {
    struct texts overrides = {0};
    texts_add_all(&overrides, s->launch->overrides);
    for (size_t i = 0; i < json_array_size(kept); i++)
        texts_add(&overrides, json_string_value(json_array_get(kept, i)));
    bool is_loaded =
        job_file_load(&s->settings, s->launch->job_file, overrides.items, overrides.count, error) &&
        job_file_find_plugins(&s->settings, error);
    free(overrides.items);
    if (!is_loaded)
        return fail_within(error, "with the overrides in %s/" RELOADS_FILE, s->directory.path);
    free(s->settings_text);
    s->settings_text = settings_dump(&s->settings);
    return true;
}

bool reload_overrides_restore(struct supervisor *s, struct error *error) {
    const char *directory = s->directory.path;
    json_t *stored = s->launch->join ? NULL : run_file_load(directory, RELOADS_FILE);
    if (!stored)
        return true;
    uint64_t step, generation;
    json_t *kept =
        history_tail(directory, &step, &generation) ? select_overrides(s, stored) : json_array();
    bool is_restored =
        (!json_array_size(kept) || apply_overrides(s, kept, error)) &&
        (json_equal(kept, stored) || store_json(directory, RELOADS_FILE, kept, error));
    json_decref(kept);
    json_decref(stored);
    return is_restored;
}
