/* Serves a site over HTTP, from threads of its own: one request a connection, with few connections
 * and little time for each. */
#ifndef REKNIT_MONITOR_SERVER_H
#define REKNIT_MONITOR_SERVER_H

#include "common/settings/settings.h"
#include "services/membership/monitor/site.h"

/* Takes the listening socket. The site and the settings must outlast it. */
struct server *server_start(int listener, struct site *site, const struct settings *settings,
                            struct error *error);
void server_stop(struct server *server); /* accepts NULL */

#endif
