/* A safetensors header: its length as 8 little-endian bytes, then a JSON object that gives each
 * tensor's type, shape and place, and holds our label as strings under "__metadata__". */
#include <assert.h>
#include <endian.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "common/model/image.h"
#include "common/settings/scalars.h"

static_assert(BYTE_ORDER == LITTLE_ENDIAN, "tensors are stored as they lie in memory");

#define METADATA "__metadata__"
#define KEY_PREFIX "reknit."

enum {
    MAX_JSON_BYTES = 100 * 1000 * 1000, /* what the safetensors package accepts */
    /* Any label fits, so tensors can be placed before their digest is known. */
    LABEL_ROOM_BYTES = 896,
};

/* Of jansson's results, which are NULL here only when memory has run out. */
static void *or_abort(void *result) {
    if (!result)
        abort();
    return result;
}

/* ---- The label */

static json_t *decimal(uint64_t number) {
    return json_sprintf("%" PRIu64, number);
}

static json_t *hexadecimal(uint64_t number) {
    return json_sprintf("%016" PRIx64, number);
}

static json_t *flag(bool value) {
    return json_string(value ? "true" : "false");
}

struct field {
    const char *key;
    json_t *value;
};

/* Takes the values, and adds their checksum under `checksum_key`. */
static void add_fields(json_t *metadata, const struct field *fields, size_t field_count,
                       const char *checksum_key) {
    uint64_t checksum = 0;
    for (size_t i = 0; i < field_count; i++) {
        json_t *value = or_abort(fields[i].value);
        checksum =
            XXH3_64bits_withSeed(json_string_value(value), json_string_length(value), checksum);
        json_object_set_new(metadata, fields[i].key, value);
    }
    json_object_set_new(metadata, checksum_key, hexadecimal(checksum));
}

/* These have a checksum of their own, because older checkpoints of the same format lack them. */
static void add_optional_fields(json_t *metadata, const struct image_label *label) {
    const struct result_settings *settings = &label->result_settings;
    const struct field fields[] = {
        {KEY_PREFIX "threads", decimal(settings->thread_count)},
        {KEY_PREFIX "per_worker", flag(settings->is_per_worker)},
        {KEY_PREFIX "dropout", json_string(scalar_spell_real(settings->dropout).text)},
        {KEY_PREFIX "decay", flag(settings->has_decay)},
        {KEY_PREFIX "data", hexadecimal(label->data_hash)},
    };
    add_fields(metadata, fields, COUNT_OF(fields), KEY_PREFIX "checksum2");
}

static json_t *label_to_metadata(const struct image_label *label, bool has_optional_fields) {
    const struct field fields[] = {
        {KEY_PREFIX "format", decimal(label->has_extras ? IMAGE_FORMAT : IMAGE_FORMAT_PLAIN)},
        {KEY_PREFIX "step", decimal(label->stamp.step)},
        {KEY_PREFIX "generation", decimal(generation_number(label->stamp.generation))},
        {KEY_PREFIX "tag", decimal((uint32_t)label->stamp.generation)},
        {KEY_PREFIX "digest", json_string(label->digest)},
        {KEY_PREFIX "model", hexadecimal(label->model_digest)},
        {KEY_PREFIX "seed", decimal(label->seed)},
        {KEY_PREFIX "samples", decimal(label->samples)},
        {KEY_PREFIX "batch_size", decimal(label->batch_size)},
        {KEY_PREFIX "shares", decimal(label->shares)},
        {KEY_PREFIX "shuffle", flag(label->shuffle)},
        {KEY_PREFIX "drop_last", flag(label->drop_last)},
    };
    json_t *metadata = json_object();
    add_fields(metadata, fields, COUNT_OF(fields), KEY_PREFIX "checksum");
    if (has_optional_fields)
        add_optional_fields(metadata, label);
    /* Only retention depends on it, so it needs no checksum. */
    if (label->has_nan)
        json_object_set_new(metadata, KEY_PREFIX "has_nan", flag(true));
    return metadata;
}

static const char *text_at(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static uint64_t decimal_at(const json_t *metadata, const char *key) {
    return strtoull(text_at(metadata, key), NULL, 10);
}

static void read_optional_fields(const json_t *metadata, struct image_label *label) {
    label->result_settings = (struct result_settings){
        .thread_count = decimal_at(metadata, KEY_PREFIX "threads"),
        .is_per_worker = strcmp(text_at(metadata, KEY_PREFIX "per_worker"), "true") == 0,
        .has_decay = strcmp(text_at(metadata, KEY_PREFIX "decay"), "true") == 0};
    struct error ignored; /* an invalid number fails the comparison of the strings */
    scalar_parse_real(text_at(metadata, KEY_PREFIX "dropout"), &label->result_settings.dropout,
                      &ignored);
    label->data_hash = strtoull(text_at(metadata, KEY_PREFIX "data"), NULL, 16);
}

/* It can afford to read loosely: the label counts only if writing it out again gives the same
 * strings, the checksum among them. */
static bool label_from_metadata(const json_t *metadata, struct image_label *label,
                                struct error *error) {
    *label = (struct image_label){
        .stamp = {generation_make(decimal_at(metadata, KEY_PREFIX "generation"),
                                  decimal_at(metadata, KEY_PREFIX "tag")),
                  decimal_at(metadata, KEY_PREFIX "step")},
        .model_digest = strtoull(text_at(metadata, KEY_PREFIX "model"), NULL, 16),
        .seed = decimal_at(metadata, KEY_PREFIX "seed"),
        .samples = decimal_at(metadata, KEY_PREFIX "samples"),
        .batch_size = decimal_at(metadata, KEY_PREFIX "batch_size"),
        .shares = decimal_at(metadata, KEY_PREFIX "shares"),
        .shuffle = strcmp(text_at(metadata, KEY_PREFIX "shuffle"), "true") == 0,
        .drop_last = strcmp(text_at(metadata, KEY_PREFIX "drop_last"), "true") == 0,
        .has_nan = strcmp(text_at(metadata, KEY_PREFIX "has_nan"), "true") == 0,
        .has_extras = decimal_at(metadata, KEY_PREFIX "format") > IMAGE_FORMAT_PLAIN};
    const char *digest = text_at(metadata, KEY_PREFIX "digest");
    memcpy(label->digest, digest, MIN(strspn(digest, "0123456789abcdef"), DIGEST_TEXT_BYTES - 1));

    /* By either key, so that damage to one of them does not hide the others. */
    bool has_optional_fields = json_object_get(metadata, KEY_PREFIX "threads") ||
                               json_object_get(metadata, KEY_PREFIX "checksum2");
    if (has_optional_fields)
        read_optional_fields(metadata, label);

    json_t *expected = label_to_metadata(label, has_optional_fields);
    const char *key = NULL;
    json_t *value = NULL;
    bool same = true;
    json_object_foreach(expected, key, value) {
        same = same && json_equal(value, json_object_get(metadata, key));
    }
    json_decref(expected);
    return same || fail(error, "its label does not match its checksum");
}

/* By any key, so that damage to one of them cannot pass the file off as a stranger's. */
static bool is_ours(json_t *metadata) {
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(metadata, key, value) {
        if (strncmp(key, KEY_PREFIX, strlen(KEY_PREFIX)) == 0)
            return true;
    }
    return false;
}

/* ---- Writing */

static json_t *describe_tensor(const Tensor *tensor, uint64_t start) {
    uint64_t end = start + tensor_bytes(tensor);
    json_t *shape = json_array();
    for (size_t i = 0; i < tensor->n_shape; i++)
        json_array_append_new(shape, json_integer(tensor->shape[i]));
    return or_abort(json_pack("{ss so s[II]}", "dtype", dtype_name(tensor->dtype), "shape", shape,
                              "data_offsets", (json_int_t)start, (json_int_t)end));
}

bool image_layout_init(struct image_layout *layout, const Model *model, struct error *error) {
    *layout = (struct image_layout){.offsets = allocate(model->n_tensors, sizeof(uint64_t))};
    json_t *table = json_object();
    size_t data_bytes = 0;
    /* The format forbids padding, so it is the order that keeps every element aligned. */
    for (size_t element_bytes = sizeof(double); element_bytes; element_bytes /= 2) {
        for (size_t i = 0; i < model->n_tensors; i++) {
            const Tensor *tensor = model->tensors[i];
            if (!tensor_is_state(tensor) || dtype_bytes(tensor->dtype) != element_bytes)
                continue;
            json_object_set_new(table, tensor->name, describe_tensor(tensor, data_bytes));
            layout->offsets[i] = data_bytes;
            data_bytes += tensor_bytes(tensor);
        }
    }
    layout->table = or_abort(json_dumps(table, JSON_COMPACT));
    json_decref(table);

    layout->header_bytes =
        round_up(IMAGE_PREFIX_BYTES + LABEL_ROOM_BYTES + strlen(layout->table), TENSOR_ALIGNMENT);
    layout->image_bytes = layout->header_bytes + data_bytes;
    for (size_t i = 0; i < model->n_tensors; i++)
        layout->offsets[i] += layout->header_bytes;
    if (layout->header_bytes - IMAGE_PREFIX_BYTES <= MAX_JSON_BYTES)
        return true;
    image_layout_release(layout);
    return fail(error, "the model's tensor names and shapes take more than the 100 MB that a "
                       "safetensors header may have");
}

void image_layout_release(struct image_layout *layout) {
    free(layout->offsets);
    free(layout->table);
    *layout = (struct image_layout){0};
}

void image_write_header(const struct image_layout *layout, const struct image_label *label,
                        char *image) {
    uint64_t json_bytes = layout->header_bytes - IMAGE_PREFIX_BYTES;
    memcpy(image, &json_bytes, IMAGE_PREFIX_BYTES);
    char *text = memset(image + IMAGE_PREFIX_BYTES, ' ', json_bytes);

    json_t *opening = or_abort(json_pack("{so}", METADATA, label_to_metadata(label, true)));
    size_t label_bytes = json_dumpb(opening, text, LABEL_ROOM_BYTES, JSON_COMPACT);
    json_decref(opening);
    assert(label_bytes > 0 && label_bytes <= LABEL_ROOM_BYTES);
    /* The two objects become one where a comma takes the place of the braces between them. */
    char *seam = text + label_bytes - 1;
    size_t table_bytes = strlen(layout->table);
    memcpy(seam, layout->table, table_bytes);
    *seam = ',';
}

/* ---- Reading */

static bool measure_header(const char *image, size_t image_bytes, size_t *header_bytes,
                           struct error *error) {
    uint64_t json_bytes = 0;
    *header_bytes = MIN(image_bytes, IMAGE_PREFIX_BYTES);
    if (image_bytes < IMAGE_PREFIX_BYTES)
        return fail(error, "it is truncated to %zu bytes", image_bytes);
    memcpy(&json_bytes, image, IMAGE_PREFIX_BYTES);
    if (json_bytes > MAX_JSON_BYTES)
        return fail(error, "it does not begin as a safetensors file does");
    if (json_bytes > image_bytes - IMAGE_PREFIX_BYTES)
        return fail(error, "it is truncated within its header");
    *header_bytes += json_bytes;
    return true;
}

size_t image_header_bytes(const char *image, size_t image_bytes) {
    size_t header_bytes = 0;
    struct error told_later;
    measure_header(image, image_bytes, &header_bytes, &told_later);
    return header_bytes;
}

static json_t *parse_header(const char *image, size_t image_bytes, size_t *header_bytes,
                            struct error *error) {
    if (!measure_header(image, image_bytes, header_bytes, error))
        return NULL;
    json_error_t cause;
    json_t *header = json_loadb(image + IMAGE_PREFIX_BYTES, *header_bytes - IMAGE_PREFIX_BYTES,
                                JSON_REJECT_DUPLICATES, &cause);
    /* Not jansson's own words, which quote the damaged bytes and so may not be UTF-8. */
    if (!header)
        error_set(error, "its header stops being JSON at byte %d", cause.position);
    return header;
}

/* True if the table is one of safetensors', and its tensors add up to the rest of the file. */
static bool check_table(json_t *header, uint64_t data_bytes, struct error *error) {
    uint64_t total_bytes = 0;
    uint64_t last_end = 0;
    const char *name = NULL;
    json_t *entry = NULL;
    json_object_foreach(header, name, entry) {
        const char *dtype = NULL;
        json_int_t start = 0;
        json_int_t end = 0;
        if (strcmp(name, METADATA) == 0)
            continue;
        if (json_unpack(entry, "{ss s[] s[II!]}", "dtype", &dtype, "shape", "data_offsets", &start,
                        &end) != 0 ||
            start < 0 || end < start)
            return fail(error, "its header has an entry that describes no tensor");
        total_bytes += end - start;
        last_end = MAX(last_end, (uint64_t)end);
    }
    if (last_end > data_bytes)
        return fail(error, "it is truncated: %" PRIu64 " bytes are missing", last_end - data_bytes);
    return total_bytes == data_bytes || fail(error, "its tensors do not add up to its size");
}

static enum image_verdict judge_header(json_t *header, uint64_t data_bytes,
                                       struct image_label *label, struct error *error) {
    json_t *metadata = json_object_get(header, METADATA);
    /* First, since a later format may differ in anything else. */
    uint64_t format = decimal_at(metadata, KEY_PREFIX "format");
    if (format > IMAGE_FORMAT) {
        error_set(error, "it is of format %" PRIu64 ", and reknit %s reads only up to format %d",
                  format, REKNIT_RELEASE, IMAGE_FORMAT);
        return IMAGE_UNKNOWN;
    }
    if (!check_table(header, data_bytes, error))
        return IMAGE_DAMAGED;
    if (!is_ours(metadata)) {
        error_set(error, "it is a safetensors file that reknit did not write");
        return IMAGE_UNKNOWN;
    }
    return label_from_metadata(metadata, label, error) ? IMAGE_SOUND : IMAGE_DAMAGED;
}

enum image_verdict image_read_label(const char *image, size_t image_bytes,
                                    struct image_label *label, struct error *error) {
    size_t header_bytes = 0;
    json_t *header = parse_header(image, image_bytes, &header_bytes, error);
    enum image_verdict verdict =
        header ? judge_header(header, image_bytes - header_bytes, label, error) : IMAGE_DAMAGED;
    json_decref(header);
    return verdict;
}

static bool locate_tensor(const json_t *header, const Tensor *tensor, uint64_t *start,
                          struct error *error) {
    const json_t *entry = json_object_get(header, tensor->name);
    if (!entry)
        return fail(error, "it lacks the tensor %s", tensor->name);
    *start = json_integer_value(json_array_get(json_object_get(entry, "data_offsets"), 0));
    json_t *expected = describe_tensor(tensor, *start);
    bool same = json_equal(expected, entry);
    json_decref(expected);
    return same || fail(error, "its tensor %s has another type or shape", tensor->name);
}

static bool locate_tensors(const json_t *header, size_t header_bytes, const Model *model,
                           uint64_t *offsets, struct error *error) {
    size_t entries = 1; /* the metadata */
    for (size_t i = 0; i < model->n_tensors; i++) {
        if (!tensor_is_state(model->tensors[i]))
            continue;
        if (!locate_tensor(header, model->tensors[i], &offsets[i], error))
            return false;
        offsets[i] += header_bytes;
        entries++;
    }
    return entries == json_object_size(header) ||
           fail(error, "it has tensors that the model lacks");
}

bool image_locate(const char *image, size_t image_bytes, const Model *model,
                  struct image_label *label, uint64_t *offsets, struct error *error) {
    size_t header_bytes = 0;
    json_t *header = parse_header(image, image_bytes, &header_bytes, error);
    bool located = header &&
                   judge_header(header, image_bytes - header_bytes, label, error) == IMAGE_SOUND &&
                   locate_tensors(header, header_bytes, model, offsets, error);
    json_decref(header);
    return located;
}

/* Loosely, because image_locate compares the entry with what we would have written. */
static bool add_extra(Model *extras, const char *name, const json_t *entry, struct error *error) {
    const json_t *sizes = json_object_get(entry, "shape");
    uint64_t shape[MAX_DIMENSIONS];
    Tensor *tensor = PART(Tensor, tensor, .name = (char *)name, .kind = KIND__STATE,
                          .n_shape = json_array_size(sizes), .shape = shape);
    for (size_t i = 0; i < MIN(tensor->n_shape, MAX_DIMENSIONS); i++)
        shape[i] = (uint64_t)json_integer_value(json_array_get(sizes, i));
    while (tensor->dtype < DTYPE_COUNT &&
           strcmp(dtype_name(tensor->dtype), text_at(entry, "dtype")) != 0)
        tensor->dtype++;
    if (!tensor_check(tensor, error))
        return false;
    extras->tensors[extras->n_tensors++] = wire_copy(tensor);
    return true;
}

bool image_list_extras(const char *image, size_t image_bytes, const Model *model, Model *extras,
                       struct error *error) {
    size_t header_bytes = 0;
    json_t *header = parse_header(image, image_bytes, &header_bytes, error);
    if (!header)
        return false;
    json_object_del(header, METADATA);
    for (size_t i = 0; i < model->n_tensors; i++)
        if (tensor_is_state(model->tensors[i]))
            json_object_del(header, model->tensors[i]->name);
    extras->tensors = allocate(json_object_size(header), sizeof(Tensor *));
    bool is_sound = true;
    const char *name = NULL;
    json_t *entry = NULL;
    json_object_foreach(header, name, entry) {
        is_sound = is_sound && add_extra(extras, name, entry, error);
    }
    json_decref(header);
    return is_sound;
}
