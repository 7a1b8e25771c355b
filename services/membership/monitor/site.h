/* What each path answers. It knows only the latest snapshot and the run directory, so no request
 * makes membership's loop do anything. */
#ifndef REKNIT_MONITOR_SITE_H
#define REKNIT_MONITOR_SITE_H

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

#define PLAIN_TEXT "text/plain; charset=utf-8"

struct site *site_new(const char *run_directory);
void site_free(struct site *site); /* accepts NULL */

/* Holds the snapshot, which must not change any more. Unless another follows within `valid_ms`, the
 * loop counts as stuck. It never waits, and so may pass over this one. */
void site_publish(struct site *site, json_t *status, uint64_t valid_ms);

struct route {
    const char *path, *type;
    /* Prints the body, and returns the status code. Any but 200 comes with plain text. */
    unsigned (*answer)(struct site *site, FILE *out);
    bool is_probe; /* tells nothing that is private */
    bool is_slow;  /* reads the history; for one thread at a time */
};

/* NULL if there is none. A snapshot must have been published before a route is used. */
const struct route *site_route(const char *path);

#endif
