/* Each setting, declared once. Private to common/settings. */
#ifndef REKNIT_SETTINGS_TABLE_H
#define REKNIT_SETTINGS_TABLE_H

#include "common/settings/scalars.h"
#include "common/settings/settings.h"

#define CUSTOM_PREFIX "custom."
#define VARIABLE_PREFIX "REKNIT_"

enum { MAX_SETTINGS = 64, MAX_OLD_VARIABLES = 2, KEY_BYTES = 128 };

enum setting_type {
    TYPE_WHOLE,    /* uint64_t */
    TYPE_REAL,     /* double, 0 or more */
    TYPE_FRACTION, /* double, 0 or more and below 1 */
    TYPE_BOOLEAN,  /* bool */
    TYPE_CHOICE,   /* int */
    TYPE_TEXT,     /* char[] */
    TYPE_PATH,     /* char[] */
    TYPE_WIDTHS,   /* trainer.hidden */
    TYPE_CAPS,     /* reducer.first_caps and reducer.bucket_bytes */
    TYPE_PATTERNS, /* ignore */
    TYPE_RULES,    /* buffer_rules and plugins */
    TYPE_CUSTOM,   /* every key under CUSTOM_PREFIX */
};

/* A name in the environment that still works, with a warning. */
struct old_variable {
    const char *name;
    bool negated; /* of a boolean: it says the opposite */
};

struct setting {
    const char *key;
    const char *initial; /* the default, as --set would give it */
    enum setting_scope scope;
    const char *help;
    size_t offset;
    enum setting_type type;
    enum measure measure;
    uint64_t least, most; /* of a number, or of a text's length */
    const char *const *choices;
    bool affects_results; /* of a live setting: a repeated step must have its first value */
    struct old_variable old_variables[MAX_OLD_VARIABLES]; /* earlier ones win */
};

/* The keys of a section are neighbours. */
extern const struct setting SETTINGS[];
extern const struct setting *const SETTINGS_END;

/* Its place in `named`. */
static inline uint64_t setting_bit(const struct setting *setting) {
    return UINT64_C(1) << (setting - SETTINGS);
}

/* NULL if there is none. */
const struct setting *setting_find(const char *key);
/* The length of "section" in "section.name", and 0 for a key outside any. */
size_t setting_section_length(const struct setting *setting);
bool setting_opens_section(const struct setting *setting);
bool setting_is_in(const struct setting *setting, const char *section);
bool is_section(const char *key);
/* The environment variable that sets a key. */
struct phrase setting_variable(const char *key);
size_t setting_old_variable_count(const struct setting *setting);
/* The value as one line of YAML, for the caller to free. `custom_name` is NULL for all but a
 * custom setting. */
char *setting_format_yaml(const struct settings *settings, const struct setting *setting,
                          const char *custom_name);
/* The index of custom.NAME, or custom_count. */
size_t custom_find(const struct settings *settings, const char *name);

#endif
