/* Stands in the TCP connections between a job's services, on loopback, so that a drill can hold,
 * delay and reset them without root. */
#ifndef REKNIT_DRILL_RELAY_H
#define REKNIT_DRILL_RELAY_H

#include "common/io/loop.h"
#include "services/drill/scenario.h"

/* Of the links between `process` and `peer`, or all of its links if that is empty. */
struct hindrance {
    char process[NAME_BYTES], peer[NAME_BYTES];
    enum direction direction;
    uint64_t delay_ms; /* 0 holds everything until the end, and then delivers it as TCP would */
    uint64_t end_ms;
};

struct relay *relay_new(struct loop *loop);
void relay_free(struct relay *relay); /* accepts NULL */

void relay_note_listener(struct relay *relay, const char *process, unsigned port);
/* The port that `process` should dial to reach `port`; 0 if none could be opened. */
unsigned relay_route(struct relay *relay, const char *process, unsigned port);

void relay_hinder(struct relay *relay, const struct hindrance *hindrance);
/* Whether there is a connection that the hindrance would touch. */
bool relay_has_link(const struct relay *relay, const struct hindrance *hindrance);
/* Both ends of those connections get an RST. */
void relay_reset(struct relay *relay, const struct hindrance *hindrance);

/* Delivers what is due, and returns when to call it again at the latest. */
uint64_t relay_pump(struct relay *relay, uint64_t now_ms);

#endif
