/* Who is asking. Loopback keeps out other machines, but neither this machine's other users nor a
 * web page whose domain has been pointed at 127.0.0.1. */
#ifndef REKNIT_MONITOR_VISITORS_H
#define REKNIT_MONITOR_VISITORS_H

#include <stdbool.h>

bool socket_is_on_loopback(int descriptor);
/* True if the kernel says that the other end of this loopback connection is this user's or root's.
 */
bool visitor_is_owner(int connection);
/* True of a Host header that no stranger's domain can be behind: an address, `localhost`, or
 * `own_name`. Browsers always send one, so NULL passes too. */
bool visitor_names_this_machine(const char *host_header, const char *own_name);

#endif
