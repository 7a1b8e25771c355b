#include "common/io/link_routes.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/basics.h"
#include "common/io/link_seal.h"

/* The connections that have had one descriptor, by the highest route number. */
struct descriptor_history {
    uint64_t ended_through, taken_through;
};

static struct descriptor_history *history_of(struct routes *routes, int descriptor) {
    routes->histories = reserve(routes->histories, &routes->history_capacity,
                                (size_t)descriptor + 1, sizeof *routes->histories);
    return &routes->histories[descriptor];
}

/* Where the route is, or would go. */
static size_t index_of(const struct routes *routes, uint64_t number) {
    size_t low = 0, high = routes->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (routes->items[middle].number < number)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

const struct route *routes_find(const struct routes *routes, uint64_t number) {
    size_t index = index_of(routes, number);
    bool found = index < routes->count && routes->items[index].number == number;
    return found ? &routes->items[index] : NULL;
}

bool routes_add(struct routes *routes, const struct route *route) {
    const struct descriptor_history *history = history_of(routes, route->descriptor);
    if (route->number <= history->taken_through)
        return false;
    routes->may_have_ended |= route->number <= history->ended_through;

    size_t index = index_of(routes, route->number);
    routes->items = reserve(routes->items, &routes->capacity, routes->count + 1, sizeof *route);
    struct route *place = &routes->items[index];
    memmove(place + 1, place, (routes->count++ - index) * sizeof *place);
    *place = *route;
    return true;
}

void routes_end(struct routes *routes, int descriptor, uint64_t through) {
    struct descriptor_history *history = history_of(routes, descriptor);
    history->ended_through = MAX(history->ended_through, through);
    routes->may_have_ended = true;
}

uint64_t routes_take_ended(struct routes *routes) {
    for (size_t i = 0; routes->may_have_ended && i < routes->count; i++) {
        struct route *place = &routes->items[i];
        struct descriptor_history *history = history_of(routes, place->descriptor);
        if (place->number > history->ended_through)
            continue;
        history->taken_through = place->number;
        seal_free(place->seal);
        memmove(place, place + 1, (--routes->count - i) * sizeof *place);
        return history->taken_through;
    }
    routes->may_have_ended = false;
    return 0;
}

void routes_release(struct routes *routes) {
    for (size_t i = 0; i < routes->count; i++)
        seal_free(routes->items[i].seal);
    free(routes->items);
    free(routes->histories);
}
