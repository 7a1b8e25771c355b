/* For Criterion tests of what reads settings. */
#ifndef REKNIT_TESTS_SETTINGS_H
#define REKNIT_TESTS_SETTINGS_H

#include <criterion/criterion.h>
#include <string.h>

#include "common/settings/settings.h"

#define LIST(...) ((const char *const[]){__VA_ARGS__, NULL})

/* `file` is the text of job.yaml. It and the NULL-terminated lists may each be NULL. */
static inline struct settings_sources sources_of(const char *file, const char *const *environment,
                                                 const char *const *overrides) {
    size_t override_count = 0;
    while (overrides && overrides[override_count])
        override_count++;
    return (struct settings_sources){.file_name = "job.yaml",
                                     .file_text = file,
                                     .file_bytes = file ? strlen(file) : 0,
                                     .working_directory = "/here",
                                     .environment = environment,
                                     .overrides = overrides,
                                     .override_count = override_count};
}

/* Valid until the next call. */
static inline const struct settings *resolved(struct settings_sources sources) {
    static struct settings settings;
    struct error error;
    cr_assert(settings_resolve(&settings, &sources, &error), "%s", error.text);
    return &settings;
}

static inline void expect_value(struct settings_sources sources, const char *key,
                                const char *expected) {
    char text[PATH_MAX];
    cr_assert(settings_format(resolved(sources), key, text, sizeof text), "no %s", key);
    cr_expect_str_eq(text, expected, "%s is \"%s\", not \"%s\"", key, text, expected);
}

/* The error must be one line that starts with `expected`. */
static inline void expect_refusal(struct settings_sources sources, const char *expected) {
    static struct settings settings;
    struct error error;
    cr_assert_not(settings_resolve(&settings, &sources, &error), "accepted, not: %s", expected);
    cr_expect(strncmp(error.text, expected, strlen(expected)) == 0 && !strchr(error.text, '\n'),
              "got:  %s\nwant: %s", error.text, expected);
}

#endif
