#include "common/settings/rules.h"

#include <fnmatch.h>
#include <inttypes.h>

#include "common/settings/values.h"

#define RULE_FORM "{match: PATTERN, policy: POLICY}"

enum key { KEY_MATCH, KEY_POLICY, KEY_EVERY, KEY_WHEN, KEY_MOMENTUM, KEY_PLUGIN, KEY_ARGUMENT };

static const char *const KEYS[] = {[KEY_MATCH] = "match",       [KEY_POLICY] = "policy",
                                   [KEY_EVERY] = "every",       [KEY_WHEN] = "when",
                                   [KEY_MOMENTUM] = "momentum", [KEY_PLUGIN] = "plugin",
                                   [KEY_ARGUMENT] = "argument", NULL};
static const char *const POLICIES[] = {
    [POLICY_FIRST] = "first",   [POLICY_MEAN] = "mean",
    [POLICY_SUM] = "sum",       [POLICY_DELTA] = "delta",
    [POLICY_MIN] = "min",       [POLICY_MAX] = "max",
    [POLICY_LOCAL] = "local",   [POLICY_BATCH_NORM] = "batch_norm",
    [POLICY_PLUGIN] = "plugin", NULL};
static const char *const TIMINGS[] = {
    [AFTER_FORWARD] = "after_forward", [BEFORE_FORWARD] = "before_forward", NULL};

static const struct buffer_rule DEFAULT_RULE = {
    .policy = POLICY_FIRST, .when = AFTER_FORWARD, .every = 1, .momentum = 0.1};

/* A rule while it is read. */
struct draft {
    struct buffer_rule *rule;
    struct plugin_setting plugin;
    bool has[KEY_ARGUMENT + 1];
};

const char *policy_name(enum policy policy) {
    return POLICIES[policy];
}

static bool read_momentum(const char *text, double *momentum, struct error *error) {
    return scalar_parse_real(text, momentum, error) &&
           ((*momentum > 0 && *momentum <= 1) ||
            fail(error, "%s is out of range; it must be above 0 and at most 1",
                 scalar_excerpt(text).text));
}

static bool read_entry(struct draft *draft, const struct mapping_entry *entry,
                       struct error *error) {
    enum key key = KEY_MATCH;
    while (KEYS[key] && strcmp(KEYS[key], entry->key) != 0)
        key++;
    if (!KEYS[key])
        return fail(error, "unknown key; a rule may have %s", scalar_spell_choices(KEYS).text);
    const char *text;
    if (!node_text(entry->value, &text, error))
        return false;
    draft->has[key] = true;
    struct buffer_rule *rule = draft->rule;
    struct plugin_setting *plugin = &draft->plugin;
    switch (key) {
    case KEY_MATCH:
        return value_store_text(rule->match, 1, sizeof rule->match - 1, text, error);
    case KEY_POLICY:
        return scalar_parse_choice(text, POLICIES, &rule->policy, error);
    case KEY_EVERY:
        return scalar_parse_whole(text, MEASURE_COUNT, 1, MAX_STEPS, &rule->every, error);
    case KEY_WHEN:
        return scalar_parse_choice(text, TIMINGS, &rule->when, error);
    case KEY_MOMENTUM:
        return read_momentum(text, &rule->momentum, error);
    case KEY_PLUGIN:
        return value_store_text(plugin->path, 1, sizeof plugin->path - 1, text, error);
    default:
        return value_store_text(plugin->argument, 0, sizeof plugin->argument - 1, text, error);
    }
}

static bool finish_rule(struct settings *settings, const struct draft *draft, struct error *error) {
    const bool *has = draft->has;
    enum policy policy = draft->rule->policy;
    if (!has[KEY_MATCH] || !has[KEY_POLICY])
        return fail(error, "a rule needs both match and policy");
    if (has[KEY_MOMENTUM] && policy != POLICY_BATCH_NORM)
        return fail(error, "momentum goes only with policy batch_norm");
    if ((has[KEY_EVERY] || has[KEY_WHEN]) && policy == POLICY_LOCAL)
        return fail(error, "a local buffer is never merged, so it takes neither every nor when");
    if (policy != POLICY_PLUGIN)
        return !(has[KEY_PLUGIN] || has[KEY_ARGUMENT]) ||
               fail(error, "plugin and argument go only with policy plugin");
    if (!has[KEY_PLUGIN])
        return fail(error, "policy plugin needs plugin: PATH.so");
    if (settings->plugin_count == MAX_PLUGINS)
        return fail(error, "more than %d rules with a plug-in", MAX_PLUGINS);
    draft->rule->plugin = settings->plugin_count;
    settings->plugins[settings->plugin_count++] = draft->plugin;
    return true;
}

static bool add_rule(struct settings *settings, struct document *document, const yaml_node_t *node,
                     struct error *error) {
    if (node->type != YAML_MAPPING_NODE)
        return fail(error, "expected a rule of the form " RULE_FORM);
    struct draft draft = {.rule = &settings->buffer_rules[settings->buffer_rule_count++]};
    *draft.rule = DEFAULT_RULE;
    struct mapping entries;
    bool valid = document_entries(document, node, "", &entries, error);
    for (size_t i = 0; valid && i < entries.count; i++)
        valid = read_entry(&draft, &entries.items[i], error) ||
                entry_blame(document, &entries.items[i], error);
    free(entries.items);
    return valid && finish_rule(settings, &draft, error);
}

bool rules_from_node(struct settings *settings, struct document *document, const yaml_node_t *node,
                     struct error *error) {
    memset(settings->buffer_rules, 0, sizeof settings->buffer_rules);
    memset(settings->plugins, 0, sizeof settings->plugins);
    settings->buffer_rule_count = settings->plugin_count = 0;
    if (!node || node_is_null(node))
        return true;
    if (node->type != YAML_SEQUENCE_NODE)
        return fail(error, "expected a list of rules: [" RULE_FORM ", ...]");
    if (node_item_count(node) > MAX_BUFFER_RULES)
        return fail(error, "more than %d rules", MAX_BUFFER_RULES);
    for (size_t i = 0; i < node_item_count(node); i++) {
        const yaml_node_t *item = document_item(document, node, i);
        if (!add_rule(settings, document, item, error))
            return document_blame(document, node_line(item));
    }
    return true;
}

static void print_rule(struct printout *out, const struct settings *settings,
                       const struct buffer_rule *rule) {
    printout_add(out, "{match: ");
    printout_quote(out, rule->match);
    printout_add(out, ", policy: %s", POLICIES[rule->policy]);
    if (rule->momentum != DEFAULT_RULE.momentum)
        printout_add(out, ", momentum: %s", scalar_spell_real(rule->momentum).text);
    if (rule->policy == POLICY_PLUGIN) {
        printout_add(out, ", plugin: ");
        printout_quote(out, settings->plugins[rule->plugin].path);
        printout_add(out, ", argument: ");
        printout_quote(out, settings->plugins[rule->plugin].argument);
    }
    if (rule->every != DEFAULT_RULE.every)
        printout_add(out, ", every: %" PRIu64, rule->every);
    if (rule->when != DEFAULT_RULE.when)
        printout_add(out, ", when: %s", TIMINGS[rule->when]);
    printout_add(out, "}");
}

void rules_print(struct printout *out, const struct settings *settings) {
    printout_add(out, "[");
    for (size_t i = 0; i < settings->buffer_rule_count; i++) {
        printout_add(out, "%s", i ? ", " : "");
        print_rule(out, settings, &settings->buffer_rules[i]);
    }
    printout_add(out, "]");
}

void settings_describe_rule(const struct settings *settings, const struct buffer_rule *rule,
                            char *text, size_t text_bytes) {
    const struct plugin_setting *plugin = &settings->plugins[rule->plugin];
    set_text(text, text_bytes, POLICIES[rule->policy]);
    if (rule->policy == POLICY_BATCH_NORM)
        text_append(text, text_bytes, ", momentum %s", scalar_spell_real(rule->momentum).text);
    if (rule->policy == POLICY_PLUGIN)
        text_append(text, text_bytes, " %s", plugin->path);
    if (rule->policy == POLICY_PLUGIN && *plugin->argument)
        text_append(text, text_bytes, " (%s)", scalar_excerpt(plugin->argument).text);
    if (rule->every != DEFAULT_RULE.every)
        text_append(text, text_bytes, ", every %" PRIu64 " steps", rule->every);
    if (rule->when != DEFAULT_RULE.when)
        text_append(text, text_bytes, ", %s", TIMINGS[rule->when]);
}

bool pattern_matches(const char *pattern, const char *name, char *const *aliases,
                     size_t alias_count) {
    bool matches = fnmatch(pattern, name, 0) == 0;
    for (size_t i = 0; !matches && i < alias_count; i++)
        matches = fnmatch(pattern, aliases[i], 0) == 0;
    return matches;
}

const struct buffer_rule *settings_rule(const struct settings *settings, const char *name,
                                        char *const *aliases, size_t alias_count) {
    for (size_t i = 0; i < settings->buffer_rule_count; i++)
        if (pattern_matches(settings->buffer_rules[i].match, name, aliases, alias_count))
            return &settings->buffer_rules[i];
    return &DEFAULT_RULE;
}
