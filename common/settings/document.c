#include "common/settings/document.h"

#include <sodium.h>

#include "common/base/basics.h"
#include "common/settings/scalars.h"

#define CORE_TAGS "tag:yaml.org,2002:"
#define MERGE_KEY "<<"
#define ANCHORS_PREFIX "x-"
#define NO_BREAK_SPACE "\xc2\xa0"

static const yaml_node_t *node_at(const struct document *document, int id) {
    return document->yaml.nodes.start + id - 1;
}

static const char *raw_text(const yaml_node_t *scalar) {
    return (const char *)scalar->data.scalar.value;
}

size_t node_line(const yaml_node_t *node) {
    return node->start_mark.line + 1;
}

size_t node_item_count(const yaml_node_t *sequence) {
    return (size_t)(sequence->data.sequence.items.top - sequence->data.sequence.items.start);
}

const yaml_node_t *document_item(const struct document *document, const yaml_node_t *sequence,
                                 size_t index) {
    return node_at(document, sequence->data.sequence.items.start[index]);
}

bool node_is_null(const yaml_node_t *node) {
    if (node->type != YAML_SCALAR_NODE || node->data.scalar.style != YAML_PLAIN_SCALAR_STYLE)
        return false;
    const char *text = raw_text(node);
    return !*text || strcmp(text, "~") == 0 || strcasecmp(text, "null") == 0;
}

bool node_text(const yaml_node_t *node, const char **text, struct error *error) {
    if (node->type != YAML_SCALAR_NODE)
        return fail(error, "expected a single value, not a %s",
                    node->type == YAML_SEQUENCE_NODE ? "list" : "mapping");
    *text = node_is_null(node) ? "" : raw_text(node);
    return true;
}

void document_note_line(struct document *document, size_t line) {
    if (!document->error_line)
        document->error_line = line;
}

/* libyaml knows only the offset of a byte that it cannot decode. */
static size_t line_at(const char *text, size_t offset) {
    size_t line = 1;
    for (size_t i = 0; i < offset; i++)
        line += text[i] == '\n';
    return line;
}

void document_point_out_blanks(const struct document *document, const char *text, size_t text_bytes,
                               struct error *error) {
    size_t line = 1;
    for (size_t i = 0; i + 1 < text_bytes && line <= document->error_line; i++) {
        /* A parser may trip one line after the cause. */
        if (line + 1 >= document->error_line && memcmp(text + i, NO_BREAK_SPACE, 2) == 0) {
            text_append(error->text, sizeof error->text, " (line %zu has a no-break space)", line);
            return;
        }
        line += text[i] == '\n';
    }
}

static bool mentions(const char *message, const char *word) {
    return message && strstr(message, word);
}

static void explain_syntax(struct document *document, const yaml_parser_t *parser, const char *text,
                           struct error *error) {
    if (parser->error == YAML_READER_ERROR) {
        error_set(error, "%s; save the file as UTF-8 text", parser->problem);
        document_note_line(document, line_at(text, parser->problem_offset));
        return;
    }
    int obstacle = parser->error == YAML_SCANNER_ERROR ? *parser->buffer.pointer : 0;
    if (obstacle == '\t')
        error_set(error, "YAML does not allow a tab here; indent with spaces");
    else if (obstacle == '`')
        error_set(error, "YAML does not allow a backtick here; remove any Markdown fence");
    else if (mentions(parser->problem, "alias") || mentions(parser->context, "alias"))
        error_set(error, "no such anchor; put quotes around a pattern that starts with *");
    else if (parser->context)
        error_set(error, "%s (%s that starts on line %zu)", parser->problem, parser->context,
                  parser->context_mark.line + 1);
    else
        error_set(error, "%s", parser->problem ? parser->problem : "out of memory");
    document_note_line(document, parser->problem_mark.line + 1);
}

static bool check_limits(size_t depth, size_t nodes, struct error *error) {
    if (depth > MAX_DOCUMENT_DEPTH)
        return fail(error, "nested more than %d deep", MAX_DOCUMENT_DEPTH);
    if (nodes > MAX_DOCUMENT_NODES)
        return fail(error, "more than %d keys and values", MAX_DOCUMENT_NODES);
    return true;
}

/* libyaml's time grows with the square of the nesting and of the anchors, so these are counted
 * before it builds anything. */
static bool survey(struct document *document, yaml_parser_t *parser, struct error *error) {
    size_t depth = 0, nodes = 0;
    yaml_event_t event;
    while (yaml_parser_parse(parser, &event)) {
        yaml_event_type_t type = event.type;
        size_t line = event.start_mark.line + 1;
        yaml_event_delete(&event);
        if (type == YAML_STREAM_END_EVENT)
            return true;
        bool opens = type == YAML_MAPPING_START_EVENT || type == YAML_SEQUENCE_START_EVENT;
        depth += opens;
        depth -= type == YAML_MAPPING_END_EVENT || type == YAML_SEQUENCE_END_EVENT;
        nodes += opens || type == YAML_SCALAR_EVENT || type == YAML_ALIAS_EVENT;
        if (!check_limits(depth, nodes, error))
            return document_blame(document, line);
    }
    return false;
}

/* Empty documents do not count: a stray `---` makes one. */
static bool build(struct document *document, yaml_parser_t *parser, struct error *error) {
    yaml_document_t next;
    while (yaml_parser_load(parser, &next)) {
        const yaml_node_t *root = yaml_document_get_root_node(&next);
        size_t line = next.start_mark.line + 1;
        bool at_end = !root, is_empty = at_end || node_is_null(root);
        if (!is_empty && !document->root) {
            document->yaml = next;
            document->root = root;
            continue;
        }
        yaml_document_delete(&next);
        if (at_end)
            return true;
        if (!is_empty) {
            error_set(error, "a second document starts here; a file holds only one");
            return document_blame(document, line);
        }
    }
    return false;
}

static bool run_pass(struct document *document, const char *text, size_t text_bytes,
                     bool (*pass)(struct document *, yaml_parser_t *, struct error *),
                     struct error *error) {
    yaml_parser_t parser;
    if (!yaml_parser_initialize(&parser))
        return fail(error, "out of memory");
    yaml_parser_set_input_string(&parser, (const unsigned char *)text, text_bytes);
    bool passed = pass(document, &parser, error);
    if (parser.error)
        explain_syntax(document, &parser, text, error);
    yaml_parser_delete(&parser);
    return passed;
}

/* A path need not be UTF-8, and YAML carries such bytes as !!binary. */
static bool decode_binary(yaml_node_t *node, struct error *error) {
    char *encoded = copy_text(raw_text(node));
    size_t *length = &node->data.scalar.length;
    int status = sodium_base642bin(node->data.scalar.value, *length, encoded, *length, " \n",
                                   length, NULL, sodium_base64_VARIANT_ORIGINAL);
    free(encoded);
    node->data.scalar.value[*length] = '\0';
    return status == 0 || fail(error, "a !!binary value must be base64");
}

static bool prepare_node(yaml_node_t *node, struct error *error) {
    const char *tag = (const char *)node->tag;
    if (strncmp(tag, CORE_TAGS, strlen(CORE_TAGS)) != 0)
        return fail(error, "unknown tag %s; put quotes around text that starts with !",
                    scalar_excerpt(tag).text);
    if (node->type != YAML_SCALAR_NODE)
        return true;
    if (strlen(raw_text(node)) == node->data.scalar.length &&
        strcmp(tag, CORE_TAGS "binary") == 0 && !decode_binary(node, error))
        return false;
    return strlen(raw_text(node)) == node->data.scalar.length ||
           fail(error, "text cannot hold a zero byte");
}

/* Follows aliases, so it also stops at one that contains itself. */
static bool check_expansion(struct document *document, const yaml_node_t *node, size_t depth,
                            size_t *nodes, struct error *error) {
    depth += node->type != YAML_SCALAR_NODE;
    if (!check_limits(depth, ++*nodes, error)) {
        error_prefix(error, "with its aliases expanded");
        return document_blame(document, node_line(node));
    }
    if (node->type == YAML_SEQUENCE_NODE)
        for (size_t i = 0; i < node_item_count(node); i++)
            if (!check_expansion(document, document_item(document, node, i), depth, nodes, error))
                return false;
    if (node->type == YAML_MAPPING_NODE)
        for (const yaml_node_pair_t *pair = node->data.mapping.pairs.start;
             pair < node->data.mapping.pairs.top; pair++)
            if (!check_expansion(document, node_at(document, pair->key), depth, nodes, error) ||
                !check_expansion(document, node_at(document, pair->value), depth, nodes, error))
                return false;
    return true;
}

bool document_load(struct document *document, const char *text, size_t text_bytes,
                   struct error *error) {
    *document = (struct document){0};
    if (text_bytes > MAX_DOCUMENT_BYTES)
        return fail(error, "larger than the limit of %s",
                    scalar_spell_whole(MAX_DOCUMENT_BYTES, MEASURE_SIZE).text);
    if (!run_pass(document, text, text_bytes, survey, error) ||
        !run_pass(document, text, text_bytes, build, error))
        return false;
    for (yaml_node_t *node = document->yaml.nodes.start; node != document->yaml.nodes.top; node++)
        if (!prepare_node(node, error))
            return document_blame(document, node_line(node));
    size_t nodes = 0;
    return !document->root || check_expansion(document, document->root, 0, &nodes, error);
}

void document_free(struct document *document) {
    yaml_document_delete(&document->yaml);
}

const struct mapping_entry *mapping_find(const struct mapping *entries, const char *key) {
    for (size_t i = 0; i < entries->count; i++)
        if (strcmp(entries->items[i].key, key) == 0)
            return &entries->items[i];
    return NULL;
}

bool entry_blame(struct document *document, const struct mapping_entry *entry,
                 struct error *error) {
    error_prefix(error, "%s", scalar_excerpt(entry->key).text);
    return document_blame(document, entry->line);
}

bool entry_holds_anchors(const struct mapping_entry *entry) {
    return strncmp(entry->key, ANCHORS_PREFIX, strlen(ANCHORS_PREFIX)) == 0;
}

static void add_entry(struct mapping *entries, struct mapping_entry entry) {
    entries->items =
        reserve(entries->items, &entries->capacity, entries->count + 1, sizeof *entries->items);
    entries->items[entries->count++] = entry;
}

/* As YAML has it: what is already there wins, and wins whole. */
static bool merge(struct document *document, const yaml_node_t *source, const char *prefix,
                  struct mapping *entries, struct error *error) {
    if (source->type == YAML_SEQUENCE_NODE) {
        for (size_t i = 0; i < node_item_count(source); i++)
            if (!merge(document, document_item(document, source, i), prefix, entries, error))
                return false;
        return true;
    }
    if (source->type != YAML_MAPPING_NODE)
        return fail(error, "%s" MERGE_KEY ": only mappings can be merged", prefix);
    struct mapping offered;
    bool listed = document_entries(document, source, prefix, &offered, error);
    for (size_t i = 0; listed && i < offered.count; i++) {
        offered.items[i].merged = true;
        if (!mapping_find(entries, offered.items[i].key))
            add_entry(entries, offered.items[i]);
    }
    free(offered.items);
    return listed;
}

bool document_entries(struct document *document, const yaml_node_t *mapping, const char *prefix,
                      struct mapping *entries, struct error *error) {
    *entries = (struct mapping){0};
    struct mapping_entry merger = {0};
    for (const yaml_node_pair_t *pair = mapping->data.mapping.pairs.start;
         pair < mapping->data.mapping.pairs.top; pair++) {
        const yaml_node_t *key = node_at(document, pair->key);
        if (key->type != YAML_SCALAR_NODE) {
            error_set(error, "a key must be a name, not a list or a mapping");
            return document_blame(document, node_line(key));
        }
        struct mapping_entry entry = {raw_text(key), node_at(document, pair->value), node_line(key),
                                      false};
        bool merges = strcmp(entry.key, MERGE_KEY) == 0;
        const struct mapping_entry *twin =
            merges && merger.key ? &merger : mapping_find(entries, entry.key);
        if (twin) {
            error_set(error, "%s%s: duplicate key; it is also on line %zu", prefix,
                      scalar_excerpt(entry.key).text, twin->line);
            return document_blame(document, entry.line);
        }
        if (merges)
            merger = entry;
        else
            add_entry(entries, entry);
    }
    return !merger.key || merge(document, merger.value, prefix, entries, error) ||
           document_blame(document, merger.line);
}

const yaml_node_t *document_find(struct document *document, const char *key) {
    if (!document->root || document->root->type != YAML_MAPPING_NODE)
        return NULL;
    struct mapping entries;
    struct error ignored;
    bool listed = document_entries(document, document->root, "", &entries, &ignored);
    const struct mapping_entry *entry = listed ? mapping_find(&entries, key) : NULL;
    const yaml_node_t *value = entry ? entry->value : NULL;
    free(entries.items);
    return value;
}
