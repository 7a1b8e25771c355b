/* The reducer and buffers cores on the simulated network and disk. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "services/buffers/core.h"
#include "services/reducer/core.h"
#include "tests/sim/sim.h"

static void to_membership(void *context, const Message *message) {
    struct process *process = context;
    send_on(process->uplink, process, message, NULL, NULL, 0);
}

static void redial_membership(void *context) {
    struct process *process = context;
    hang_up(process->uplink, process);
    process->uplink = dial(process, world.membership);
}

/* ---- Buffers */

static void to_reducer(void *process, uint64_t route, const Message *message) {
    send_on(connection_of_route(route), process, message, NULL, NULL, 0);
}

static void start_buffers(struct process *process) {
    char name[NAME_BYTES];
    snprintf(name, sizeof name, "%" PRIu32, process->index);
    const struct buffers_ports ports = {process,    to_membership,   redial_membership,
                                        to_reducer, tell_supervisor, NULL};
    process->core = buffers_new(
        &ports, &(struct buffers_setup){process->id, LEASE_MS, name, name, ""}, now_ms());
    redial_membership(process);
}

static void arrive_at_buffers(struct process *process, const struct arrival *arrival) {
    if (arrival->connection != process->uplink) {
        if (arrival->kind == MESSAGE)
            buffers_from_reducer(process->core, route_of(arrival->connection), arrival->parcel);
    } else if (arrival->kind == MESSAGE) {
        buffers_from_membership(process->core, arrival->parcel->message, now_ms());
        arrival->parcel->release(arrival->parcel);
    } else if (arrival->kind == CONNECTED) {
        buffers_membership_connected(process->core);
    } else {
        redial_membership(process);
    }
}

static uint64_t tick_buffers(struct process *process) {
    return buffers_tick(process->core, now_ms());
}

static void stop_buffers(struct process *process) {
    buffers_free(process->core);
}

const struct behaviour buffers_behaviour = {start_buffers, arrive_at_buffers, tick_buffers,
                                            stop_buffers};

/* ---- Reducers */

static void to_worker(void *process, void *connection, const Message *message,
                      struct block *image) {
    send_on(connection, process, message, NULL, &image, image != NULL);
}

static struct connection **link_to(struct process *process, uint64_t id) {
    process->dialed = reserve(process->dialed, &process->dialed_capacity, index_of_id(id) + 1,
                              sizeof *process->dialed);
    return &process->dialed[index_of_id(id)];
}

static void dial_peer(void *process, const Host *peer) {
    *link_to(process, peer->id) = dial(process, world.processes[index_of_id(peer->id)]);
}

static void hang_up_on_peer(void *process, uint64_t peer) {
    hang_up(*link_to(process, peer), process);
    *link_to(process, peer) = NULL;
}

static void to_peer(void *process, uint64_t peer, const Message *message,
                    const struct slice *payload) {
    if (!*link_to(process, peer))
        violation("a reducer wrote to a peer that it had not dialled");
    send_on(*link_to(process, peer), process, message, payload, NULL, 0);
}

static struct block *new_image(void *process, size_t bytes, struct error *error) {
    (void)process, (void)error;
    return block_new(bytes);
}

static bool extend_image(struct block *image, size_t *writable_bytes, struct error *error) {
    *writable_bytes = MIN(*writable_bytes + 100, image->bytes);
    return !world.faults_left || !one_in(1000) || fail(error, "there is no memory");
}

static void finish_loading(void *subject) {
    struct process *process = subject;
    struct block *image = disk_open(process->loading_stamp.step);
    reducer_loaded(process->core, process->loading_stamp, image, "the checkpoint is gone");
    block_drop(image);
}

static void load_checkpoint(void *context, struct stamp stamp) {
    struct process *process = context;
    process->loading_stamp = stamp;
    schedule(draw(MS) + draw_storage_latency_us(), process, finish_loading, process);
}

static void finish_saving(void *subject) {
    struct process *process = subject;
    struct save *save = process->saves;
    process->saves = save->next;
    bool disk_is_full = world.is_disk_full || (world.faults_left && one_in(16));
    world.failed_save_count += disk_is_full;
    if (!disk_is_full)
        disk_save(save->image, save->stamp);
    reducer_saved(process->core, save->stamp, disk_is_full ? "the disk is full" : "");
    block_drop(save->image);
    free(save);
}

static void save_checkpoint(void *context, struct block *image, struct stamp stamp) {
    struct process *process = context;
    struct save **end = &process->saves;
    while (*end)
        end = &(*end)->next;
    *end = allocate(1, sizeof **end);
    **end = (struct save){.image = block_hold(image), .stamp = stamp};
    /* With fixed ranks a step takes longer, and some writes should outlast one. */
    uint64_t max_duration_us = world.script.has_fixed_ranks && !world.is_disk_full &&
                                       (world.fault_mode == SERVICE_FAULTS || one_in(4))
                                   ? 40 * MS
                                   : 4 * MS;
    schedule(draw(max_duration_us) + draw_storage_latency_us(), process, finish_saving, process);
}

static void start_reducer(struct process *process) {
    char name[NAME_BYTES];
    snprintf(name, sizeof name, "%" PRIu32, get_name_index(process));
    const struct reducer_ports ports = {.context = process,
                                        .to_membership = to_membership,
                                        .redial_membership = redial_membership,
                                        .tell_supervisor = tell_supervisor,
                                        .to_worker = to_worker,
                                        .dial = dial_peer,
                                        .hang_up = hang_up_on_peer,
                                        .to_peer = to_peer,
                                        .answer = to_reducer,
                                        .new_image = new_image,
                                        .extend_image = extend_image,
                                        .load_checkpoint = load_checkpoint,
                                        .save_checkpoint = save_checkpoint};
    bool keeps_checkpoints = world.machines[process->machine].keeps_checkpoints;
    const struct reducer_setup setup = {.id = process->id,
                                        .name = name,
                                        .address = name,
                                        .token = "",
                                        .keeps_checkpoints = keeps_checkpoints,
                                        .only_keeps = keeps_checkpoints && process->id % 2,
                                        .settings = &world.settings,
                                        .host_queue = world.queue};
    process->core = reducer_new(&ports, &setup, now_ms());
    survivors_send(process->machine);
    redial_membership(process);
}

static void arrive_from_worker(struct process *process, const struct arrival *arrival) {
    if (arrival->kind == ACCEPTED) {
        reducer_worker_connected(process->core, arrival->connection, now_ms());
    } else if (arrival->kind == LOST) {
        reducer_worker_gone(process->core, arrival->connection);
    } else {
        reducer_from_worker(process->core, arrival->connection, arrival->parcel->message,
                            arrival->blocks, now_ms());
        arrival->parcel->release(arrival->parcel);
    }
}

static void arrive_at_reducer(struct process *process, const struct arrival *arrival) {
    struct process *sender = arrival->sender;
    if (sender->role == WORKER) {
        arrive_from_worker(process, arrival);
    } else if (sender->role != MEMBERSHIP) {
        bool we_dialed = *link_to(process, sender->id) == arrival->connection;
        if (arrival->kind == MESSAGE) {
            reducer_from_peer(process->core, we_dialed ? 0 : route_of(arrival->connection),
                              arrival->parcel, now_ms());
        } else if (arrival->kind == LOST && we_dialed) {
            *link_to(process, sender->id) = dial(process, sender);
            reducer_link_lost(process->core, sender->id);
        }
    } else if (arrival->kind == MESSAGE) {
        reducer_from_membership(process->core, arrival->parcel->message, now_ms());
        arrival->parcel->release(arrival->parcel);
    } else if (arrival->kind == CONNECTED) {
        reducer_membership_connected(process->core);
    } else {
        redial_membership(process);
    }
}

static uint64_t tick_reducer(struct process *process) {
    uint64_t deadline_ms = reducer_tick(process->core, now_ms());
    return reducer_work(process->core) ? 0 : deadline_ms;
}

static void stop_reducer(struct process *process) {
    reducer_free(process->core);
    for (struct save *save = process->saves, *next; save; save = next) {
        next = save->next;
        block_drop(save->image);
        free(save);
    }
}

const struct behaviour reducer_behaviour = {start_reducer, arrive_at_reducer, tick_reducer,
                                            stop_reducer};
