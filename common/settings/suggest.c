#include "common/settings/suggest.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "common/settings/table.h"

struct guess {
    char key[KEY_BYTES];
    size_t cost;
};

static bool alike(char left, char right) {
    return tolower((unsigned char)left) == tolower((unsigned char)right);
}

/* Insertions, deletions, changes and swaps of neighbours. */
static size_t edit_distance(const char *left, const char *right) {
    size_t rows = strnlen(left, KEY_BYTES - 1), columns = strnlen(right, KEY_BYTES - 1);
    uint8_t cost[KEY_BYTES][KEY_BYTES];
    for (size_t i = 0; i <= rows; i++)
        for (size_t j = 0; j <= columns; j++) {
            size_t best = i + j;
            if (i && j) {
                best = MIN(cost[i - 1][j], cost[i][j - 1]) + 1U;
                best = MIN(best, cost[i - 1][j - 1] + (size_t)!alike(left[i - 1], right[j - 1]));
            }
            if (i > 1 && j > 1 && alike(left[i - 1], right[j - 2]) &&
                alike(left[i - 2], right[j - 1]))
                best = MIN(best, cost[i - 2][j - 2] + 1U);
            cost[i][j] = (uint8_t)best;
        }
    return cost[rows][columns];
}

static const char *last_name(const char *key) {
    const char *dot = strrchr(key, '.');
    return dot ? dot + 1 : key;
}

/* The right name in the wrong section, or in none, counts as one slip. */
static void consider(struct guess *best, const char *key, const char *candidate) {
    size_t cost =
        MIN(edit_distance(key, candidate), edit_distance(last_name(key), last_name(candidate)) + 1);
    if (cost < best->cost) {
        SET_TEXT(best->key, candidate);
        best->cost = cost;
    }
}

static void append_keys(const char *section, struct error *error) {
    const char *separator = "";
    for (const struct setting *setting = SETTINGS; setting < SETTINGS_END; setting++)
        if (setting_is_in(setting, section)) {
            text_append(error->text, sizeof error->text, "%s%s", separator, setting->key);
            separator = ", ";
        }
}

void explain_unknown_key(const char *key, struct error *error) {
    struct guess best = {.cost = 2 + strlen(last_name(key)) / 3};
    char section[KEY_BYTES];
    for (const struct setting *setting = SETTINGS; setting < SETTINGS_END; setting++) {
        snprintf(section, sizeof section, "%.*s", (int)setting_section_length(setting),
                 setting->key);
        if (*section)
            consider(&best, key, section);
        if (setting->type != TYPE_CUSTOM)
            consider(&best, key, setting->key);
    }
    snprintf(section, sizeof section, "%.*s", (int)strcspn(key, "."), key);

    if (strchr(key, ':')) {
        error_set(error, "unknown key; put a space after the colon");
    } else if (*best.key) {
        error_set(error, "unknown key; did you mean %s?", best.key);
    } else if (is_section(section)) {
        error_set(error, "unknown key; this section has ");
        append_keys(section, error);
    } else {
        error_set(error, "unknown key; settings for your own trainer go under custom");
    }
}

void explain_section_with_value(const char *section, struct error *error) {
    error_set(error, "this is a section, not a value; set ");
    append_keys(section, error);
}
