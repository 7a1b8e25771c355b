/* Checks one setting's value and stores it. Private to common/settings. */
#ifndef REKNIT_SETTINGS_VALUES_H
#define REKNIT_SETTINGS_VALUES_H

#include "common/settings/document.h"
#include "common/settings/table.h"

/* `field` is where the value goes. Unused room is zeroed, so equal settings have equal bytes. */
bool value_from_text(const struct setting *setting, void *field, const char *text,
                     struct error *error);
bool value_store_text(char *field, size_t least, size_t most, const char *text,
                      struct error *error);
/* A list as --set and the environment give it. */
bool list_from_text(const struct setting *setting, struct settings *settings, const char *text,
                    struct error *error);
/* For a setting that is a list. `node` is NULL for an empty document. */
bool list_from_node(const struct setting *setting, struct settings *settings,
                    struct document *document, const yaml_node_t *node, struct error *error);

static inline bool setting_is_list(const struct setting *setting) {
    return setting->type == TYPE_WIDTHS || setting->type == TYPE_CAPS ||
           setting->type == TYPE_PATTERNS || setting->type == TYPE_RULES;
}

#endif
