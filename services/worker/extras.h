/* State that is not declared: a list of named host tensors, which borrows their memory. */
#ifndef REKNIT_WORKER_EXTRAS_H
#define REKNIT_WORKER_EXTRAS_H

#include <jansson.h>

#include "common/model/model.h"

struct extra {
    Tensor *tensor;
    const void *data;
};

struct extra_list {
    struct extra *items;
    size_t count, capacity;
};

/* Takes the tensor. */
void extra_list_add(struct extra_list *list, Tensor *tensor, const void *data);
void extra_list_clear(struct extra_list *list);
/* By name, which the calls below rely on. */
void extra_list_sort(struct extra_list *list);
/* Of names, types, shapes and values. Digests cover it, so it must never change. */
uint64_t extra_list_hash(const struct extra_list *list);

struct extras {
    struct extra_list saved;  /* by the trainer */
    bool is_current;          /* and it has had no other work since */
    json_t *names;            /* a set: theirs, and the model's */
    struct extra_list loaded; /* in the image that is being imported */
};

struct extras *extras_new(void);
void extras_free(struct extras *extras); /* accepts NULL */
/* True if what the trainer has saved is what it was given. Otherwise the error names a tensor. */
bool extras_are_as_loaded(const struct extras *extras, struct error *error);

#endif
