/* The SIGTERM handler of a trainer that has none: it calls reknit_leave. */
#ifndef REKNIT_WORKER_SIGTERM_H
#define REKNIT_WORKER_SIGTERM_H

#include "reknit.h"

/* Does nothing unless SIGTERM has its default action. */
void sigterm_install_handler(reknit *job);
/* Restores the default action if the handler is still installed. It no longer uses `job` then. */
void sigterm_remove_handler(const reknit *job);

#endif
