#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "services/worker/extras.h"

void extra_list_add(struct extra_list *list, Tensor *tensor, const void *data) {
    list->items = reserve(list->items, &list->capacity, list->count + 1, sizeof *list->items);
    list->items[list->count++] = (struct extra){tensor, data};
}

void extra_list_clear(struct extra_list *list) {
    while (list->count)
        wire_free(list->items[--list->count].tensor);
    free(list->items);
    *list = (struct extra_list){0};
}

static int compare_names(const void *a, const void *b) {
    return strcmp(((const struct extra *)a)->tensor->name, ((const struct extra *)b)->tensor->name);
}

void extra_list_sort(struct extra_list *list) {
    if (list->count)
        qsort(list->items, list->count, sizeof *list->items, compare_names);
}

static uint64_t hash_extra(const struct extra *extra, uint64_t hash) {
    const Tensor *tensor = extra->tensor;
    const char *dtype = dtype_name(tensor->dtype);
    hash = XXH3_64bits_withSeed(tensor->name, strlen(tensor->name), hash);
    hash = XXH3_64bits_withSeed(dtype, strlen(dtype), hash);
    hash = XXH3_64bits_withSeed(tensor->shape, tensor->n_shape * sizeof *tensor->shape, hash);
    return XXH3_64bits_withSeed(extra->data, tensor_bytes(tensor), hash);
}

uint64_t extra_list_hash(const struct extra_list *list) {
    uint64_t hash = 0;
    for (size_t i = 0; i < list->count; i++)
        hash = hash_extra(&list->items[i], hash);
    return hash;
}

struct extras *extras_new(void) {
    struct extras *extras = allocate(1, sizeof *extras);
    extras->names = json_object();
    return extras;
}

void extras_free(struct extras *extras) {
    if (!extras)
        return;
    extra_list_clear(&extras->saved);
    extra_list_clear(&extras->loaded);
    json_decref(extras->names);
    free(extras);
}

bool extras_are_as_loaded(const struct extras *extras, struct error *error) {
    const struct extra_list *saved = &extras->saved, *loaded = &extras->loaded;
    for (size_t i = 0; i < MAX(saved->count, loaded->count); i++) {
        if (i < MIN(saved->count, loaded->count) &&
            hash_extra(&saved->items[i], 0) == hash_extra(&loaded->items[i], 0))
            continue;
        bool is_loaded_first =
            i >= saved->count ||
            (i < loaded->count && compare_names(&loaded->items[i], &saved->items[i]) < 0);
        return fail(error, "after the job's state was loaded, %s is not what it was in that state",
                    (is_loaded_first ? loaded : saved)->items[i].tensor->name);
    }
    return true;
}
