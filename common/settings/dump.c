/* What settings say: as YAML, as plain text, and against each other. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/settings/printout.h"
#include "common/settings/reader.h"
#include "common/settings/rules.h"
#include "common/settings/table.h"

static const void *field_of(const struct settings *settings, const struct setting *setting) {
    return (const char *)settings + setting->offset;
}

/* NULL if it is not set. */
static const char *custom_value(const struct settings *settings, const char *name) {
    size_t index = custom_find(settings, name);
    return index < settings->custom_count ? settings->custom[index].value : NULL;
}

static void print_widths(struct printout *out, const struct settings *settings) {
    printout_add(out, "[");
    for (size_t i = 0; i < settings->trainer.hidden_count; i++)
        printout_add(out, "%s%s", i ? ", " : "",
                     scalar_spell_whole(settings->trainer.hidden[i], MEASURE_COUNT).text);
    printout_add(out, "]");
}

static void print_caps(struct printout *out, const struct settings *settings) {
    size_t count = settings->reducer.first_cap_count;
    for (size_t i = 0; i < count; i++)
        printout_add(out, "%s%s, ", i ? "" : "[",
                     scalar_spell_whole(settings->reducer.first_caps[i], MEASURE_SIZE).text);
    printout_add(out, "%s%s", scalar_spell_whole(settings->reducer.bucket_bytes, MEASURE_SIZE).text,
                 count ? "]" : "");
}

static void print_patterns(struct printout *out, const struct settings *settings) {
    printout_add(out, "[");
    for (size_t i = 0; i < settings->ignore_count; i++) {
        printout_add(out, "%s", i ? ", " : "");
        printout_quote(out, settings->ignore[i]);
    }
    printout_add(out, "]");
}

/* One line of YAML. Values are equal exactly when this is. */
static void print_value(struct printout *out, const struct settings *settings,
                        const struct setting *setting) {
    const void *field = field_of(settings, setting);
    switch (setting->type) {
    case TYPE_WHOLE:
        printout_add(out, "%s",
                     scalar_spell_whole(*(const uint64_t *)field, setting->measure).text);
        break;
    case TYPE_REAL:
    case TYPE_FRACTION:
        printout_add(out, "%s", scalar_spell_real(*(const double *)field).text);
        break;
    case TYPE_BOOLEAN:
        printout_add(out, "%s", *(const bool *)field ? "true" : "false");
        break;
    case TYPE_CHOICE:
        printout_add(out, "%s", setting->choices[*(const int *)field]);
        break;
    case TYPE_WIDTHS:
        print_widths(out, settings);
        break;
    case TYPE_CAPS:
        print_caps(out, settings);
        break;
    case TYPE_PATTERNS:
        print_patterns(out, settings);
        break;
    case TYPE_RULES:
        rules_print(out, settings);
        break;
    default:
        printout_quote(out, field);
    }
}

static void print_custom(struct printout *out, const struct settings *settings) {
    printout_add(out, "custom:%s\n", settings->custom_count ? "" : " {}");
    for (size_t i = 0; i < settings->custom_count; i++) {
        printout_add(out, "  %s: ", settings->custom[i].key);
        printout_quote(out, settings->custom[i].value);
        printout_add(out, "\n");
    }
}

/* Of the settings whose bits are given. */
static char *dump_some(const struct settings *settings, uint64_t wanted) {
    struct printout out = {0};
    printout_add(&out, "%s", "");
    bool has_heading = false;
    for (const struct setting *setting = SETTINGS; setting < SETTINGS_END; setting++) {
        has_heading &= !setting_opens_section(setting);
        if (!(wanted & setting_bit(setting)))
            continue;
        if (setting->type == TYPE_CUSTOM) {
            print_custom(&out, settings);
            continue;
        }
        size_t section = setting_section_length(setting);
        if (section && !has_heading)
            printout_add(&out, "%.*s:\n", (int)section, setting->key);
        has_heading = true;
        printout_add(&out, "%s%s: ", section ? "  " : "",
                     setting->key + (section ? section + 1 : 0));
        print_value(&out, settings, setting);
        printout_add(&out, "\n");
    }
    return out.text;
}

char *settings_dump(const struct settings *settings) {
    return dump_some(settings, UINT64_MAX);
}

static void format_value(const struct settings *settings, const struct setting *setting, char *text,
                         size_t text_bytes) {
    const void *field = field_of(settings, setting);
    *text = '\0';
    switch (setting->type) {
    case TYPE_WHOLE:
        set_text(text, text_bytes,
                 scalar_spell_whole(*(const uint64_t *)field, MEASURE_COUNT).text);
        break;
    case TYPE_REAL:
    case TYPE_FRACTION:
        set_text(text, text_bytes, scalar_spell_real(*(const double *)field).text);
        break;
    case TYPE_BOOLEAN:
        set_text(text, text_bytes, *(const bool *)field ? "1" : "0");
        break;
    case TYPE_CHOICE:
        set_text(text, text_bytes, setting->choices[*(const int *)field]);
        break;
    case TYPE_WIDTHS:
        for (size_t i = 0; i < settings->trainer.hidden_count; i++)
            text_append(text, text_bytes, "%s%s", i ? "," : "",
                        scalar_spell_whole(settings->trainer.hidden[i], MEASURE_COUNT).text);
        break;
    case TYPE_CAPS:
        for (size_t i = 0; i < settings->reducer.first_cap_count; i++)
            text_append(text, text_bytes, "%" PRIu64 ",", settings->reducer.first_caps[i]);
        text_append(text, text_bytes, "%" PRIu64, settings->reducer.bucket_bytes);
        break;
    case TYPE_PATTERNS:
        for (size_t i = 0; i < settings->ignore_count; i++)
            text_append(text, text_bytes, "%s%s", i ? "," : "", settings->ignore[i]);
        break;
    case TYPE_RULES:
        for (size_t i = 0; i < settings->buffer_rule_count; i++)
            text_append(text, text_bytes, "%s%s=%s", i ? "," : "", settings->buffer_rules[i].match,
                        policy_name(settings->buffer_rules[i].policy));
        break;
    default:
        set_text(text, text_bytes, field);
    }
}

bool settings_format(const struct settings *settings, const char *key, char *text,
                     size_t text_bytes) {
    const struct setting *setting = setting_find(key);
    if (!setting)
        return false;
    if (setting->type != TYPE_CUSTOM) {
        format_value(settings, setting, text, text_bytes);
        return true;
    }
    const char *value = custom_value(settings, key + strlen(CUSTOM_PREFIX));
    if (value)
        set_text(text, text_bytes, value);
    return value != NULL;
}

char *setting_format_yaml(const struct settings *settings, const struct setting *setting,
                          const char *custom_name) {
    struct printout out = {0};
    if (!custom_name)
        print_value(&out, settings, setting);
    else if (custom_value(settings, custom_name))
        printout_quote(&out, custom_value(settings, custom_name));
    else
        printout_add(&out, "unset");
    return out.text;
}

static bool value_agrees(const struct settings *ours, const struct settings *theirs,
                         const struct setting *setting, const char *name, struct error *error) {
    char *our_text = setting_format_yaml(ours, setting, name);
    char *their_text = setting_format_yaml(theirs, setting, name);
    bool agrees = strcmp(our_text, their_text) == 0;
    if (!agrees)
        error_set(error, "%s%s is %s, not %s", name ? CUSTOM_PREFIX : setting->key,
                  name ? name : "", their_text, our_text);
    free(our_text);
    free(their_text);
    return agrees;
}

static bool custom_agrees(const struct settings *ours, const struct settings *theirs,
                          const struct setting *setting, struct error *error) {
    const struct settings *sides[] = {ours, theirs};
    for (size_t side = 0; side < COUNT_OF(sides); side++)
        for (size_t i = 0; i < sides[side]->custom_count; i++)
            if (!value_agrees(ours, theirs, setting, sides[side]->custom[i].key, error))
                return false;
    return true;
}

static bool setting_agrees(const struct settings *ours, const struct settings *theirs,
                           const struct setting *setting, struct error *error) {
    return setting->type == TYPE_CUSTOM ? custom_agrees(ours, theirs, setting, error)
                                        : value_agrees(ours, theirs, setting, NULL, error);
}

bool settings_agree(const struct settings *ours, const struct settings *theirs, unsigned scopes,
                    struct error *error) {
    for (const struct setting *setting = SETTINGS; setting < SETTINGS_END; setting++)
        if ((setting->scope & scopes) && !setting_agrees(ours, theirs, setting, error))
            return false;
    return true;
}

static void take_defaults(struct settings *defaults) {
    reader_start(&(struct reader){0}, defaults, NULL);
}

bool settings_is_default(const struct settings *settings, const char *key) {
    struct settings defaults;
    take_defaults(&defaults);
    struct error difference;
    return setting_agrees(&defaults, settings, setting_find(key), &difference);
}

char *settings_dump_as_given(const struct settings *settings) {
    struct settings defaults;
    take_defaults(&defaults);
    uint64_t given = settings->named;
    struct error difference;
    for (const struct setting *setting = SETTINGS; setting < SETTINGS_END; setting++)
        if (!setting_agrees(&defaults, settings, setting, &difference))
            given |= setting_bit(setting);
    return dump_some(settings, given);
}
