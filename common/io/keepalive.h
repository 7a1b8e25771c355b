/* Sends a loop's heartbeats from a second thread while the loop is blocked in a storage operation.
 * A loop that is stopped, or blocked anywhere else, stays silent. */
#ifndef REKNIT_IO_KEEPALIVE_H
#define REKNIT_IO_KEEPALIVE_H

#include <stdint.h>

#include "common/base/error.h"

/* Called once in each heartbeat interval, and only between keepalive_begin and keepalive_end. It
 * may use the loop's objects, because keepalive_end waits for it to return. */
typedef void keepalive_callback(void *context, const char *operation, uint64_t elapsed_ms);

struct keepalive *keepalive_new(keepalive_callback *callback, void *context, uint64_t lease_ms,
                                struct error *error);
void keepalive_free(struct keepalive *keepalive);
void keepalive_set_lease(struct keepalive *keepalive, uint64_t lease_ms);

/* `operation` is a string literal. Between these calls the caller must not use the objects that the
 * callback uses. They do not nest, allocate, or make a system call when uncontended. */
void keepalive_begin(struct keepalive *keepalive, const char *operation);
/* Returns the operation that has ended. */
const char *keepalive_end(struct keepalive *keepalive);

#endif
