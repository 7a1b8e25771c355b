/* Private to common/settings. */
#ifndef REKNIT_SETTINGS_SUGGEST_H
#define REKNIT_SETTINGS_SUGGEST_H

#include "common/base/error.h"

/* Each sets an error that says what may have been meant. */
void explain_unknown_key(const char *key, struct error *error);
void explain_section_with_value(const char *section, struct error *error);

#endif
