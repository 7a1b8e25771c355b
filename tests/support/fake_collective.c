#include "tests/support/fake_collective.h"

#include <pthread.h>
#include <sched.h>

#include "tests/support/reference_fold.h"
#include "tests/support/require.h"

enum { MOST_RANKS = 16, MOST_COMMUNICATORS = 4 * MOST_RANKS };

enum operation { JOIN, EXCHANGE, GATHER, SUM };

struct message {
    struct message *next;
    enum operation operation;
    size_t between; /* how many transfers the sender's operation had with this rank */
    size_t bytes;
    char data[];
};

struct communicator {
    uint64_t group;
    uint32_t rank, ranks;
    struct queue *queue;
    bool busy, jammed;
    /* The operation in progress. */
    enum operation operation;
    struct transfer *transfers;
    size_t transfer_count, done;
    void *sum;
    char *addends; /* by rank */
    size_t sum_elements;
    enum dtype sum_dtype;
};

/* Messages wait here, so that they outlive a sender that aborts. */
struct group {
    struct group *next;
    uint64_t id;
    struct message *mail[MOST_RANKS][MOST_RANKS]; /* by sender and receiver */
};

struct fake_collective fake;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct group *groups;
static struct communicator *communicators[MOST_COMMUNICATORS];
static const struct device_ops *host_device_ops;
static const struct queue_ops *host_queue_ops;

static struct message **mailbox(uint64_t id, uint32_t from, uint32_t to) {
    struct group *group = groups;
    while (group && group->id != id)
        group = group->next;
    REQUIRE(group);
    return &group->mail[from][to];
}

static size_t count_between(const struct communicator *communicator, uint32_t peer) {
    size_t count = 0;
    for (size_t i = 0; i < communicator->transfer_count; i++)
        count += communicator->transfers[i].peer == peer;
    return count;
}

static void send_message(const struct communicator *communicator, const struct transfer *transfer) {
    struct message *message = allocate(1, sizeof *message + transfer->bytes);
    message->operation = communicator->operation;
    message->between = count_between(communicator, transfer->peer);
    message->bytes = transfer->bytes;
    memcpy(message->data, transfer->data, transfer->bytes);
    struct message **end = mailbox(communicator->group, communicator->rank, transfer->peer);
    while (*end)
        end = &(*end)->next;
    *end = message;
    fake.unreceived++;
    fake.sent_bytes += transfer->bytes;
}

static bool receive_message(const struct communicator *communicator,
                            const struct transfer *transfer) {
    struct message **first = mailbox(communicator->group, transfer->peer, communicator->rank);
    struct message *message = *first;
    if (!message)
        return false;
    REQUIRE(message->operation == communicator->operation);
    REQUIRE(message->between == count_between(communicator, transfer->peer));
    REQUIRE(message->bytes == transfer->bytes);
    memcpy(transfer->data, message->data, message->bytes);
    *first = message->next;
    free(message);
    fake.unreceived--;
    return true;
}

static void start(struct communicator *communicator, enum operation operation,
                  const struct transfer *transfers, size_t count) {
    REQUIRE(!communicator->busy);
    communicator->queue->ops->flush(communicator->queue);
    free(communicator->transfers);
    communicator->transfers =
        memcpy(allocate(count, sizeof *transfers), transfers, count * sizeof *transfers);
    communicator->transfer_count = count;
    communicator->done = 0;
    communicator->operation = operation;
    communicator->busy = true;
    pthread_mutex_lock(&lock);
    for (const struct transfer *next = transfers; next < transfers + count; next++) {
        REQUIRE(next->bytes && next->peer != communicator->rank &&
                next->peer < communicator->ranks);
        if (next->direction == TRANSFER_SEND)
            send_message(communicator, next);
    }
    if (fake.jamming && !communicator->jammed) {
        communicator->jammed = true;
        fake.jams++;
    }
    pthread_mutex_unlock(&lock);
    fake.operations++;
}

static void start_gather(struct communicator *communicator, enum operation operation, char *slices,
                         size_t bytes) {
    struct transfer transfers[2 * MOST_RANKS];
    size_t count = 0;
    for (uint32_t peer = 0; peer < communicator->ranks; peer++)
        if (peer != communicator->rank) {
            char *own = slices + communicator->rank * bytes;
            transfers[count++] = (struct transfer){TRANSFER_SEND, peer, own, bytes};
            transfers[count++] =
                (struct transfer){TRANSFER_RECEIVE, peer, slices + peer * bytes, bytes};
        }
    start(communicator, operation, transfers, count);
}

static uint64_t machine(void) {
    return fake.one_machine ? 1 : (uint64_t)pthread_self();
}

static bool make_id(struct device *device, uint8_t id[COLLECTIVE_ID_BYTES], struct error *error) {
    (void)device, (void)error;
    struct group *group = allocate(1, sizeof *group);
    pthread_mutex_lock(&lock);
    group->id = groups ? groups->id + 1 : 1;
    group->next = groups;
    groups = group;
    pthread_mutex_unlock(&lock);
    memcpy(id, &group->id, sizeof group->id);
    return true;
}

static void replace_communicator(const struct communicator *old, struct communicator *new) {
    pthread_mutex_lock(&lock);
    size_t place = 0;
    while (communicators[place] != old)
        REQUIRE(++place < MOST_COMMUNICATORS);
    communicators[place] = new;
    pthread_mutex_unlock(&lock);
}

static struct communicator *join(struct device *device, struct queue *queue,
                                 const uint8_t id[COLLECTIVE_ID_BYTES], uint32_t rank,
                                 uint32_t ranks, struct error *error) {
    (void)device, (void)error;
    REQUIRE(ranks <= MOST_RANKS);
    struct communicator *communicator = allocate(1, sizeof *communicator);
    *communicator = (struct communicator){
        .rank = rank, .ranks = ranks, .queue = queue, .addends = allocate(ranks, 1)};
    memcpy(&communicator->group, id, sizeof communicator->group);
    replace_communicator(NULL, communicator);
    start_gather(communicator, JOIN, communicator->addends, 1);
    fake.joins++;
    return communicator;
}

static void register_block(struct communicator *communicator, const struct block *block) {
    REQUIRE(!communicator->busy && block);
    fake.registrations++;
}

static void exchange(struct communicator *communicator, const struct transfer *transfers,
                     size_t count) {
    start(communicator, EXCHANGE, transfers, count);
}

static void gather(struct communicator *communicator, void *slices, size_t slice_bytes) {
    start_gather(communicator, GATHER, slices, slice_bytes);
}

static void sum(struct communicator *communicator, void *data, size_t elements, enum dtype dtype) {
    size_t bytes = elements * dtype_bytes(dtype);
    free(communicator->addends);
    communicator->addends = allocate(communicator->ranks, bytes);
    memcpy(communicator->addends + communicator->rank * bytes, data, bytes);
    communicator->sum = data;
    communicator->sum_elements = elements;
    communicator->sum_dtype = dtype;
    start_gather(communicator, SUM, communicator->addends, bytes);
}

static void finish_sum(const struct communicator *communicator) {
    size_t elements = communicator->sum_elements;
    for (size_t i = 0; i < elements; i++) {
        double total = -0.0;
        for (uint32_t rank = 0; rank < communicator->ranks; rank++)
            total +=
                reference_load(communicator->addends, rank * elements + i, communicator->sum_dtype);
        reference_store(communicator->sum, i, communicator->sum_dtype, total);
    }
}

static enum collective_status status(struct communicator *communicator, struct error *error) {
    if (fake.failing) {
        error_set(error, "the network is down");
        return COLLECTIVE_FAILED;
    }
    pthread_mutex_lock(&lock);
    for (; communicator->done < communicator->transfer_count; communicator->done++) {
        const struct transfer *next = &communicator->transfers[communicator->done];
        if (next->direction == TRANSFER_RECEIVE && !receive_message(communicator, next))
            break;
    }
    pthread_mutex_unlock(&lock);
    if (communicator->done < communicator->transfer_count)
        return COLLECTIVE_BUSY;
    if (communicator->busy && communicator->operation == SUM)
        finish_sum(communicator);
    communicator->busy = false;
    return COLLECTIVE_READY;
}

static void abort_communicator(struct communicator *communicator) {
    fake.aborts_begun++;
    while (fake.abort_hanging)
        sched_yield();
    replace_communicator(communicator, NULL);
    free(communicator->transfers);
    free(communicator->addends);
    free(communicator);
    fake.aborts_ended++;
}

static const struct collective_ops *collectives(struct device *device, struct error *error) {
    static const struct collective_ops ops = {machine, make_id, join,   register_block,    exchange,
                                              gather,  sum,     status, abort_communicator};
    (void)device, (void)error;
    return &ops;
}

static bool idle(struct queue *queue) {
    bool jammed = false;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < MOST_COMMUNICATORS; i++)
        jammed |= communicators[i] && communicators[i]->queue == queue && communicators[i]->jammed;
    pthread_mutex_unlock(&lock);
    return !jammed && host_queue_ops->idle(queue);
}

static struct queue *queue_new(struct device *device, struct error *error) {
    static struct queue_ops ops;
    struct queue *queue = host_device_ops->queue_new(device, error);
    if (!host_queue_ops) {
        host_queue_ops = queue->ops;
        ops = *host_queue_ops;
        ops.idle = idle;
    }
    queue->ops = &ops;
    return queue;
}

struct device *fake_device_open(void) {
    static struct device_ops ops;
    struct device *device = device_open_host(1);
    if (!host_device_ops) {
        host_device_ops = device->ops;
        ops = *host_device_ops;
        ops.collectives = collectives;
        ops.queue_new = queue_new;
    }
    device->ops = &ops;
    return device;
}
