/* Lays one source after another over the defaults. Private to common/settings. */
#ifndef REKNIT_SETTINGS_READER_H
#define REKNIT_SETTINGS_READER_H

#include "common/settings/table.h"

/* In rising order of precedence. */
enum source { SOURCE_DEFAULT, SOURCE_FILE, SOURCE_ENVIRONMENT, SOURCE_OVERRIDE };

struct origin {
    enum source source;
    size_t line;              /* in the file */
    bool merged;              /* it came through `<<`, so it gives way to another mention */
    const char *old_variable; /* that gave it, or NULL */
};

struct reader {
    struct settings *settings;
    const char *file_name;
    const char *file_key;                /* as in settings_sources */
    struct origin origins[MAX_SETTINGS]; /* by row of the table */
    struct origin custom_origins[MAX_CUSTOM_SETTINGS];
};

void reader_start(struct reader *reader, struct settings *settings, const char *file_name);
/* Comes before any reader_assign. */
bool reader_read_file(struct reader *reader, const char *text, size_t text_bytes,
                      struct error *error);
/* `text` is YAML for a list, and is taken as it stands for anything else. */
bool reader_assign(struct reader *reader, enum source source, const char *key, const char *text,
                   struct error *error);
bool reader_assign_old(struct reader *reader, const struct setting *setting,
                       const struct old_variable *variable, const char *text, struct error *error);
/* Puts the custom settings in their canonical order. No source may follow. */
void reader_finish(struct reader *reader);

const struct origin *reader_origin(const struct reader *reader, const struct setting *setting);
/* Puts where a setting got its value, and its key, in front of an error. */
void reader_locate(const struct reader *reader, const struct setting *setting, struct error *error);

#endif
