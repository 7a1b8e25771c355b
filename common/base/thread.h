#ifndef REKNIT_BASE_THREAD_H
#define REKNIT_BASE_THREAD_H

#include <pthread.h>

#include "common/base/error.h"

/* With every signal blocked, also in the threads that it starts: signals belong to a service's
 * loop, or to the trainer. */
bool thread_start(pthread_t *thread, void *(*run)(void *), void *argument, struct error *error);

#endif
