/* Single values as people write them. Whatever could be read in two ways is refused. */
#ifndef REKNIT_SETTINGS_SCALARS_H
#define REKNIT_SETTINGS_SCALARS_H

#include <stddef.h>
#include <stdint.h>

#include "common/base/text.h"

/* Sizes are held in bytes and durations in milliseconds. */
enum measure { MEASURE_COUNT, MEASURE_SIZE, MEASURE_DURATION };

/* A little text that is returned by value, to be used within one expression. */
struct phrase {
    char text[96];
};

bool scalar_parse_whole(const char *text, enum measure measure, uint64_t least, uint64_t most,
                        uint64_t *value, struct error *error);
/* Finite, and not negative. */
bool scalar_parse_real(const char *text, double *value, struct error *error);
bool scalar_parse_boolean(const char *text, bool *value, struct error *error);
/* `choices` ends with NULL. */
bool scalar_parse_choice(const char *text, const char *const *choices, int *index,
                         struct error *error);

/* Each of these two parses back to the same value. */
struct phrase scalar_spell_whole(uint64_t value, enum measure measure);
struct phrase scalar_spell_real(double value);
/* "a, b or c" */
struct phrase scalar_spell_choices(const char *const *choices);
/* The start of a person's text, safe to put in a one-line message. */
struct phrase scalar_excerpt(const char *text);

#endif
