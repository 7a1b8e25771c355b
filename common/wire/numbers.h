#ifndef REKNIT_WIRE_NUMBERS_H
#define REKNIT_WIRE_NUMBERS_H

#include <jansson.h>

#include "common/wire/wire.h"

/* An object of the numbers by name, with null for one that is not finite. */
json_t *numbers_as_json(Number *const *numbers, size_t count);

#endif
