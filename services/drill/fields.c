#include "services/drill/fields.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/basics.h"

static enum measure measure_of(const struct field *field) {
    return field->type == FIELD_DURATION ? MEASURE_DURATION : MEASURE_COUNT;
}

static bool read_choice(const struct field *field, const char *text, int *index,
                        struct error *error) {
    if (scalar_parse_choice(text, field->choices, index, error))
        return true;
    error_set(error, "\"%s\" is not one of", scalar_excerpt(text).text);
    for (size_t i = 0; field->choices[i]; i++)
        text_append(error->text, sizeof error->text, "%s %s", i ? "," : "", field->choices[i]);
    return false;
}

static bool read_scalar(const struct field *field, const char *text, char *object,
                        struct error *error) {
    bool has_twin = field[1].key && strcmp(field[1].key, field->key) == 0;
    if (has_twin && *text && isalpha((unsigned char)text[strlen(text) - 1]))
        field++;
    void *value = object + field->offset;
    switch (field->type) {
    case FIELD_FRACTION:
        return scalar_parse_real(text, value, error) &&
               (*(double *)value <= 1 || fail(error, "expected a fraction from 0 to 1"));
    case FIELD_CHOICE:
        return read_choice(field, text, value, error);
    case FIELD_TEXT:
        set_text(value, field->most, text);
        return (*text && strlen(text) < field->most) ||
               fail(error, "expected a text of 1 to %zu bytes", (size_t)field->most - 1);
    default:
        return scalar_parse_whole(text, measure_of(field), field->least, field->most, value, error);
    }
}

static bool read_entry(const struct field *table, const struct mapping_entry *entry, void *object,
                       struct error *error) {
    const char *text;
    for (const struct field *field = table; field->key; field++)
        if (strcmp(field->key, entry->key) == 0)
            return field->type == FIELD_NESTED || (node_text(entry->value, &text, error) &&
                                                   read_scalar(field, text, object, error));
    error_set(error, "unknown key; the keys here are %s", table->key);
    for (const struct field *field = table + 1; field->key; field++)
        if (strcmp(field->key, field[-1].key) != 0)
            text_append(error->text, sizeof error->text, ", %s", field->key);
    return false;
}

bool fields_read(struct document *document, const yaml_node_t *mapping, const struct field *table,
                 void *object, struct mapping *entries, struct error *error) {
    *entries = (struct mapping){0};
    if (!mapping || node_is_null(mapping))
        return true;
    if (mapping->type != YAML_MAPPING_NODE) {
        error_set(error, "expected a mapping, such as {%s: ...}", table->key);
        return document_blame(document, node_line(mapping));
    }
    if (!document_entries(document, mapping, "", entries, error))
        return false;
    for (size_t i = 0; i < entries->count; i++) {
        const struct mapping_entry *entry = &entries->items[i];
        bool holds_anchors = mapping == document->root && entry_holds_anchors(entry);
        if (!holds_anchors && !read_entry(table, entry, object, error))
            return entry_blame(document, entry, error);
    }
    return true;
}

static bool differs(const struct field *field, const void *value, const void *blank) {
    if (field->type == FIELD_TEXT)
        return strcmp(value, blank) != 0;
    return field->type != FIELD_NESTED &&
           memcmp(value, blank, field->type == FIELD_CHOICE ? sizeof(int) : sizeof(uint64_t)) != 0;
}

static void print_value(const struct field *field, const void *value, struct printout *out) {
    if (field->type == FIELD_TEXT)
        printout_quote(out, value);
    else if (field->type == FIELD_CHOICE)
        printout_add(out, "%s", field->choices[*(const int *)value]);
    else if (field->type == FIELD_FRACTION)
        printout_add(out, "%s", scalar_spell_real(*(const double *)value).text);
    else
        printout_add(out, "%s",
                     scalar_spell_whole(*(const uint64_t *)value, measure_of(field)).text);
}

size_t fields_print(const struct field *table, const void *object, const void *blank,
                    struct printout *out) {
    size_t count = 0;
    for (const struct field *field = table; field->key; field++) {
        const char *value = (const char *)object + field->offset;
        if (!differs(field, value, (const char *)blank + field->offset))
            continue;
        printout_add(out, "%s%s: ", count++ ? ", " : "", field->key);
        print_value(field, value, out);
    }
    return count;
}
