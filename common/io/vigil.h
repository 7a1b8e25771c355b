/* News of a process's death, before its funeral.
 *
 * The kernel frees a dead process's memory first, and only then closes its sockets and wakes its
 * pidfd. For a process that has imported PyTorch that takes 30 ms, and more with every page. Its
 * robust futexes are released before any of that. So it keeps one in memory that it shares, a
 * `sign` of life, and its peer waits on that. */
#ifndef REKNIT_IO_VIGIL_H
#define REKNIT_IO_VIGIL_H

#include <stdint.h>

#include "common/base/error.h"

/* The sign lasts as long as the calling thread, which must keep no robust mutex of its own. */
void vigil_give_sign(_Atomic uint32_t *sign);

/* When the sign ends, `socket` reads as closed after what has arrived. Both must outlive it. */
struct vigil *vigil_begin(_Atomic uint32_t *sign, int socket, struct error *error);
/* Accepts NULL. */
void vigil_end(struct vigil *vigil);

#endif
