/* A job's settings as they hold on one of its hosts. */
#include <string.h>

#include "common/settings/table.h"

static size_t field_bytes(const struct setting *setting, const char *field) {
    switch (setting->type) {
    case TYPE_BOOLEAN:
        return sizeof(bool);
    case TYPE_CHOICE:
        return sizeof(int);
    case TYPE_TEXT:
    case TYPE_PATH:
        return strlen(field) + 1;
    default:
        return sizeof(uint64_t); /* no list is a host's own */
    }
}

bool settings_adopt(struct settings *settings, const char *job_text, struct error *error) {
    struct settings adopted;
    if (!settings_parse(&adopted, job_text, error))
        return false;
    for (const struct setting *setting = SETTINGS; setting < SETTINGS_END; setting++) {
        const char *own = (const char *)settings + setting->offset;
        if (setting->scope == SCOPE_HOST)
            memcpy((char *)&adopted + setting->offset, own, field_bytes(setting, own));
    }
    *settings = adopted;
    return true;
}
