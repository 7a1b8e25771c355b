/* A trainer that does what the file `custom.script` says, and writes down what it sees.
 *
 * A script has these lines:
 *
 *   param NAME TYPE SHAPE [STRIDES]   as in `param w F32 2x3 1x2`; `buffer` and `state` likewise
 *   tie NAME OTHER                    another name for OTHER's memory
 *   ignore NAME
 *   step WORDS | WORDS ... [> WORDS]  what each share does, and then what the update does
 *
 * The steps repeat if the job has more. Values are in row-major order, and repeat too. The words:
 *
 *   NAME=1,2     gives a gradient from row-major memory
 *   NAME+=1,2    adds to the share's total in the slot, and gives that
 *   NAME=-       gives an absent gradient
 *   more, last   reknit_more_passes
 *   weigh:3      reknit_weigh
 *   nap          sleeps for a moment
 *   pause        makes the file `paused`, and waits until it is removed
 *   folded:NAME  waits until the reducer has written the step's result for NAME
 *   abandon      reknit_abandon
 *   { WORDS }    only the first worker to get here does these
 *
 * Every element starts as the worker's process id, and an update subtracts the gradient. Each
 * worker appends JSON lines to `notes`. Files are in `custom.folder`. */
#ifndef REKNIT_TESTS_TRAINERS_SCRIPTED_H
#define REKNIT_TESTS_TRAINERS_SCRIPTED_H

#include <jansson.h>

#include "tests/trainers/trainer.h"

struct named {
    char *name;
    int id;
    reknit_kind kind;
    reknit_tensor tensor;
    bool has_total;    /* in this share's slot */
    void *last_result; /* which the update left as NaN */
};

void model_declare(char *line);
struct named *model_find(const char *name);
void model_begin_share(void);
void model_give(struct named *named, const char *values);
void model_add(struct named *named, const char *values);
/* Returns what it saw of each tensor. */
json_t *model_update(void);
void model_free(void);

#endif
