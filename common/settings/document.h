/* A YAML text, loaded within limits, so that whoever walks it needs none of their own. */
#ifndef REKNIT_SETTINGS_DOCUMENT_H
#define REKNIT_SETTINGS_DOCUMENT_H

#include <yaml.h>

#include "common/base/error.h"

enum {
    MAX_DOCUMENT_BYTES = 256 << 10,
    MAX_DOCUMENT_DEPTH = 32,
    MAX_DOCUMENT_NODES = 10000, /* with every alias expanded */
};

struct document {
    yaml_document_t yaml;
    const yaml_node_t *root; /* NULL if the text says nothing */
    size_t error_line;       /* of the first failure, from 1; 0 if it has no place */
};

struct mapping_entry {
    const char *key;
    const yaml_node_t *value;
    size_t line;
    bool merged; /* it came through `<<` */
};

struct mapping {
    struct mapping_entry *items; /* the caller frees it, after a failure too */
    size_t count, capacity;
};

/* Free the document whether or not this succeeds. */
bool document_load(struct document *document, const char *text, size_t text_bytes,
                   struct error *error);
void document_free(struct document *document);

/* Notes where a failure lies, unless a closer place is known. */
void document_note_line(struct document *document, size_t line);
/* For `return succeeded || document_blame(...)`. */
#define document_blame(document, line) (document_note_line(document, line), false)
/* Adds a hint to an error if a no-break space, which no editor shows, may be its cause. */
void document_point_out_blanks(const struct document *document, const char *text, size_t text_bytes,
                               struct error *error);

/* A mapping's entries, with merge keys resolved and duplicates refused. `prefix` goes before a key
 * in a message. */
bool document_entries(struct document *document, const yaml_node_t *mapping, const char *prefix,
                      struct mapping *entries, struct error *error);
/* The value of a top-level key, or NULL. */
const yaml_node_t *document_find(struct document *document, const char *key);
const yaml_node_t *document_item(const struct document *document, const yaml_node_t *sequence,
                                 size_t index);

/* NULL if there is none. */
const struct mapping_entry *mapping_find(const struct mapping *entries, const char *key);
/* Puts the entry's key before the error, and notes its line. Returns false. */
bool entry_blame(struct document *document, const struct mapping_entry *entry, struct error *error);
/* Whether an entry at the top of a file is only a place for anchors, and means nothing itself. */
bool entry_holds_anchors(const struct mapping_entry *entry);

size_t node_line(const yaml_node_t *node);
size_t node_item_count(const yaml_node_t *sequence);
bool node_is_null(const yaml_node_t *node);
/* A scalar's text, which is empty for a null. Fails for a list or a mapping. */
bool node_text(const yaml_node_t *node, const char **text, struct error *error);

#endif
