#include "common/settings/environment.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "common/settings/printout.h"

#define CUSTOM_VARIABLES VARIABLE_PREFIX "CUSTOM_"

/* NULL if `assignment` does not set `name`, or sets it to nothing, which is how shells and
 * container files pass on a variable that is unset. */
static const char *value_of(const char *assignment, const char *name) {
    size_t length = strlen(name);
    bool sets = strncmp(assignment, name, length) == 0 && assignment[length] == '=';
    return sets && assignment[length + 1] ? assignment + length + 1 : NULL;
}

const char *environment_find(const char *const *environment, const char *name) {
    const char *value = NULL;
    for (; environment && *environment && !value; environment++)
        value = value_of(*environment, name);
    return value;
}

/* A variable's name has lost the key's case and dots, so a key that the file has comes first. */
static bool read_custom_variable(struct reader *reader, const char *assignment,
                                 struct error *error) {
    const struct settings *settings = reader->settings;
    const char *name = assignment + strlen(CUSTOM_VARIABLES), *equals = strchr(name, '=');
    if (!equals || !equals[1])
        return true;
    char key[KEY_BYTES];
    for (size_t i = 0; i < settings->custom_count; i++) {
        snprintf(key, sizeof key, CUSTOM_PREFIX "%s", settings->custom[i].key);
        if (value_of(assignment, setting_variable(key).text))
            return reader_assign(reader, SOURCE_ENVIRONMENT, key, equals + 1, error);
    }
    snprintf(key, sizeof key, CUSTOM_PREFIX "%.*s", (int)(equals - name), name);
    for (char *letter = key; *letter; letter++)
        *letter = (char)tolower((unsigned char)*letter);
    return reader_assign(reader, SOURCE_ENVIRONMENT, key, equals + 1, error);
}

/* From the weakest name to the strongest, so that a bad value is refused even if it loses. */
static bool read_variables(struct reader *reader, const struct setting *setting,
                           const char *const *environment, struct error *error) {
    for (size_t i = setting_old_variable_count(setting); i-- > 0;) {
        const struct old_variable *old = &setting->old_variables[i];
        const char *value = environment_find(environment, old->name);
        if (value && !reader_assign_old(reader, setting, old, value, error))
            return false;
    }
    const char *value = environment_find(environment, setting_variable(setting->key).text);
    return !value || reader_assign(reader, SOURCE_ENVIRONMENT, setting->key, value, error);
}

bool environment_read(struct reader *reader, const char *const *environment, struct error *error) {
    for (const struct setting *setting = SETTINGS; setting < SETTINGS_END; setting++)
        if (setting->type != TYPE_CUSTOM && !read_variables(reader, setting, environment, error))
            return false;
    for (; environment && *environment; environment++)
        if (strncmp(*environment, CUSTOM_VARIABLES, strlen(CUSTOM_VARIABLES)) == 0 &&
            !read_custom_variable(reader, *environment, error))
            return false;
    return true;
}

bool settings_reads_variable(const char *assignment) {
    for (const struct setting *setting = SETTINGS; setting < SETTINGS_END; setting++)
        for (size_t i = 0; i < setting_old_variable_count(setting); i++)
            if (value_of(assignment, setting->old_variables[i].name))
                return true;
    return strncmp(assignment, VARIABLE_PREFIX, strlen(VARIABLE_PREFIX)) == 0;
}

char *settings_deprecations(const char *const *environment) {
    struct printout out = {0};
    printout_add(&out, "%s", "");
    for (const struct setting *setting = SETTINGS; setting < SETTINGS_END; setting++)
        for (size_t i = 0; i < setting_old_variable_count(setting); i++) {
            const struct old_variable *old = &setting->old_variables[i];
            if (environment_find(environment, old->name))
                printout_add(&out, "warning: %s is deprecated; use %s%s\n", old->name,
                             setting_variable(setting->key).text,
                             old->negated ? ", which says the opposite" : "");
        }
    return out.text;
}
