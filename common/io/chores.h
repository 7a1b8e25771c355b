/* A thread that does slow work in order, such as waiting for a disk, so that a loop need not. */
#ifndef REKNIT_IO_CHORES_H
#define REKNIT_IO_CHORES_H

#include "common/base/error.h"

/* The thread takes no signals. */
struct chores *chores_new(struct error *error);
/* Finishes them all first. Accepts NULL. */
void chores_free(struct chores *chores);

void chores_add(struct chores *chores, void (*run)(void *argument), void *argument);

#endif
