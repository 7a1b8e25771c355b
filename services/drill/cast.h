/* The processes of a drill's job: the only ones that it ever signals. Each descends from the drill,
 * and is held by a pidfd, so that a number which is used again cannot mislead it. */
#ifndef REKNIT_DRILL_CAST_H
#define REKNIT_DRILL_CAST_H

#include <sys/types.h>

#include "services/drill/scenario.h"

struct actor {
    char name[NAME_BYTES];
    char host[NAME_BYTES]; /* the name of its reducer, or empty */
    enum target_role role; /* worker, reducer, buffers or membership */
    pid_t pid;
    int pidfd;
    bool is_down;     /* killed, frozen or told to go */
    size_t struck_by; /* the number of the strike that has yet to wake or kill it, or 0 */
};

/* Oldest first. */
struct cast {
    struct actor *actors;
    size_t count, capacity;
};

/* Forgets those that have died, which moves the others. NULL if the process is not ours. */
struct actor *cast_admit(struct cast *cast, const char *name, pid_t pid);
void cast_release(struct cast *cast);

/* These two find only an actor that is up. */
struct actor *cast_find(const struct cast *cast, pid_t pid);
/* The oldest of the role, which has this name unless that is empty, and is not `spared`. */
struct actor *cast_pick(const struct cast *cast, enum target_role role, const char *name,
                        const char *spared);

void actor_signal(struct actor *actor, int signal);
bool actor_is_alive(const struct actor *actor);
bool process_descends_from(pid_t pid, pid_t ancestor);

#endif
