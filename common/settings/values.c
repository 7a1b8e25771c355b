#include "common/settings/values.h"

#include <assert.h>

#include "common/settings/rules.h"

bool value_store_text(char *field, size_t least, size_t most, const char *text,
                      struct error *error) {
    size_t length = strlen(text);
    if (length < least)
        return fail(error, "cannot be empty");
    if (length > most)
        return fail(error, "longer than the limit of %zu bytes", most);
    strncpy(field, text, most + 1);
    return true;
}

bool value_from_text(const struct setting *setting, void *field, const char *text,
                     struct error *error) {
    assert(!setting_is_list(setting));
    switch (setting->type) {
    case TYPE_WHOLE:
        return scalar_parse_whole(text, setting->measure, setting->least, setting->most, field,
                                  error);
    case TYPE_REAL:
        return scalar_parse_real(text, field, error);
    case TYPE_FRACTION:
        return scalar_parse_real(text, field, error) &&
               (*(double *)field < 1 ||
                fail(error, "%s is out of range; it must be below 1", scalar_excerpt(text).text));
    case TYPE_BOOLEAN:
        return scalar_parse_boolean(text, field, error);
    case TYPE_CHOICE:
        return scalar_parse_choice(text, setting->choices, field, error);
    default:
        return value_store_text(field, setting->least, setting->most, text, error);
    }
}

static bool add_width(const struct setting *setting, struct settings *settings, const char *text,
                      struct error *error) {
    if (settings->trainer.hidden_count == MAX_HIDDEN_LAYERS)
        return fail(error, "more than %d layers", MAX_HIDDEN_LAYERS);
    return scalar_parse_whole(text, MEASURE_COUNT, setting->least, setting->most,
                              &settings->trainer.hidden[settings->trainer.hidden_count++], error);
}

static bool add_joined_widths(const struct setting *setting, struct settings *settings,
                              const char *text, struct error *error) {
    char *copy = copy_text(text), *rest = copy;
    bool added = true;
    while (added && rest)
        added = add_width(setting, settings, strsep(&rest, ","), error);
    free(copy);
    return added;
}

/* The size before it becomes one of the first caps. */
static bool add_cap(const struct setting *setting, struct settings *settings, size_t index,
                    const char *text, struct error *error) {
    if (index == MAX_BUCKET_CAPS)
        return fail(error, "more than %d sizes", MAX_BUCKET_CAPS);
    if (index)
        settings->reducer.first_caps[settings->reducer.first_cap_count++] =
            settings->reducer.bucket_bytes;
    return scalar_parse_whole(text, setting->measure, setting->least, setting->most,
                              &settings->reducer.bucket_bytes, error);
}

static bool add_pattern(struct settings *settings, const char *text, struct error *error) {
    if (settings->ignore_count == MAX_IGNORE_PATTERNS)
        return fail(error, "more than %d patterns", MAX_IGNORE_PATTERNS);
    return value_store_text(settings->ignore[settings->ignore_count++], 1, PATTERN_BYTES - 1, text,
                            error);
}

static bool add_item(const struct setting *setting, struct settings *settings, size_t index,
                     const char *text, struct error *error) {
    return setting->type == TYPE_WIDTHS ? add_width(setting, settings, text, error)
           : setting->type == TYPE_CAPS ? add_cap(setting, settings, index, text, error)
                                        : add_pattern(settings, text, error);
}

/* What is written without brackets. Sizes are not split at commas: 1,5MiB means one size. */
static bool add_bare(const struct setting *setting, struct settings *settings, const char *text,
                     struct error *error) {
    if (setting->type == TYPE_WIDTHS)
        return add_joined_widths(setting, settings, text, error);
    return (setting->type == TYPE_PATTERNS && !*text) ||
           add_item(setting, settings, 0, text, error);
}

static void empty_list(const struct setting *setting, struct settings *settings) {
    if (setting->type == TYPE_WIDTHS) {
        memset(settings->trainer.hidden, 0, sizeof settings->trainer.hidden);
        settings->trainer.hidden_count = 0;
    } else if (setting->type == TYPE_CAPS) {
        memset(settings->reducer.first_caps, 0, sizeof settings->reducer.first_caps);
        settings->reducer.first_cap_count = 0;
    } else {
        memset(settings->ignore, 0, sizeof settings->ignore);
        settings->ignore_count = 0;
    }
}

bool list_from_node(const struct setting *setting, struct settings *settings,
                    struct document *document, const yaml_node_t *node, struct error *error) {
    assert(setting_is_list(setting));
    if (setting->type == TYPE_RULES)
        return rules_from_node(settings, document, node, error);
    empty_list(setting, settings);
    const char *text = "";
    if (node && node->type == YAML_MAPPING_NODE)
        return fail(error, "expected a list such as %s, not a mapping",
                    setting->type == TYPE_CAPS       ? "[1MiB, 25MiB]"
                    : setting->type == TYPE_PATTERNS ? "[\"head.*\"]"
                                                     : setting->initial);
    if (!node || node->type == YAML_SCALAR_NODE)
        return (!node || node_text(node, &text, error)) && add_bare(setting, settings, text, error);
    if (setting->type == TYPE_CAPS && !node_item_count(node))
        return fail(error, "needs at least one size");
    for (size_t i = 0; i < node_item_count(node); i++) {
        const yaml_node_t *item = document_item(document, node, i);
        if (!node_text(item, &text, error) || !add_item(setting, settings, i, text, error))
            return document_blame(document, node_line(item));
    }
    return true;
}

bool list_from_text(const struct setting *setting, struct settings *settings, const char *text,
                    struct error *error) {
    /* YAML would take the star of a lone pattern for an alias. */
    if (setting->type != TYPE_RULES && text[strspn(text, " ")] != '[') {
        empty_list(setting, settings);
        return add_bare(setting, settings, text, error);
    }
    struct document document;
    bool valid = document_load(&document, text, strlen(text), error) &&
                 list_from_node(setting, settings, &document, document.root, error);
    document_free(&document);
    return valid;
}
