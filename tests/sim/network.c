/* Connections as TCP makes them: ordered and lossless until they break, when the tail may be lost.
 * A blocked path holds its messages back, the news of a break among them. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "tests/sim/sim.h"

struct packet {
    struct parcel parcel;
    struct packet *next;
    int kind; /* of arrival */
    struct decoder decoder;
    struct slice payload; /* borrowed until it arrives, as in a zero-copy send */
    char *received;
    struct block *blocks[2];
};

struct direction {
    struct connection *connection;
    struct process *from, *to;
    struct packet *first, *last;
    bool in_motion, closed;
    Message *keepsake; /* something that it once carried */
};

struct connection {
    struct direction out, back;
    uint64_t route;
    bool broken;
};

struct blockage {
    uint32_t from, to;
    uint64_t until_us;
};

static struct connection **connections;
static size_t connection_count, connection_capacity;
static struct blockage blockages[64];
static size_t blockage_count;
static struct packet *spare_packets;

static void release_packet(struct parcel *parcel) {
    struct packet *packet = (struct packet *)parcel;
    block_drop(packet->payload.block);
    block_drop(packet->blocks[0]);
    block_drop(packet->blocks[1]);
    free(packet->received);
    *packet = (struct packet){.next = spare_packets, .decoder = packet->decoder};
    spare_packets = packet;
}

static struct packet *new_packet(int kind) {
    struct packet *packet = spare_packets ? spare_packets : allocate(1, sizeof *packet);
    spare_packets = packet->next;
    packet->next = NULL;
    packet->kind = kind;
    packet->parcel.release = release_packet;
    return packet;
}

static uint64_t blocked_for_us(const struct direction *direction) {
    uint64_t until_us = world.now_us;
    for (size_t i = 0; i < blockage_count; i++)
        if (blockages[i].from == direction->from->machine &&
            blockages[i].to == direction->to->machine)
            until_us = MAX(until_us, blockages[i].until_us);
    return until_us - world.now_us;
}

void block_path(uint32_t from_machine, uint32_t to_machine, uint64_t for_us) {
    if (from_machine != to_machine && blockage_count < COUNT_OF(blockages))
        blockages[blockage_count++] =
            (struct blockage){from_machine, to_machine, world.now_us + for_us};
}

static void deliver(void *subject);

static void set_in_motion(struct direction *direction) {
    if (direction->in_motion || !direction->first || !direction->to || !direction->from)
        return;
    direction->in_motion = true;
    uint64_t delay_us = world.faults_left && one_in(16) ? draw(3 * MS) : draw(60);
    schedule(blocked_for_us(direction) + delay_us, direction->to, deliver, direction);
}

static bool is_routine(const Message *message) {
    return message->body_case == MESSAGE__BODY_PING || message->body_case == MESSAGE__BODY_PULSE ||
           message->body_case == MESSAGE__BODY_HEARTBEAT;
}

static void trace_occasion(const Occasion *at, const char *what, size_t number) {
    trace("    of meeting %" PRIu64 ".%d.%" PRIu64 ", part %" PRIu64 ": %s %zu", at->step,
          at->stage, at->number, at->part, what, number);
}

static void trace_message(const struct direction *direction, const Message *message) {
    if (world.verbose && !is_routine(message))
        trace(
            "%" PRIu32 " -> %" PRIu32 ": %s, generation %" PRIu64 ", step %" PRIu64,
            direction->from->index, direction->to->index,
            protobuf_c_message_descriptor_get_field(&message__descriptor, message->body_case)->name,
            generation_number(message->generation), message->step);
    if (message->body_case == MESSAGE__BODY_MOTION)
        trace_occasion(message->motion->occasion, "stance", message->motion->stance);
    if (message->body_case == MESSAGE__BODY_MINUTES)
        trace_occasion(message->minutes->occasion, "motions", message->minutes->n_motions);
}

static void deliver(void *subject) {
    struct direction *direction = subject;
    struct packet *packet = direction->first;
    direction->in_motion = false;
    if (!packet || blocked_for_us(direction)) {
        set_in_motion(direction);
        return;
    }
    direction->first = packet->next;
    set_in_motion(direction);

    if (packet->payload.block) {
        /* At an odd address, as ZeroMQ's frames may be. */
        packet->received = allocate(packet->payload.bytes + 1, 1);
        packet->parcel.payload =
            memcpy(packet->received + 1, packet->payload.data, packet->payload.bytes);
        packet->parcel.payload_bytes = packet->payload.bytes;
    }
    const struct arrival arrival = {packet->kind,
                                    direction->connection,
                                    direction->from,
                                    &packet->parcel,
                                    {packet->blocks[0], packet->blocks[1]}};
    if (packet->kind == MESSAGE) {
        trace_message(direction, packet->parcel.message);
        world.messages++;
        world.messages_until_fault -=
            world.messages_until_fault && !is_routine(packet->parcel.message);
    } else {
        release_packet(&packet->parcel);
    }
    behaviour_of(direction->to)->arrive(direction->to, &arrival);
}

static void enqueue(struct direction *direction, struct packet *packet) {
    if (direction->closed) {
        release_packet(&packet->parcel);
        return;
    }
    *(direction->first ? &direction->last->next : &direction->first) = packet;
    direction->last = packet;
    set_in_motion(direction);
}

static struct packet *pack(const Message *message) {
    static uint8_t *bytes;
    static size_t capacity;
    bytes = reserve(bytes, &capacity, message__get_packed_size(message), 1);
    struct packet *packet = new_packet(MESSAGE);
    packet->parcel.message = wire_decode(&packet->decoder, bytes, message__pack(message, bytes));
    if (!packet->parcel.message)
        violation("a message of kind %d does not decode", message->body_case);
    return packet;
}

/* These mean something whatever their generation. */
static bool is_timeless(const Message *message) {
    return is_routine(message) || message->body_case == MESSAGE__BODY_END ||
           message->body_case == MESSAGE__BODY_SAVED || message->body_case == MESSAGE__BODY_ATTACH;
}

/* Now and then a message is followed by one of an earlier generation. */
static void echo(struct direction *direction, const Message *message, bool can_be_kept) {
    const Message *kept = direction->keepsake;
    if (kept && kept->generation < message->generation && one_in(2))
        enqueue(direction, pack(kept));
    if (can_be_kept && one_in(4)) {
        wire_free(direction->keepsake);
        direction->keepsake = wire_copy(message);
    }
}

void send_on(struct connection *connection, struct process *from, const Message *message,
             const struct slice *payload, struct block *const *blocks, size_t block_count) {
    if (!take_effect(from) || !connection)
        return;
    struct direction *direction =
        connection->out.from == from ? &connection->out : &connection->back;
    if (direction->from != from)
        return;
    struct packet *packet = pack(message);
    if (payload) {
        packet->payload = *payload;
        block_hold(payload->block);
    }
    for (size_t i = 0; i < block_count; i++)
        packet->blocks[i] = block_hold(blocks[i]);
    enqueue(direction, packet);

    if (world.has_echoes && !is_timeless(message))
        echo(direction, message, !payload && !block_count);
}

static void establish(struct connection *connection, struct process *listener) {
    connection->out.to = connection->back.from = listener;
    enqueue(&connection->back, new_packet(CONNECTED));
    if (connection->out.from->role == WORKER)
        enqueue(&connection->out, new_packet(ACCEPTED));
    set_in_motion(&connection->out);
}

struct connection *dial(struct process *from, struct process *to) {
    struct connection *connection = allocate(1, sizeof *connection);
    connection->out = (struct direction){.connection = connection, .from = from};
    connection->back = (struct direction){.connection = connection, .to = from};
    connections =
        reserve(connections, &connection_capacity, connection_count + 1, sizeof connection);
    connections[connection_count++] = connection;
    connection->route = connection_count;
    if (to && to->alive)
        establish(connection, to);
    return connection;
}

void connect_waiting(struct process *listener) {
    for (size_t i = 0; i < world.process_count; i++) {
        struct process *process = world.processes[i];
        bool wants_it = process->role == WORKER
                            ? listener->role == REDUCER && listener->machine == process->machine
                            : listener->role == MEMBERSHIP;
        if (wants_it && process->alive && process->uplink && !process->uplink->out.to)
            establish(process->uplink, listener);
    }
}

struct connection *connection_of_route(uint64_t route) {
    return route <= connection_count ? connections[route - 1] : NULL;
}

uint64_t route_of(const struct connection *connection) {
    return connection->route;
}

static void drop_tail(struct direction *direction, bool everything) {
    struct packet **link = &direction->first;
    for (; *link && !everything && !one_in(3); link = &(*link)->next)
        direction->last = *link;
    for (struct packet *packet = *link, *next; packet; packet = next) {
        next = packet->next;
        release_packet(&packet->parcel);
    }
    *link = NULL;
}

static void close_direction(struct direction *direction, const struct process *closer) {
    bool is_unread = direction->to == closer || !direction->to;
    if (is_unread || !direction->closed)
        drop_tail(direction, is_unread);
    if (!is_unread && direction->from)
        enqueue(direction, new_packet(LOST));
    direction->closed = true;
}

void hang_up(struct connection *connection, struct process *closer) {
    if (!connection)
        return;
    connection->broken = true;
    close_direction(&connection->out, closer);
    close_direction(&connection->back, closer);
}

void break_connections_of(struct process *process) {
    for (size_t i = 0; i < connection_count; i++)
        if (connections[i]->out.from == process || connections[i]->out.to == process)
            hang_up(connections[i], process);
}

void reset_some_connection(void) {
    struct connection *connection = connection_count ? connections[draw(connection_count)] : NULL;
    if (connection && !connection->broken && connection->out.to &&
        connection->out.from->role != WORKER)
        hang_up(connection, NULL);
}

void clear_network(void) {
    for (size_t i = 0; i < connection_count; i++) {
        drop_tail(&connections[i]->out, true);
        drop_tail(&connections[i]->back, true);
        wire_free(connections[i]->out.keepsake);
        wire_free(connections[i]->back.keepsake);
        free(connections[i]);
    }
    connection_count = blockage_count = 0;
}
