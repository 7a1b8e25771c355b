/* Membership's decisions: the roster, leases, swaps, commits and the end of the job.
 *
 * There is no clock, socket or file here. Time is an argument and effects go through the ports,
 * which never call back in, so the service and the simulator run the same code. */
#ifndef REKNIT_MEMBERSHIP_CORE_H
#define REKNIT_MEMBERSHIP_CORE_H

#include <jansson.h>

#include "common/model/image.h"

/* A job that has waited this long for storage is reported as stalled. */
enum { STORAGE_STALL_MS = 2000 };

struct summary {
    uint64_t steps, generations;
    const char *digest;
    Number *const *numbers;
    size_t number_count;
};

struct membership_ports {
    void *context;
    void (*send)(void *context, uint64_t route, const Message *message);
    void (*tell_supervisor)(void *context, const Message *message);

    /* The history. Each of these has taken effect on return. */
    bool (*claim_generation)(void *context, uint64_t number, struct error *error);
    void (*record_commit)(void *context, struct stamp stamp, const Prepared *prepared);
    void (*record_resume)(void *context, struct stamp stamp, uint64_t steps_lost);
    void (*record)(void *context, const char *event, json_t *fields); /* takes the fields */
    bool (*has_commit)(void *context, struct stamp stamp);
    bool (*summarize)(void *context, const struct summary *summary, struct error *error);

    /* As in checkpoints.h. */
    const struct image_label *(*best_checkpoint)(void *context);
    bool (*checkpoints_agree)(void *context, const struct image_label *ours, struct error *error);
    bool (*adopt_checkpoint)(void *context, const struct image_label *label, uint64_t keep,
                             struct error *error);
    void (*abandon_checkpoint)(void *context, struct stamp stamp);
    void (*discard_checkpoint)(void *context, struct stamp stamp, const char *cause);

    /* As in documents.h. */
    json_t *(*load_document)(void *context, const char *file_name);
    void (*store_document)(void *context, const char *file_name, const json_t *document);
};

struct membership_setup {
    const struct settings *settings;
    uint32_t tag;                /* random: tells this process's generations from another's */
    uint64_t generation_ceiling; /* from the history, like `position` */
    struct stamp position;
};

struct membership *membership_new(const struct membership_ports *ports,
                                  const struct membership_setup *setup, uint64_t now_ms);
void membership_free(struct membership *membership);

void membership_receive(struct membership *membership, uint64_t route, const Message *message,
                        uint64_t now_ms);
void membership_route_lost(struct membership *membership, uint64_t route, uint64_t now_ms);
/* Checkpoints, then ends the job. */
void membership_stop(struct membership *membership, uint64_t now_ms);
/* Call it after every batch of events. Returns the time by which it must be called again. */
uint64_t membership_tick(struct membership *membership, uint64_t now_ms);

/* Sends the heartbeats of membership_tick and changes nothing. Unlike every other call, it may be
 * made while a port is blocked on storage. `notice` is for the user, or empty. */
void membership_send_heartbeats(struct membership *membership, char *notice);
uint64_t membership_get_lease_ms(const struct membership *membership);

/* Messages of another generation or step, or that made no sense. */
uint64_t membership_dropped(const struct membership *membership);

#endif
