/* Settings as JSON objects that map each key to its value, which is one line of YAML in a canonical
 * spelling. The functions that return one return a new reference. */
#ifndef REKNIT_SETTINGS_VALUE_MAP_H
#define REKNIT_SETTINGS_VALUE_MAP_H

#include <jansson.h>

#include "common/settings/settings.h"

/* `scopes` is a mask of enum setting_scope. */
json_t *settings_get_values(const struct settings *settings, unsigned scopes);
/* The live settings that can change the result of a step. */
json_t *settings_get_result_values(const struct settings *settings);
/* The inverse of settings_get_result_values. Other settings keep their values. */
bool settings_replace_result_values(struct settings *settings, json_t *values, struct error *error);

#endif
