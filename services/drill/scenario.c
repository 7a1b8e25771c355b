#include "services/drill/scenario.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "common/io/job_file.h"
#include "services/drill/drill.h"
#include "services/drill/fields.h"

#define WEEK_MS (UINT64_C(168) * 60 * 60 * 1000)

enum { USUAL_DEADLINE_MS = 10 * 60 * 1000, LONGEST_PACE_MS = 60 * 1000, MOST_TIMES = 1000000 };

/* clang-format off */
#define COUNT(key, type, member, least, most) {key, offsetof(struct type, member), FIELD_COUNT, least, most, NULL}
#define DURATION(key, type, member, most) {key, offsetof(struct type, member), FIELD_DURATION, 1, most, NULL}
#define CHOICE(key, type, member, choices) {key, offsetof(struct type, member), FIELD_CHOICE, 0, 0, choices}
#define TEXT(key, type, member) {key, offsetof(struct type, member), FIELD_TEXT, 0, sizeof((struct type *)0)->member, NULL}
#define NESTED(key) {key, 0, FIELD_NESTED, 0, 0, NULL}
/* clang-format on */

static const char *const direction_names[] = {"both", "in", "out", NULL};

static const struct field scenario_fields[] = {
    TEXT("name", scenario, name),
    NESTED("job"),
    NESTED("faults"),
    NESTED("expect"),
    NESTED("random"),
    DURATION("pace", scenario, pace_ms, LONGEST_PACE_MS),
    DURATION("deadline", scenario, deadline_ms, WEEK_MS),
    {0},
};

static const struct field trigger_fields[] = {
    COUNT("step", trigger, step, 1, MAX_STEPS),
    COUNT("during", trigger, during, 1, MAX_FAULTS),
    DURATION("time", trigger, time_ms, WEEK_MS),
    COUNT("every", trigger, every_steps, 1, MAX_STEPS),
    DURATION("every", trigger, every_ms, WEEK_MS),
    CHOICE("phase", trigger, phase, phase_names),
    COUNT("bucket", trigger, bucket, 0, MAX_TENSORS),
    {0},
};

static const struct field fault_fields[] = {
    NESTED("at"),
    CHOICE("do", fault, action, action_names),
    TEXT("target", fault, target),
    TEXT("peer", fault, peer),
    CHOICE("direction", fault, direction, direction_names),
    DURATION("by", fault, by_ms, WEEK_MS),
    DURATION("for", fault, for_ms, WEEK_MS),
    DURATION("grace", fault, grace_ms, WEEK_MS),
    COUNT("lives", fault, lives, 1, MOST_TIMES),
    COUNT("times", fault, times, 1, MOST_TIMES),
    TEXT("set", fault, set),
    {0},
};

static const struct field expectation_fields[] = {
    DURATION("recovery", expectations, recovery_ms, WEEK_MS),
    COUNT("steps_lost", expectations, steps_lost, 0, MAX_STEPS),
    {"goodput", offsetof(struct expectations, goodput), FIELD_FRACTION, 0, 0, NULL},
    TEXT("stop", expectations, stop),
    NESTED("at_least"),
    {0},
};

static const struct field campaign_fields[] = {
    COUNT("seed", campaign, seed, 0, UINT64_MAX),
    DURATION("budget", campaign, budget_ms, WEEK_MS),
    COUNT("rounds", campaign, rounds, 1, MOST_TIMES),
    {0},
};

const struct fault BLANK_FAULT = {.at.phase = PHASE_NONE, .action = ACTION_NONE};
static const struct expectations NO_EXPECTATIONS = {.recovery_ms = UNLIMITED,
                                                    .steps_lost = UNLIMITED};

/* A drill binds nothing that another might want. */
static void confine_to_loopback(struct settings *job) {
    SET_TEXT(job->network.listen, "127.0.0.1");
    job->network.advertise[0] = job->network.secret_file[0] = '\0';
    job->network.port = 0;
}

/* For a mapping with nothing nested in it. The entry may be NULL. */
static bool read_flat(struct document *document, const struct mapping_entry *entry,
                      const struct field *table, void *object, struct error *error) {
    if (!entry)
        return true;
    struct mapping entries;
    bool valid = fields_read(document, entry->value, table, object, &entries, error);
    free(entries.items);
    return valid || entry_blame(document, entry, error);
}

static bool read_fault(struct scenario *scenario, struct document *document,
                       const yaml_node_t *node, struct error *error) {
    struct fault *fault = &scenario->faults[scenario->fault_count++];
    *fault = BLANK_FAULT;
    struct mapping entries;
    bool valid =
        fields_read(document, node, fault_fields, fault, &entries, error) &&
        read_flat(document, mapping_find(&entries, "at"), trigger_fields, &fault->at, error);
    const char *key;
    if (valid && !fault_settle(fault, scenario->fault_count, &scenario->job, &key, error)) {
        const struct mapping_entry *entry = mapping_find(&entries, key);
        error_prefix(error, "%s", key);
        valid = document_blame(document, entry ? entry->line : node_line(node));
    }
    free(entries.items);
    return valid;
}

static bool read_faults(struct scenario *scenario, struct document *document,
                        const yaml_node_t *list, struct error *error) {
    if (node_is_null(list))
        return true;
    if (list->type != YAML_SEQUENCE_NODE || node_item_count(list) > MAX_FAULTS)
        return fail(error, "expected a list of up to %d faults", MAX_FAULTS);
    for (size_t i = 0; i < node_item_count(list); i++)
        if (!read_fault(scenario, document, document_item(document, list, i), error))
            return false;
    return true;
}

static bool read_floor(struct expectations *expect, const struct mapping_entry *entry,
                       struct error *error) {
    if (expect->floor_count == MAX_FLOORS || strlen(entry->key) >= NAME_BYTES)
        return fail(error, "at most %d metrics, with names of up to %d bytes", MAX_FLOORS,
                    NAME_BYTES - 1);
    struct metric_floor *floor = &expect->floors[expect->floor_count++];
    SET_TEXT(floor->name, entry->key);
    const char *text;
    return node_text(entry->value, &text, error) && scalar_parse_real(text, &floor->least, error);
}

static bool read_floors(struct expectations *expect, struct document *document,
                        const yaml_node_t *node, struct error *error) {
    if (node->type != YAML_MAPPING_NODE)
        return fail(error, "expected a mapping, such as {accuracy: 0.9}");
    struct mapping entries;
    bool valid = document_entries(document, node, "", &entries, error);
    for (size_t i = 0; valid && i < entries.count; i++)
        valid = read_floor(expect, &entries.items[i], error) ||
                entry_blame(document, &entries.items[i], error);
    free(entries.items);
    return valid;
}

static bool read_expectations(struct expectations *expect, struct document *document,
                              const yaml_node_t *node, struct error *error) {
    struct mapping entries;
    bool valid = fields_read(document, node, expectation_fields, expect, &entries, error);
    const struct mapping_entry *floors = mapping_find(&entries, "at_least");
    if (valid && floors)
        valid = read_floors(expect, document, floors->value, error) ||
                entry_blame(document, floors, error);
    free(entries.items);
    return valid;
}

/* All but the job. */
static bool read_sections(struct scenario *scenario, struct document *document,
                          const struct mapping *entries, struct error *error) {
    const struct mapping_entry *faults = mapping_find(entries, "faults"),
                               *expect = mapping_find(entries, "expect"),
                               *random = mapping_find(entries, "random");
    if (faults && !read_faults(scenario, document, faults->value, error))
        return entry_blame(document, faults, error);
    if (expect && !read_expectations(&scenario->expect, document, expect->value, error))
        return entry_blame(document, expect, error);
    if (!read_flat(document, random, campaign_fields, &scenario->random, error))
        return false;
    /* A file that has been cut short must not pass for a drill that found nothing. */
    if (!random && (!faults || node_is_null(faults->value)))
        return fail(error,
                    "a drill needs `faults` or `random`; for none at all, write `faults: []`");
    if (!random || (scenario->random.budget_ms && !scenario->fault_count))
        return true;
    error_set(error, "a campaign needs a budget, and makes up its own faults");
    return entry_blame(document, random, error);
}

static bool read_job(struct settings *job, struct document *document, const char *path,
                     const char *const *overrides, size_t override_count, struct error *error) {
    const yaml_node_t *node = document_find(document, "job");
    const char *name;
    if (!node || node_is_null(node))
        return job_file_load(job, NULL, overrides, override_count, error);
    if (!node_text(node, &name, error))
        return job_file_load_part(job, path, "job", overrides, override_count, error);

    const char *slash = strrchr(path, '/');
    char beside[PATH_MAX];
    snprintf(beside, sizeof beside, "%.*s%s", slash && *name != '/' ? (int)(slash + 1 - path) : 0,
             path, name);
    return job_file_load(job, beside, overrides, override_count, error) ||
           fail_within(error, "%s:%zu: job", path, node_line(node));
}

static bool locate_error(const struct document *document, const char *path, struct error *error) {
    return document->error_line ? fail_within(error, "%s:%zu", path, document->error_line)
                                : fail_within(error, "%s", path);
}

static void name_after_file(struct scenario *scenario, const char *path) {
    const char *name = basename(path), *dot = strrchr(name, '.');
    json_t *text = json_stringn(name, dot && dot > name ? (size_t)(dot - name) : strlen(name));
    SET_TEXT(scenario->name, text ? json_string_value(text) : "drill"); /* it must be UTF-8 */
    json_decref(text);
}

bool scenario_load(struct scenario *scenario, const char *path, const char *const *overrides,
                   size_t override_count, struct error *error) {
    size_t bytes;
    char *text = job_file_read(path, &bytes, error);
    if (!text)
        return false;
    memset(scenario, 0, sizeof *scenario);
    scenario->deadline_ms = USUAL_DEADLINE_MS;
    scenario->expect = NO_EXPECTATIONS;
    name_after_file(scenario, path);

    struct document document;
    struct mapping entries = {0};
    bool valid = document_load(&document, text, bytes, error) &&
                 fields_read(&document, document.root, scenario_fields, scenario, &entries, error);
    if (!valid)
        document_point_out_blanks(&document, text, bytes, error);
    valid = (valid || locate_error(&document, path, error)) &&
            read_job(&scenario->job, &document, path, overrides, override_count, error) &&
            (read_sections(scenario, &document, &entries, error) ||
             locate_error(&document, path, error)) &&
            job_file_find_plugins(&scenario->job, error);
    confine_to_loopback(&scenario->job);
    free(entries.items);
    document_free(&document);
    free(text);
    return valid;
}

bool drill_recognize(const char *path) {
    struct stat status;
    struct error ignored;
    size_t bytes;
    /* A pipe can be read only once. */
    bool is_regular = stat(path, &status) == 0 && S_ISREG(status.st_mode);
    char *text = is_regular ? job_file_read(path, &bytes, &ignored) : NULL;
    if (!text)
        return false;
    struct document document;
    bool is_drill = false;
    if (document_load(&document, text, bytes, &ignored))
        for (const struct field *field = scenario_fields; field->key; field++)
            is_drill |= field->type == FIELD_NESTED && document_find(&document, field->key);
    document_free(&document);
    free(text);
    return is_drill;
}

static void print_job(const struct settings *job, struct printout *out) {
    char *text = settings_dump(job);
    printout_add(out, "job:\n");
    for (char *rest = text, *line; (line = strsep(&rest, "\n"));)
        if (*line)
            printout_add(out, "  %s\n", line);
    free(text);
}

static void print_expectations(const struct expectations *expect, struct printout *out) {
    printout_add(out, "expect: {");
    size_t count = fields_print(expectation_fields, expect, &NO_EXPECTATIONS, out);
    for (size_t i = 0; i < expect->floor_count; i++) {
        printout_add(out, "%s", i ? ", " : count ? ", at_least: {" : "at_least: {");
        printout_quote(out, expect->floors[i].name);
        printout_add(out, ": %s", scalar_spell_real(expect->floors[i].least).text);
    }
    printout_add(out, "%s", expect->floor_count ? "}}\n" : "}\n");
}

static void print_scenario(const struct scenario *scenario, struct printout *out) {
    printout_add(out, "name: ");
    printout_quote(out, scenario->name);
    printout_add(out, "\ndeadline: %s\n",
                 scalar_spell_whole(scenario->deadline_ms, MEASURE_DURATION).text);
    if (scenario->pace_ms)
        printout_add(out, "pace: %s\n",
                     scalar_spell_whole(scenario->pace_ms, MEASURE_DURATION).text);
    printout_add(out, "%s", scenario->fault_count ? "faults:\n" : "faults: []\n");
    for (size_t i = 0; i < scenario->fault_count; i++) {
        printout_add(out, "  - {at: {");
        fields_print(trigger_fields, &scenario->faults[i].at, &BLANK_FAULT.at, out);
        printout_add(out, "}, ");
        fields_print(fault_fields, &scenario->faults[i], &BLANK_FAULT, out);
        printout_add(out, "}\n");
    }
    if (scenario->random.budget_ms) {
        printout_add(out, "random: {");
        fields_print(campaign_fields, &scenario->random, &(struct campaign){0}, out);
        printout_add(out, "}\n");
    }
    print_expectations(&scenario->expect, out);
    print_job(&scenario->job, out);
}

char *scenario_dump(const struct scenario *scenario) {
    struct printout out = {0};
    print_scenario(scenario, &out);
    return out.text;
}
