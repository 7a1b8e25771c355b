/* The values that the live settings which affect results had at each step, so that a step that is
 * repeated after a fall back gives the same bits. It is stored in the run directory.
 *
 * A change, by a reload or between two runs, applies from the next step that is planned. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/settings/value_map.h"
#include "services/membership/internal.h"

#define SETTINGS_FILE "settings.json"

enum { SETTINGS_LOG_FORMAT = 1, MAX_PERIOD_COUNT = 4096 };

static uint64_t get_first_step(const json_t *period) {
    return (uint64_t)json_integer_value(json_object_get(period, "first_step"));
}

static json_t *get_values(const json_t *period) {
    return json_object_get(period, "values");
}

static json_t *create_period(uint64_t first_step, json_t *values) {
    return json_pack("{sI so}", "first_step", (json_int_t)first_step, "values", json_copy(values));
}

/* The index of the period that includes `step`. The first period has no lower bound. */
static size_t find_period(const json_t *periods, uint64_t step) {
    size_t index = 0;
    while (index + 1 < json_array_size(periods) &&
           get_first_step(json_array_get(periods, index + 1)) <= step)
        index++;
    return index;
}

/* The keys whose values differ, with the value in `after`, or null where that has none. */
static json_t *find_changes(json_t *before, json_t *after) {
    json_t *changes = json_object();
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(before, key, value) {
        if (!json_object_get(after, key))
            json_object_set_new(changes, key, json_null());
    }
    json_object_foreach(after, key, value) {
        if (!json_equal(value, json_object_get(before, key)))
            json_object_set(changes, key, value);
    }
    return changes;
}

static const char *format_value(const json_t *value) {
    return json_is_string(value) ? json_string_value(value) : "unset";
}

static void report_changes(struct membership *m, json_t *before, json_t *after, const char *cause) {
    json_t *changes = find_changes(before, after);
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(changes, key, value) {
        membership_notify(m, "from step %" PRIu64 ", %s is %s instead of %s, %s",
                          m->position.step + 1, key, format_value(value),
                          format_value(json_object_get(before, key)), cause);
    }
    json_decref(changes);
}

static void apply_changes(json_t *periods, uint64_t first_step, json_t *changes) {
    size_t index = find_period(periods, first_step);
    json_t *period = json_array_get(periods, index);
    if (get_first_step(period) < first_step)
        json_array_insert_new(periods, ++index, create_period(first_step, get_values(period)));
    for (; index < json_array_size(periods); index++) {
        json_t *values = get_values(json_array_get(periods, index));
        const char *key = NULL;
        json_t *value = NULL;
        json_object_foreach(changes, key, value) {
            if (json_is_null(value))
                json_object_del(values, key);
            else
                json_object_set(values, key, value);
        }
    }
    if (json_array_size(periods) > MAX_PERIOD_COUNT)
        json_array_remove(periods, 0);
}

static bool are_periods_valid(const struct membership *m, const json_t *periods) {
    struct settings settings = m->settings;
    struct error error;
    for (size_t i = 0; i < json_array_size(periods); i++) {
        json_t *values = get_values(json_array_get(periods, i));
        if (!json_is_object(values) || !settings_replace_result_values(&settings, values, &error))
            return false;
    }
    return json_array_size(periods) > 0;
}

void settings_log_load(struct membership *m) {
    json_t *document = m->ports.load_document(m->ports.context, SETTINGS_FILE);
    json_t *periods = json_object_get(document, "periods");
    if (are_periods_valid(m, periods)) {
        m->settings_log.periods = json_incref(periods);
        m->settings_log.latest_values = json_incref(json_object_get(document, "latest"));
    } else if (document) {
        membership_notify(m, SETTINGS_FILE " is invalid; repeated steps use the current settings");
    }
    json_decref(document);
}

void settings_log_free(struct membership *m) {
    json_decref(m->settings_log.periods);
    json_decref(m->settings_log.latest_values);
    json_decref(m->settings_log.planned_values);
}

static void update_periods(struct membership *m, json_t *values) {
    json_t *periods = m->settings_log.periods;
    /* A script that resumes from a checkpoint of its own counts its steps from 1 again. */
    if (!periods || !checkpoint_is_enabled(m)) {
        json_decref(periods);
        m->settings_log.periods = json_pack("[o]", create_period(1, values));
        return;
    }
    json_t *changes =
        find_changes(get_values(json_array_get(periods, json_array_size(periods) - 1)), values);
    if (json_object_size(changes))
        apply_changes(periods, m->position.step + 1, changes);
    json_decref(changes);
}

static void record_changes(struct membership *m, json_t *result_values) {
    update_periods(m, result_values);
    json_t *latest = settings_get_values(&m->settings, SCOPE_FIXED | SCOPE_LIVE);
    json_t *previous = m->settings_log.latest_values;
    m->settings_log.latest_values = latest;
    if (previous && !m->has_planned && m->position.step)
        report_changes(m, previous, latest, "as this run was started");
    if (!json_equal(previous, latest)) {
        json_t *document = json_pack("{si sO sO}", "format", SETTINGS_LOG_FORMAT, "latest", latest,
                                     "periods", m->settings_log.periods);
        m->ports.store_document(m->ports.context, SETTINGS_FILE, document);
        json_decref(document);
    }
    json_decref(previous);
}

char *settings_log_dump_for_plan(struct membership *m) {
    json_t *current = settings_get_result_values(&m->settings);
    record_changes(m, current);
    json_t *periods = m->settings_log.periods;
    size_t index = find_period(periods, m->position.step + 1);
    m->settings_log.next_change_step = get_first_step(json_array_get(periods, index + 1));

    json_t *values = get_values(json_array_get(periods, index));
    json_t *planned = m->settings_log.planned_values;
    if (!json_equal(planned, values))
        report_changes(m, current, values, "as when the step was first computed");
    m->settings_log.planned_values = json_copy(values);
    json_decref(planned);

    struct settings settings = m->settings;
    struct error none; /* the values were checked when they were loaded */
    if (!json_equal(values, current))
        settings_replace_result_values(&settings, values, &none);
    json_decref(current);
    return settings_dump(&settings);
}

void settings_log_request_swap(struct membership *m) {
    if (m->settings_log.next_change_step == m->position.step + 2 && !m->boundary_swap.text[0])
        swap_request(m, URGENCY__AT_BOUNDARY, "the settings were reloaded at this step before");
}
