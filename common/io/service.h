/* What the three service processes have in common: options, the loop, the network, the lifeline. */
#ifndef REKNIT_IO_SERVICE_H
#define REKNIT_IO_SERVICE_H

#include "common/io/address.h"
#include "common/io/link.h"
#include "common/settings/settings.h"

struct service {
    const char *name, *directory, *own_host, *channel_name, *secret_file;
    struct address membership;
    struct settings settings;
    struct loop *loop;
    struct network *network;
    struct channel *lifeline;
    struct watch *lifeline_watch;
    /* Called for each message from the supervisor. May be NULL. */
    void (*on_message)(void *context, const Message *message);
    void *message_context;
    bool only_keeps, orphaned;
};

/* Reads the options and environment of lifeline.h. It exits if it cannot start. */
void service_start(struct service *service, int argc, char **argv, const char *purpose);
void service_finish(struct service *service);
_Noreturn void service_give_up(struct service *service, Outcome outcome, const struct error *error);

/* Runs the loop once, sleeping no later than the deadline. False once the supervisor has hung up.
 */
bool service_wait(struct service *service, uint64_t deadline_ms);

/* Notices and the end go to the log as well. */
void service_tell_supervisor(struct service *service, const Message *message);
void service_log_dropped(const struct service *service, uint64_t stale_messages);

/* Listens where peers can reach this process, and writes the address to advertise. */
struct listener *service_listen(struct service *service, enum protection protection,
                                const struct listener_events *events,
                                char advertised[ADDRESS_BYTES], struct error *error);
/* Dials an address that another has advertised. */
struct link *service_dial(struct service *service, const char *advertised, const char *token,
                          const struct link_events *events, struct error *error);
/* Replaces the link, which may be NULL. It exits if it cannot dial. */
void service_redial_membership(struct service *service, struct link **link,
                               const struct link_events *events);

#endif
