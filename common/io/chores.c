#include "common/io/chores.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "common/base/basics.h"
#include "common/base/thread.h"

struct chore {
    void (*run)(void *);
    void *argument;
    STAILQ_ENTRY(chore) link;
};

struct chores {
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    STAILQ_HEAD(, chore) waiting;
    bool closing;
};

/* NULL once there will be no more. */
static struct chore *await_chore(struct chores *chores) {
    pthread_mutex_lock(&chores->lock);
    while (STAILQ_EMPTY(&chores->waiting) && !chores->closing)
        pthread_cond_wait(&chores->changed, &chores->lock);
    struct chore *chore = STAILQ_FIRST(&chores->waiting);
    if (chore)
        STAILQ_REMOVE_HEAD(&chores->waiting, link);
    pthread_mutex_unlock(&chores->lock);
    return chore;
}

static void *do_chores(void *chores) {
    for (struct chore *chore; (chore = await_chore(chores)); free(chore))
        chore->run(chore->argument);
    return NULL;
}

struct chores *chores_new(struct error *error) {
    struct chores *chores = allocate(1, sizeof *chores);
    *chores = (struct chores){.lock = PTHREAD_MUTEX_INITIALIZER,
                              .changed = PTHREAD_COND_INITIALIZER,
                              .waiting = STAILQ_HEAD_INITIALIZER(chores->waiting)};
    if (thread_start(&chores->thread, do_chores, chores, error))
        return chores;
    free(chores);
    return NULL;
}

void chores_free(struct chores *chores) {
    if (!chores)
        return;
    pthread_mutex_lock(&chores->lock);
    chores->closing = true;
    pthread_cond_signal(&chores->changed);
    pthread_mutex_unlock(&chores->lock);
    pthread_join(chores->thread, NULL);
    free(chores);
}

void chores_add(struct chores *chores, void (*run)(void *), void *argument) {
    struct chore *chore = allocate(1, sizeof *chore);
    *chore = (struct chore){.run = run, .argument = argument};
    pthread_mutex_lock(&chores->lock);
    STAILQ_INSERT_TAIL(&chores->waiting, chore, link);
    pthread_cond_signal(&chores->changed);
    pthread_mutex_unlock(&chores->lock);
}
