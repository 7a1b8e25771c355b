#include "services/drill/cast.h"

#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/pidfd.h>
#include <unistd.h>

/* 0 if it has gone. */
static pid_t parent_of(pid_t pid) {
    char path[NAME_BYTES], line[256];
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    FILE *status = fopen(path, "re");
    if (!status)
        return 0;
    const char *name_end = fgets(line, sizeof line, status) ? strrchr(line, ')') : NULL;
    fclose(status);
    return name_end ? (pid_t)strtol(name_end + strlen(") S"), NULL, 10) : 0;
}

bool process_descends_from(pid_t pid, pid_t ancestor) {
    while ((pid = parent_of(pid)) > 0)
        if (pid == ancestor)
            return true;
    return false;
}

bool actor_is_alive(const struct actor *actor) {
    return poll(&(struct pollfd){actor->pidfd, POLLIN, 0}, 1, 0) == 0;
}

static bool is_up(const struct actor *actor) {
    return !actor->is_down && actor_is_alive(actor);
}

static void forget_the_dead(struct cast *cast) {
    size_t kept = 0;
    for (size_t i = 0; i < cast->count; i++) {
        if (actor_is_alive(&cast->actors[i]))
            cast->actors[kept++] = cast->actors[i];
        else
            close(cast->actors[i].pidfd);
    }
    cast->count = kept;
}

/* The reducer of worker-LABEL-I is host-LABEL. */
static void place(struct actor *actor) {
    char unused[NAME_BYTES];
    actor->role = target_parse(actor->name, unused);
    const char *first = strchr(actor->name, '-'), *last = strrchr(actor->name, '-');
    if (actor->role == TARGET_HOST) {
        actor->role = TARGET_REDUCER;
        SET_TEXT(actor->host, actor->name);
    } else if (actor->role == TARGET_WORKER && first) {
        snprintf(actor->host, sizeof actor->host, "host%.*s", (int)(last - first), first);
    }
}

struct actor *cast_admit(struct cast *cast, const char *name, pid_t pid) {
    forget_the_dead(cast);
    int pidfd = pidfd_open(pid, 0);
    if (pidfd < 0)
        return NULL;
    if (!process_descends_from(pid, getpid())) {
        close(pidfd);
        return NULL;
    }
    cast->actors = reserve(cast->actors, &cast->capacity, cast->count + 1, sizeof *cast->actors);
    struct actor *actor = &cast->actors[cast->count++];
    *actor = (struct actor){.pid = pid, .pidfd = pidfd};
    SET_TEXT(actor->name, name);
    place(actor);
    return actor;
}

void cast_release(struct cast *cast) {
    for (size_t i = 0; i < cast->count; i++)
        close(cast->actors[i].pidfd);
    free(cast->actors);
}

struct actor *cast_find(const struct cast *cast, pid_t pid) {
    for (struct actor *actor = cast->actors; actor && actor < cast->actors + cast->count; actor++)
        if (actor->pid == pid && is_up(actor))
            return actor;
    return NULL;
}

struct actor *cast_pick(const struct cast *cast, enum target_role role, const char *name,
                        const char *spared) {
    for (struct actor *actor = cast->actors; actor && actor < cast->actors + cast->count; actor++)
        if (actor->role == role && (!*name || strcmp(name, actor->name) == 0) &&
            strcmp(spared, actor->name) != 0 && is_up(actor))
            return actor;
    return NULL;
}

void actor_signal(struct actor *actor, int signal) {
    pidfd_send_signal(actor->pidfd, signal, NULL, 0);
    actor->is_down = signal != SIGCONT;
}
