/* Shows what workers print, and each traceback once, and keeps the logs within their size. Replicas
 * print the same, so unless `log.echo` says otherwise only one of them speaks. */
#ifndef REKNIT_CLI_ECHO_H
#define REKNIT_CLI_ECHO_H

#include <stddef.h>
#include <stdint.h>

enum { REMEMBERED_TRACEBACKS = 64 };

struct supervisor;

/* Zeroed, it is ready. */
struct echo {
    struct child *speaker; /* or NULL */
    int speaker_pid;       /* its replacement does not inherit the turn */
    struct shown_traceback {
        uint64_t signature;
        int pid;
    } tracebacks[REMEMBERED_TRACEBACKS];
    size_t traceback_count; /* ever shown */
};

/* Once a turn: after reaping, and before a death is announced. It does a bounded amount. */
void echo_advance(struct supervisor *s);
/* Once no process is left. Shows the rest, takes the bar away and waits for the reader. */
void echo_finish(struct supervisor *s);

#endif
