/* Metrics that a trainer names as it goes. A plain value, so it can lie in shared memory. */
#ifndef REKNIT_MODEL_NUMBERS_H
#define REKNIT_MODEL_NUMBERS_H

#include "common/wire/wire.h"

enum { MAX_NUMBERS = 256, NUMBER_NAME_BYTES = 120 };

struct numbers {
    size_t count;
    struct named_number {
        char name[NUMBER_NAME_BYTES];
        double value;
    } items[MAX_NUMBERS];
};

/* Adds it, as 0, if it is new. NULL if the name is too long or there is no room. */
struct named_number *numbers_find(struct numbers *numbers, const char *name);

/* The same numbers as a message lists them. It borrows their names. */
struct number_list {
    Number items[MAX_NUMBERS];
    Number *pointers[MAX_NUMBERS];
};
Number **numbers_list(struct numbers *numbers, struct number_list *list);

#endif
