/* Tells a replaced reducer which workers of its predecessor are alive, so that a swap waits for
 * those and not for the dead. */
#include "services/cli/supervision.h"

void survivors_send(const struct host *host) {
    const struct life *reducer = &host->reducer->life;
    if (!reducer->lifeline || host->reducer->founder)
        return;
    char *names[MAX_WORKERS_PER_HOST];
    Survivors *survivors = PART(Survivors, survivors, .names = names);
    for (size_t i = 0; i < host->worker_count; i++) {
        struct child *worker = host->workers[i];
        if (worker->state == CHILD_RUNNING && !worker->life.doomed &&
            worker->life.started_ms < reducer->started_ms)
            names[survivors->n_names++] = worker->name;
    }
    channel_send(reducer->lifeline, WIRE(SURVIVORS, survivors, survivors, 0, 0), NULL, 0);
}
