/* The thread that owns the channel to the reducer. It finds a reducer that has been replaced. */
#ifndef REKNIT_WORKER_AGENT_H
#define REKNIT_WORKER_AGENT_H

#include "services/worker/session.h"

struct agent *agent_start(reknit *job, const char *channel_name, struct error *error);
/* Ends the thread and hangs up. It may be woken, to no effect, until it is freed. */
void agent_stop(struct agent *agent);
void agent_free(struct agent *agent);

/* Makes it look at the job again. From any thread, or a signal handler. */
void agent_wake(struct agent *agent);

/* With the job's lock held. Without a reducer the message is lost, and a swap makes up for it. */
void agent_send(struct agent *agent, const Message *message, struct block *const *blocks,
                size_t block_count);

/* What an agent does for the job, with the job's lock held. */
void session_attach(reknit *job);
void session_receive(reknit *job, const Message *message, struct block *image);
void session_disconnected(reknit *job);
/* Passes on what the GPU has finished, and sends a pulse if one is due or there is news. */
void session_attend(reknit *job, bool pulse_is_due);

#endif
