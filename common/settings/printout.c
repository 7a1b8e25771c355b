#include "common/settings/printout.h"

#include <assert.h>
#include <jansson.h>
#include <sodium.h>
#include <stdarg.h>
#include <yaml.h>

#include "common/base/basics.h"

void printout_add(struct printout *out, const char *format, ...) {
    va_list arguments, again;
    va_start(arguments, format);
    va_copy(again, arguments);
    size_t length = (size_t)vsnprintf(NULL, 0, format, arguments);
    out->text = reserve(out->text, &out->capacity, out->length + length + 1, 1);
    vsnprintf(out->text + out->length, length + 1, format, again);
    out->length += length;
    va_end(again);
    va_end(arguments);
}

static int take_bytes(void *out, unsigned char *bytes, size_t count) {
    printout_add(out, "%.*s", (int)count, (const char *)bytes);
    return 1;
}

static void emit_scalar(struct printout *out, const char *text) {
    yaml_emitter_t emitter;
    yaml_document_t document;
    bool ready = yaml_emitter_initialize(&emitter) &&
                 yaml_document_initialize(&document, NULL, NULL, NULL, true, true) &&
                 yaml_document_add_scalar(&document, NULL, (const yaml_char_t *)text, -1,
                                          YAML_DOUBLE_QUOTED_SCALAR_STYLE);
    assert(ready);
    yaml_emitter_set_output(&emitter, take_bytes, out);
    yaml_emitter_set_unicode(&emitter, true);
    yaml_emitter_set_width(&emitter, -1);
    bool emitted = yaml_emitter_dump(&emitter, &document);
    assert(emitted);
    yaml_emitter_delete(&emitter);
    out->text[--out->length] = '\0'; /* the newline that ends a document */
}

static bool is_utf8(const char *text) {
    json_t *checked = json_string(text);
    bool valid = checked != NULL;
    json_decref(checked);
    return valid;
}

void printout_quote(struct printout *out, const char *text) {
    if (is_utf8(text)) {
        emit_scalar(out, text);
        return;
    }
    size_t bytes = sodium_base64_encoded_len(strlen(text), sodium_base64_VARIANT_ORIGINAL);
    char *encoded = allocate(bytes, 1);
    sodium_bin2base64(encoded, bytes, (const unsigned char *)text, strlen(text),
                      sodium_base64_VARIANT_ORIGINAL);
    printout_add(out, "!!binary \"%s\"", encoded);
    free(encoded);
}
