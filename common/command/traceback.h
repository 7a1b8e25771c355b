/* Finds Python's tracebacks in what a worker has printed. */
#ifndef REKNIT_COMMAND_TRACEBACK_H
#define REKNIT_COMMAND_TRACEBACK_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* With all that are chained to it. */
struct traceback {
    size_t start, end;  /* in the text */
    uint64_t signature; /* of the frames and the exceptions' types; messages differ by worker */
    bool complete;      /* it has come as far as the exception */
    bool closed;        /* by the binding's line, which says that the worker has failed of it */
};

/* The first in a text that begins with a whole line. False if there is none. */
bool traceback_find(const char *text, size_t bytes, struct traceback *traceback);
bool traceback_find_last(const char *text, size_t bytes, struct traceback *traceback);

#endif
