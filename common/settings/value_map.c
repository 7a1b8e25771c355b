#include "common/settings/value_map.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/settings/printout.h"
#include "common/settings/reader.h"

static void add_value(json_t *values, const struct settings *settings,
                      const struct setting *setting, const char *custom_name) {
    char key[KEY_BYTES];
    snprintf(key, sizeof key, "%s%s", custom_name ? CUSTOM_PREFIX : setting->key,
             custom_name ? custom_name : "");
    char *text = setting_format_yaml(settings, setting, custom_name);
    json_object_set_new(values, key, json_string(text));
    free(text);
}

static void add_setting(json_t *values, const struct settings *settings,
                        const struct setting *setting) {
    if (setting->type != TYPE_CUSTOM)
        add_value(values, settings, setting, NULL);
    for (size_t i = 0; setting->type == TYPE_CUSTOM && i < settings->custom_count; i++)
        add_value(values, settings, setting, settings->custom[i].key);
}

json_t *settings_get_values(const struct settings *settings, unsigned scopes) {
    json_t *values = json_object();
    for (const struct setting *setting = SETTINGS; setting < SETTINGS_END; setting++)
        if (setting->scope & scopes)
            add_setting(values, settings, setting);
    return values;
}

static bool is_live_and_affects_results(const struct setting *setting) {
    return setting && setting->scope == SCOPE_LIVE && setting->affects_results;
}

json_t *settings_get_result_values(const struct settings *settings) {
    json_t *values = json_object();
    for (const struct setting *setting = SETTINGS; setting < SETTINGS_END; setting++)
        if (is_live_and_affects_results(setting))
            add_setting(values, settings, setting);
    return values;
}

bool settings_replace_result_values(struct settings *settings, json_t *values,
                                    struct error *error) {
    struct printout yaml = {0};
    printout_add(&yaml, "%s", "");
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(values, key, value) {
        if (is_live_and_affects_results(setting_find(key)) && json_is_string(value))
            printout_add(&yaml, "%s: %s\n", key, json_string_value(value));
    }
    memset(settings->custom, 0, sizeof settings->custom);
    settings->custom_count = 0;
    struct reader reader = {.settings = settings, .file_name = "settings"};
    bool is_valid = reader_read_file(&reader, yaml.text, strlen(yaml.text), error);
    reader_finish(&reader);
    free(yaml.text);
    return is_valid;
}
