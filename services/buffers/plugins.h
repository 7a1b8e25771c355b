/* The service's side of its plug-ins: a child process for each, started when it is first needed and
 * again after any failure. */
#ifndef REKNIT_BUFFERS_PLUGINS_H
#define REKNIT_BUFFERS_PLUGINS_H

#include "services/buffers/core.h"

struct plugins *plugins_new(void);
/* Gives each a moment to close. */
void plugins_free(struct plugins *plugins);

/* As the call_plugin port. */
const Values *plugins_call(struct plugins *plugins, const struct plugin_call *call,
                           struct error *error);

#endif
