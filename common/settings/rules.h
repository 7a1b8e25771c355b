/* The rules under `buffers`, as YAML and back. Private to common/settings. */
#ifndef REKNIT_SETTINGS_RULES_H
#define REKNIT_SETTINGS_RULES_H

#include "common/settings/document.h"
#include "common/settings/printout.h"
#include "common/settings/settings.h"

/* `node` is NULL for an empty document. */
bool rules_from_node(struct settings *settings, struct document *document, const yaml_node_t *node,
                     struct error *error);
/* On one line, without the keys that have their defaults. */
void rules_print(struct printout *out, const struct settings *settings);

#endif
