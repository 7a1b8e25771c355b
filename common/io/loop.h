/* One thread's wait for descriptors and signals. It sleeps while there is nothing to do. */
#ifndef REKNIT_IO_LOOP_H
#define REKNIT_IO_LOOP_H

#include <stdint.h>

#include "common/base/error.h"

struct loop *loop_new(struct error *error);
void loop_free(struct loop *loop); /* after its watches; accepts NULL */

/* Calls back while the descriptor is readable or has ended. The descriptor stays the caller's. A
 * watch may be ended from any callback, and is then never called again. */
struct watch *loop_watch(struct loop *loop, int descriptor, void (*ready)(void *), void *context);
/* Call back when it is writable, too. From any thread, one at a time. */
void watch_writable(struct watch *watch, bool wanted);
/* Calls back once on the next turn, with no wait, whatever the descriptor says. */
void watch_again(struct watch *watch);
void watch_end(struct watch *watch); /* before the descriptor is closed; accepts NULL */

/* Blocks the signal and delivers it here. Call it before any thread is started. */
void loop_signal(struct loop *loop, int signal, void (*arrived)(void *, int signal), void *context);

/* Waits up to `timeout_ms` (negative: for ever), runs the callbacks that are due, and returns. */
void loop_turn(struct loop *loop, int timeout_ms);

#endif
