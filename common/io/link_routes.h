/* The peers that have spoken to a listener, and which of them have gone. */
#ifndef REKNIT_IO_LINK_ROUTES_H
#define REKNIT_IO_LINK_ROUTES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct route {
    uint64_t number;
    int descriptor;
    uint8_t identity[5]; /* the name that a ROUTER makes up for a peer */
    struct seal *seal;   /* or NULL; the table's, once the route is in it */
};

/* Zeroed, it is ready. */
struct routes {
    struct route *items; /* in ascending order */
    size_t count, capacity;
    struct descriptor_history *histories;
    size_t history_capacity;
    bool may_have_ended;
};

const struct route *routes_find(const struct routes *routes, uint64_t number); /* or NULL */
/* False for a route that has been taken: a number does not come back. */
bool routes_add(struct routes *routes, const struct route *route);
/* Every route on the descriptor up to this number has ended, even one that is added later. */
void routes_end(struct routes *routes, int descriptor, uint64_t through);
/* Removes a route that has ended and returns its number, or 0 if there is none. */
uint64_t routes_take_ended(struct routes *routes);
void routes_release(struct routes *routes);

#endif
