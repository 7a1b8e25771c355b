/* Reads a YAML mapping into a struct, and prints it again, by a table of its fields. */
#ifndef REKNIT_DRILL_FIELDS_H
#define REKNIT_DRILL_FIELDS_H

#include "common/settings/document.h"
#include "common/settings/printout.h"
#include "common/settings/scalars.h"

/* A table ends with a NULL key. Two rows may share a key if one is a count and the next a
 * duration. */
struct field {
    const char *key;
    size_t offset;
    enum {
        FIELD_COUNT,    /* uint64_t, from `least` to `most` */
        FIELD_DURATION, /* the same, in milliseconds */
        FIELD_FRACTION, /* double */
        FIELD_CHOICE,   /* int */
        FIELD_TEXT,     /* a char array of `most` bytes */
        FIELD_NESTED,   /* left to the caller */
    } type;
    uint64_t least, most;
    const char *const *choices;
};

/* A null reads as an empty mapping. The caller frees `entries->items`, after a failure too. */
bool fields_read(struct document *document, const yaml_node_t *mapping, const struct field *table,
                 void *object, struct mapping *entries, struct error *error);
/* Those that differ from `blank`'s, as "key: value, key: value". Returns how many. */
size_t fields_print(const struct field *table, const void *object, const void *blank,
                    struct printout *out);

#endif
