/* A host's reducer: its workers, its peers, and one round of reduction for each generation.
 *
 * There is no clock, socket or file here. Time is an argument and effects go through the ports,
 * which never call back in, so the service and the simulator run the same code. */
#ifndef REKNIT_REDUCER_CORE_H
#define REKNIT_REDUCER_CORE_H

#include "common/device/device.h"
#include "common/settings/settings.h"
#include "common/wire/wire.h"

/* A worker is known by a `handle` of the caller's choosing, and a peer by its id. */
struct reducer_ports {
    void *context;
    void (*to_membership)(void *context, const Message *message);
    void (*redial_membership)(void *context);
    void (*tell_supervisor)(void *context, const Message *message);
    void (*to_worker)(void *context, void *handle, const Message *message, struct block *image);

    void (*dial)(void *context, const Host *peer);
    void (*hang_up)(void *context, uint64_t peer);
    void (*to_peer)(void *context, uint64_t peer, const Message *message,
                    const struct slice *payload);

    void (*answer)(void *context, uint64_t route, const Message *message);

    struct block *(*new_image)(void *context, size_t bytes, struct error *error);
    /* Makes more of it writable. All at once could take longer than a lease. */
    bool (*extend_image)(struct block *image, size_t *writable_bytes, struct error *error);
    /* These two return at once. The results come through reducer_loaded and reducer_saved. */
    void (*load_checkpoint)(void *context, struct stamp stamp);
    void (*save_checkpoint)(void *context, struct block *image, struct stamp stamp);

    /* Opening a GPU is slow. Until it is open this returns NULL and leaves the error empty, and the
     * caller is to call reducer_work again when it is. The queue stays the caller's. */
    struct queue *(*gpu_queue)(void *context, const char *uuid, struct error *error);
    /* After gpu_queue has succeeded, and once for a worker. */
    struct block *(*map_gpu)(void *context, void *handle, size_t bytes, struct error *error);
};

struct reducer_setup {
    uint64_t id;
    const char *name, *address, *token; /* copied */
    bool keeps_checkpoints;
    bool only_keeps; /* it has no workers, and serves no chunks either */
    const struct settings *settings;
    struct queue *host_queue;
};

struct reducer *reducer_new(const struct reducer_ports *ports, const struct reducer_setup *setup,
                            uint64_t now_ms);
void reducer_free(struct reducer *reducer);

void reducer_membership_connected(struct reducer *reducer);
void reducer_from_membership(struct reducer *reducer, const Message *message, uint64_t now_ms);

void reducer_worker_connected(struct reducer *reducer, void *handle, uint64_t now_ms);
/* `blocks` map the host memory that came with the message: the control and tensor memory of an
 * Attach, or an image. What the reducer keeps, it holds. */
void reducer_from_worker(struct reducer *reducer, void *handle, const Message *message,
                         struct block *const blocks[2], uint64_t now_ms);
void reducer_worker_gone(struct reducer *reducer, void *handle);
/* Replaces the list of workers that are expected to attach again. */
void reducer_expect_survivors(struct reducer *reducer, const Survivors *survivors, uint64_t now_ms);

/* Takes the parcel, which is from a reducer or from the buffers service. `route` names the
 * connection if the peer dialled it, and is 0 if we did. */
void reducer_from_peer(struct reducer *reducer, uint64_t route, struct parcel *parcel,
                       uint64_t now_ms);
/* What was sent to this peer may not have arrived. */
void reducer_link_lost(struct reducer *reducer, uint64_t peer);

/* `image` is borrowed. It is NULL if the checkpoint could not be read, and `failure` says why. */
void reducer_loaded(struct reducer *reducer, struct stamp stamp, struct block *image,
                    const char *failure);
void reducer_saved(struct reducer *reducer, struct stamp stamp, const char *failure);
/* Lets this host's workers leave with nothing lost, and then ends. */
void reducer_drain(struct reducer *reducer);
/* Asks membership to end the whole job as failed. */
void reducer_fail_job(struct reducer *reducer, const char *reason);
/* Ends this host's part in the job. */
void reducer_end(struct reducer *reducer, Outcome outcome, const char *reason);

/* Call both after every batch of events. The first folds a bounded amount, so that leases are kept
 * during a long reduction, and is true if there is more to do at once. The second returns the time
 * by which it must be called again. */
bool reducer_work(struct reducer *reducer);
uint64_t reducer_tick(struct reducer *reducer, uint64_t now_ms);

/* The settings in effect on this host. */
const struct settings *reducer_get_settings(const struct reducer *reducer);
/* Messages of another generation or step, or that made no sense. */
uint64_t reducer_dropped(const struct reducer *reducer);

#endif
