#include "common/wire/numbers.h"

#include <math.h>

json_t *numbers_as_json(Number *const *numbers, size_t count) {
    json_t *object = json_object();
    for (size_t i = 0; i < count; i++) {
        double value = numbers[i]->value;
        json_object_set_new(object, numbers[i]->name,
                            isfinite(value) ? json_real(value) : json_null());
    }
    return object;
}
