#include "common/report/text.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/basics.h"
#include "common/base/text.h"

#define REPLACEMENT "\uFFFD"

/* The length of the character that the text begins with, or 0 if that is none to keep. */
static size_t character_bytes(const char *text, size_t bytes_left) {
    return *text == '\n' || *text == '\t' ? 1 : text_character_bytes(text, bytes_left);
}

static json_t *clean_text(const char *text, size_t bytes, size_t max_bytes) {
    /* The last character may reach beyond the limit, and the ellipsis follows it. */
    char *clean = allocate(MIN(bytes, max_bytes) + 2, strlen(REPLACEMENT)), *end = clean;
    size_t read = 0;
    while (read < MIN(bytes, max_bytes)) {
        size_t kept = character_bytes(text + read, bytes - read);
        end = kept ? mempcpy(end, text + read, kept) : stpcpy(end, REPLACEMENT);
        read += MAX(kept, 1);
    }
    if (read < bytes)
        end = stpcpy(end, "\u2026");
    json_t *string = json_stringn(clean, end - clean);
    free(clean);
    return string;
}

json_t *report_text(const char *text, size_t bytes) {
    return clean_text(text, bytes, bytes);
}

static json_t *clean_object(const json_t *object, size_t max_bytes) {
    json_t *copy = json_object(), *value;
    const char *key;
    json_object_foreach((json_t *)object, key, value) {
        json_t *name = clean_text(key, strlen(key), max_bytes);
        json_object_set_new(copy, json_string_value(name), report_clean(value, max_bytes));
        json_decref(name);
    }
    return copy;
}

json_t *report_clean(const json_t *value, size_t max_bytes) {
    if (json_is_string(value))
        return clean_text(json_string_value(value), json_string_length(value), max_bytes);
    if (json_is_object(value))
        return clean_object(value, max_bytes);
    if (!json_is_array(value))
        return json_deep_copy(value);
    json_t *copy = json_array();
    for (size_t i = 0; i < json_array_size(value); i++)
        json_array_append_new(copy, report_clean(json_array_get(value, i), max_bytes));
    return copy;
}
