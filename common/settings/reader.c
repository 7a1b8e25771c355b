#include "common/settings/reader.h"

#include <assert.h>

#include "common/settings/suggest.h"
#include "common/settings/values.h"

#define WORD_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

/* Where one key's value and its origin are kept. */
struct slot {
    void *field;
    struct origin *origin;
};

static void prefix_place(const struct reader *reader, const struct origin *origin, const char *key,
                         struct error *error) {
    if (origin->source == SOURCE_FILE && origin->line)
        error_prefix(error, "%s:%zu", reader->file_name, origin->line);
    else if (origin->source == SOURCE_FILE)
        error_prefix(error, "%s", reader->file_name);
    else if (origin->old_variable)
        error_prefix(error, "%s", origin->old_variable);
    else if (origin->source == SOURCE_ENVIRONMENT)
        error_prefix(error, "%s", scalar_excerpt(setting_variable(key).text).text);
    else if (origin->source == SOURCE_OVERRIDE)
        error_prefix(error, "--set");
}

static bool find_custom_slot(struct reader *reader, const char *name, struct slot *slot,
                             struct error *error) {
    struct settings *settings = reader->settings;
    size_t index = custom_find(settings, name);
    if (!strspn(name, WORD_LETTERS) || name[strspn(name, WORD_LETTERS ".-")])
        return fail(error, "a custom key is words of letters, digits and _, joined by . or -");
    if (strlen(name) >= sizeof settings->custom->key)
        return fail(error, "a custom key is at most %zu bytes", sizeof settings->custom->key - 1);
    if (index == MAX_CUSTOM_SETTINGS)
        return fail(error, "more than %d custom settings", MAX_CUSTOM_SETTINGS);
    SET_TEXT(settings->custom[index].key, name);
    settings->custom_count += index == settings->custom_count;
    *slot = (struct slot){settings->custom[index].value, &reader->custom_origins[index]};
    return true;
}

/* `setting` is what setting_find gave for the key. */
static bool find_slot(struct reader *reader, const struct setting *setting, const char *key,
                      struct slot *slot, struct error *error) {
    if (!setting) {
        (is_section(key) ? explain_section_with_value : explain_unknown_key)(key, error);
        return false;
    }
    if (setting->type == TYPE_CUSTOM)
        return find_custom_slot(reader, key + strlen(CUSTOM_PREFIX), slot, error);
    *slot = (struct slot){(char *)reader->settings + setting->offset,
                          &reader->origins[setting - SETTINGS]};
    return true;
}

static bool read_value(struct reader *reader, struct document *document, const char *key,
                       const struct mapping_entry *entry, struct error *error) {
    const struct setting *setting = setting_find(key);
    struct slot slot;
    if (!find_slot(reader, setting, key, &slot, error))
        return false;
    if (slot.origin->source == SOURCE_FILE && entry->merged)
        return true;
    if (slot.origin->source == SOURCE_FILE && !slot.origin->merged)
        return fail(error, "duplicate key; it is also on line %zu", slot.origin->line);
    *slot.origin = (struct origin){SOURCE_FILE, entry->line, entry->merged, NULL};
    if (setting_is_list(setting))
        return list_from_node(setting, reader->settings, document, entry->value, error);
    const char *text;
    return node_text(entry->value, &text, error) &&
           value_from_text(setting, slot.field, text, error);
}

static bool read_mapping(struct reader *reader, struct document *document, const char *prefix,
                         const struct mapping_entry *parent, struct error *error);

static bool read_entry(struct reader *reader, struct document *document, const char *prefix,
                       const struct mapping_entry *entry, struct error *error) {
    if (!*prefix && entry_holds_anchors(entry))
        return true;
    char key[KEY_BYTES];
    snprintf(key, sizeof key, "%s%s", prefix, entry->key);
    if (is_section(key) && node_is_null(entry->value))
        return true;
    bool is_custom = strncmp(key, CUSTOM_PREFIX, strlen(CUSTOM_PREFIX)) == 0;
    if (entry->value->type == YAML_MAPPING_NODE && (is_custom || is_section(key))) {
        struct phrase inner = scalar_excerpt(key);
        snprintf(key, sizeof key, "%s.", inner.text);
        return read_mapping(reader, document, key, entry, error);
    }
    return read_value(reader, document, key, entry, error) ||
           fail_within(error, "%s", scalar_excerpt(key).text);
}

static bool read_mapping(struct reader *reader, struct document *document, const char *prefix,
                         const struct mapping_entry *parent, struct error *error) {
    struct mapping entries;
    bool valid = document_entries(document, parent->value, prefix, &entries, error);
    for (size_t i = 0; valid && i < entries.count; i++) {
        struct mapping_entry *entry = &entries.items[i];
        entry->merged |= parent->merged;
        valid = read_entry(reader, document, prefix, entry, error) ||
                document_blame(document, entry->line);
    }
    free(entries.items);
    return valid;
}

static bool read_root(struct reader *reader, struct document *document, struct error *error) {
    const yaml_node_t *root =
        reader->file_key ? document_find(document, reader->file_key) : document->root;
    if (!root)
        return true;
    if (root->type == YAML_MAPPING_NODE)
        return read_mapping(reader, document, "", &(struct mapping_entry){.value = root}, error);
    error_set(error, "expected lines of the form `key: value`, with a space after the colon");
    return document_blame(document, node_line(root));
}

bool reader_read_file(struct reader *reader, const char *text, size_t text_bytes,
                      struct error *error) {
    struct document document;
    bool valid =
        document_load(&document, text, text_bytes, error) && read_root(reader, &document, error);
    if (!valid) {
        document_point_out_blanks(&document, text, text_bytes, error);
        prefix_place(reader, &(struct origin){.source = SOURCE_FILE, .line = document.error_line},
                     "", error);
    }
    document_free(&document);
    return valid;
}

static bool assign(struct reader *reader, struct origin origin, const char *key, const char *text,
                   struct error *error) {
    const struct setting *setting = setting_find(key);
    struct slot slot;
    if (find_slot(reader, setting, key, &slot, error) &&
        (setting_is_list(setting) ? list_from_text(setting, reader->settings, text, error)
                                  : value_from_text(setting, slot.field, text, error))) {
        *slot.origin = origin;
        return true;
    }
    error_prefix(error, "%s", scalar_excerpt(key).text);
    prefix_place(reader, &origin, key, error);
    return false;
}

bool reader_assign(struct reader *reader, enum source source, const char *key, const char *text,
                   struct error *error) {
    return assign(reader, (struct origin){.source = source}, key, text, error);
}

bool reader_assign_old(struct reader *reader, const struct setting *setting,
                       const struct old_variable *variable, const char *text, struct error *error) {
    struct origin origin = {.source = SOURCE_ENVIRONMENT, .old_variable = variable->name};
    if (!assign(reader, origin, setting->key, text, error))
        return false;
    if (variable->negated) {
        bool *field = (bool *)((char *)reader->settings + setting->offset);
        *field = !*field;
    }
    return true;
}

void reader_start(struct reader *reader, struct settings *settings, const char *file_name) {
    memset(settings, 0, sizeof *settings);
    *reader = (struct reader){.settings = settings, .file_name = file_name};
    for (const struct setting *setting = SETTINGS; setting < SETTINGS_END; setting++) {
        struct error error;
        bool valid = !setting->initial ||
                     reader_assign(reader, SOURCE_DEFAULT, setting->key, setting->initial, &error);
        assert(valid);
    }
}

static int compare_custom(const void *left, const void *right) {
    return strcmp(((const struct custom_setting *)left)->key,
                  ((const struct custom_setting *)right)->key);
}

void reader_finish(struct reader *reader) {
    struct settings *settings = reader->settings;
    qsort(settings->custom, settings->custom_count, sizeof *settings->custom, compare_custom);
}

const struct origin *reader_origin(const struct reader *reader, const struct setting *setting) {
    return &reader->origins[setting - SETTINGS];
}

void reader_locate(const struct reader *reader, const struct setting *setting,
                   struct error *error) {
    error_prefix(error, "%s", setting->key);
    prefix_place(reader, reader_origin(reader, setting), setting->key, error);
}
