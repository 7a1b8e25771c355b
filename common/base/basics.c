#include "common/base/basics.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void *or_exit(void *memory) {
    if (!memory) {
        fputs("reknit: out of memory\n", stderr);
        abort();
    }
    return memory;
}

void *allocate(size_t count, size_t item_bytes) {
    return or_exit(calloc(MAX(count, 1), MAX(item_bytes, 1)));
}

char *copy_text(const char *text) {
    return or_exit(strdup(text));
}

void *reserve(void *items, size_t *capacity, size_t needed, size_t item_bytes) {
    if (items && needed <= *capacity)
        return items;
    size_t grown = MAX(MAX(needed, 2 * *capacity), 4);
    char *moved = or_exit(reallocarray(items, grown, item_bytes));
    memset(moved + *capacity * item_bytes, 0, (grown - *capacity) * item_bytes);
    *capacity = grown;
    return moved;
}

void set_text(char *array, size_t array_bytes, const char *text) {
    size_t length = strnlen(text, array_bytes - 1);
    memmove(array, text, length);
    array[length] = '\0';
}
