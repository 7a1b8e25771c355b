/* HOST:PORT, with an IPv6 host in brackets. */
#ifndef REKNIT_IO_ADDRESS_H
#define REKNIT_IO_ADDRESS_H

#include "common/base/basics.h"
#include "common/base/error.h"

struct address {
    char host[256]; /* without brackets; may be empty */
    unsigned port;
};

bool address_parse(struct address *address, const char *text, struct error *error);
void address_format(const struct address *address, char text[ADDRESS_BYTES]);

/* An IPv4 or IPv6 address, and not a name. */
bool host_is_numeric(const char *host);
/* 0.0.0.0 or :: */
bool host_is_wildcard(const char *host);
bool host_is_loopback(const char *host);
/* Turns where a listener on this machine listens into where it can be dialled. */
void address_make_dialable(struct address *address);
/* Sets `local` to the numeric address of this machine that reaches `remote`. Sends nothing. */
bool address_local_towards(const struct address *remote, struct address *local,
                           struct error *error);
/* Binds the address without listening, and fills in the port if it was 0. While the descriptor is
 * open a listener can come and go on that port, and no other connection takes it. -1 on failure,
 * also when something listens there already. */
int address_reserve(struct address *address, struct error *error);
/* The same, and listens. The descriptor is non-blocking. */
int address_listen(struct address *address, struct error *error);

#endif
