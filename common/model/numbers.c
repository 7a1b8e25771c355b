#include "common/model/numbers.h"

#include <string.h>

struct named_number *numbers_find(struct numbers *numbers, const char *name) {
    size_t count = MIN(numbers->count, MAX_NUMBERS);
    for (size_t i = 0; i < count; i++)
        if (strncmp(numbers->items[i].name, name, NUMBER_NAME_BYTES) == 0)
            return &numbers->items[i];
    if (count == MAX_NUMBERS || strlen(name) >= NUMBER_NAME_BYTES)
        return NULL;
    numbers->count = count + 1;
    SET_TEXT(numbers->items[count].name, name);
    numbers->items[count].value = 0;
    return &numbers->items[count];
}

Number **numbers_list(struct numbers *numbers, struct number_list *list) {
    for (size_t i = 0; i < numbers->count; i++) {
        list->items[i] =
            *PART(Number, number, .name = numbers->items[i].name, .value = numbers->items[i].value);
        list->pointers[i] = &list->items[i];
    }
    return list->pointers;
}
