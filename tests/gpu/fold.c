/* The CUDA device against the reference fold. `--quick` is a short run in one process, for
 * compute-sanitizer. */
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/io/channel.h"
#include "common/model/strides.h"
#include "tests/support/fold_cases.h"
#include "tests/support/gpu.h"

#define MEMORY_BYTES (64 * MIB)
#define SHARED_BYTES (6 * MIB)

enum { PAGE_BYTES = 4096, MOST_CASES = 2000, LIFETIME_SECONDS = 240 };

static struct device *device;
static struct queue *queue;
static struct block *memory;
static char *pinned; /* as large as `memory` */

static void open_gpu(void) {
    struct error error;
    device = gpu_or_skip();
    queue = gpu_queue(device);
    memory = gpu_block(device, MEMORY_BYTES, false);
    REQUIRE(pinned = aligned_alloc(PAGE_BYTES, MEMORY_BYTES));
    REQUIRE_OK(device->ops->pin(device, pinned, MEMORY_BYTES, &error), &error);
}

static void close_gpu(void) {
    device->ops->unpin(device, pinned);
    free(pinned);
    block_drop(memory);
    queue->ops->free(queue);
    device->ops->close(device);
}

static void move(void *to, const void *from, size_t bytes) {
    queue->ops->copy(queue, to, from, bytes);
    gpu_wait(queue);
}

/* They are queued with no flush between them, so they share launches. */
static void check_cases(struct fold_case **cases, size_t count) {
    size_t offsets[MOST_CASES + 1] = {0};
    for (size_t i = 0; i < count; i++) {
        offsets[i + 1] = round_up(offsets[i] + cases[i]->bytes, TENSOR_ALIGNMENT);
        REQUIRE(offsets[i + 1] <= MEMORY_BYTES);
        memcpy(pinned + offsets[i], cases[i]->before, cases[i]->bytes);
    }
    move(memory->data, pinned, offsets[count]);
    for (size_t i = 0; i < count; i++)
        queue->ops->fold(queue, fold_case_task(cases[i], memory->data + offsets[i]));
    queue->ops->flush(queue);
    move(pinned, memory->data, offsets[count]);
    for (size_t i = 0; i < count; i++) {
        REQUIRE(fold_case_matches(cases[i], pinned + offsets[i]));
        fold_case_free(cases[i]);
    }
}

static void check_random(size_t batches, size_t count, size_t max_elements) {
    static uint64_t seed;
    struct fold_case *cases[MOST_CASES];
    for (size_t batch = 0; batch < batches; batch++) {
        for (size_t i = 0; i < count; i++)
            cases[i] = fold_case_random(seed++, max_elements);
        check_cases(cases, count);
    }
    printf("ok: %zu random folds of up to %zu elements, %zu at a time\n", batches * count,
           max_elements, count);
}

static void check_conversions(void) {
    struct fold_case *cases[FOLD_CONVERSION_CASES];
    for (unsigned i = 0; i < COUNT_OF(cases); i++)
        cases[i] = fold_case_conversion(i);
    check_cases(cases, COUNT_OF(cases));
    puts("ok: every 16-bit value, and every rounding to one");
}

static void fill(char *data, size_t bytes, uint64_t seed) {
    for (size_t i = 0; i < bytes; i++)
        data[i] = (char)random_next(&seed);
}

static bool is_filled(const char *data, size_t bytes, uint64_t seed) {
    for (size_t i = 0; i < bytes; i++)
        if (data[i] != (char)random_next(&seed))
            return false;
    return true;
}

/* In parts of every size and alignment, last part first, so that an overrun shows. */
static void copy_in_parts(char *to, const char *from, size_t bytes, uint64_t seed) {
    while (bytes) {
        size_t part = random_below(&seed, one_in(&seed, 300) ? 2 * MIB : 20000);
        part = MIN(part, bytes);
        if (one_in(&seed, 2))
            part += (bytes - part) % 16;
        bytes -= part;
        queue->ops->copy(queue, to + bytes, from + bytes, part);
    }
    queue->ops->flush(queue);
}

static void check_copies(size_t bytes) {
    fill(pinned, bytes, 1);
    memset(pinned + bytes, 0, bytes + 2);
    copy_in_parts(memory->data, pinned, bytes, 2);
    copy_in_parts(memory->data + bytes, memory->data, bytes, 3);
    copy_in_parts(pinned + bytes + 1, memory->data + bytes, bytes, 4);
    gpu_wait(queue);
    REQUIRE(is_filled(pinned + bytes + 1, bytes, 1) && !pinned[bytes] && !pinned[2 * bytes + 1]);
    puts("ok: copies to, within and from the GPU");
}

static void post(void *semaphore, bool succeeded) {
    REQUIRE(succeeded);
    sem_post(semaphore);
}

/* The leader is kept busy, so a queue that did not wait for it would read the old bytes. */
static void check_order(bool by_adoption) {
    enum { BYTES = 4096 };
    struct queue *other = gpu_queue(device);
    fill(pinned, BYTES, 5 + by_adoption);
    for (int i = 0; i < 8; i++)
        queue->ops->copy(queue, memory->data + MIB, pinned + MIB, MEMORY_BYTES - MIB);
    queue->ops->copy(queue, memory->data, pinned, BYTES);
    void *own_stream = queue->ops->stream(queue);
    struct queue *reader = by_adoption ? queue : other;
    if (by_adoption)
        queue->ops->adopt(queue, NULL);
    else
        other->ops->follow(other, queue);
    reader->ops->copy(reader, pinned + BYTES, memory->data, BYTES);
    sem_t done;
    sem_init(&done, 0, 0);
    reader->ops->notify(reader, post, &done);
    REQUIRE(sem_wait(&done) == 0 && is_filled(pinned + BYTES, BYTES, 5 + by_adoption));
    gpu_wait(reader);
    queue->ops->adopt(queue, own_stream);
    REQUIRE(queue->ops->idle(queue) && other->ops->idle(other));
    other->ops->free(other);
    printf("ok: order is kept across %s\n", by_adoption ? "adopted streams" : "queues");
}

static void *check_from_new_thread(void *unused) {
    check_random(1, 10, 1000);
    return unused;
}

static void check_refusals(void) {
    struct error error;
    REQUIRE(!device->ops->allocate(device, 4096 * GIB, false, &error));
    REQUIRE_OK(strstr(error.text, "too little memory"), &error);
    printf("ok: %s\n", error.text);
    REQUIRE(!device->ops->import(device, open("/dev/null", O_RDONLY), SHARED_BYTES, &error));
    printf("ok: %s\n", error.text);
    REQUIRE(!device->ops->import(device, dup(memory->descriptor), 2 * MEMORY_BYTES, &error));
    printf("ok: %s\n", error.text);
    REQUIRE(!device_open_cuda("GPU-none", 0, &error));
    printf("ok: %s\n", error.text);
    struct device *same = device_open_cuda(device->uuid, 0, &error);
    REQUIRE_OK(same && same->index == device->index, &error);
    same->ops->close(same);
    check_random(1, 10, 1000);
}

static _Noreturn void export_blocks(int socket) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    open_gpu();
    struct error error;
    int descriptors[2];
    size_t count = device->ops->collectives(device, &error) ? 2 : 1;
    for (size_t pooled = 0; pooled < count; pooled++) {
        struct block *block = gpu_block(device, SHARED_BYTES - 1, pooled);
        REQUIRE(block->bytes == SHARED_BYTES);
        move(pinned, block->data, SHARED_BYTES);
        REQUIRE(!pinned[0] && memcmp(pinned, pinned + 1, SHARED_BYTES - 1) == 0);
        fill(pinned, SHARED_BYTES, pooled);
        move(block->data, pinned, SHARED_BYTES);
        descriptors[pooled] = block->descriptor;
    }
    Message message = MESSAGE__INIT;
    message.version = WIRE_VERSION;
    message.body_case = MESSAGE__BODY_REDUCED;
    message.reduced = &(Signal)SIGNAL__INIT;
    channel_send(channel_new(socket), &message, descriptors, count);
    for (;;)
        pause();
}

static void check_import(pid_t exporter, int socket) {
    struct error error;
    struct delivery delivery;
    struct block *blocks[CHANNEL_MAX_DESCRIPTORS];
    struct channel *channel = channel_new(socket);
    REQUIRE(poll(&(struct pollfd){.fd = socket, .events = POLLIN}, 1, -1) == 1);
    REQUIRE(channel_receive(channel, &delivery) == CHANNEL_DELIVERED && delivery.descriptor_count);
    for (size_t i = 0; i < delivery.descriptor_count; i++)
        REQUIRE_OK(blocks[i] =
                       device->ops->import(device, delivery.descriptors[i], SHARED_BYTES, &error),
                   &error);
    REQUIRE(kill(exporter, SIGKILL) == 0 && waitpid(exporter, NULL, 0) == exporter);
    for (size_t pooled = 0; pooled < delivery.descriptor_count; pooled++) {
        move(pinned, blocks[pooled]->data, SHARED_BYTES);
        REQUIRE(is_filled(pinned, SHARED_BYTES, pooled));
        block_drop(blocks[pooled]);
        printf("ok: %s memory outlives its exporter\n", pooled ? "pooled" : "plain");
    }
    channel_free(channel);
}

/* Channels-last into row-major, whole and in a range that begins and ends inside an element. */
static void check_strides(void) {
    enum { BYTES = 5 * 7 * 3 * 3 * 8 };
    struct device *host = device_open_host(1);
    struct queue *host_queue = gpu_queue(host);
    for (enum dtype dtype = 0; dtype < DTYPE_COUNT; dtype++)
        for (size_t cut = 0; cut < 2; cut++) {
            const Tensor *tensor = PART(Tensor, tensor, .dtype = dtype, .n_shape = 4,
                                        .shape = (uint64_t[]){5, 7, 3, 3}, .n_strides = 4,
                                        .strides = (int64_t[]){63, 1, 21, 7});
            size_t bytes = tensor_bytes(tensor) - 2 * cut;
            _Alignas(8) char expected[BYTES];
            fill(pinned, BYTES, dtype + 1);
            move(memory->data, pinned, BYTES);
            pack_tensor(host_queue, tensor, expected, pinned, cut, bytes);
            pack_tensor(queue, tensor, pinned + BYTES, memory->data, cut, bytes);
            gpu_wait(queue);
            REQUIRE(memcmp(expected, pinned + BYTES, bytes) == 0);
        }
    host_queue->ops->free(host_queue);
    host->ops->close(host);
    printf("ok: strided copies\n");
}

static void check_quickly(void) {
    open_gpu();
    check_random(40, 1, 10000);
    check_random(1, 300, 200);
    check_copies(2 * MIB);
    check_strides();
}

static void check_everything(void) {
    /* CUDA does not survive a fork, so this comes first. */
    int sockets[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets) == 0);
    pid_t exporter = fork();
    REQUIRE(exporter >= 0);
    if (!exporter)
        export_blocks(sockets[1]);
    close(sockets[1]);

    open_gpu();
    check_conversions();
    check_random(300, 1, 12000);
    check_random(1, MOST_CASES, 200);
    check_copies(16 * MIB);
    check_strides();
    check_order(false);
    check_order(true);
    pthread_t thread;
    REQUIRE(!pthread_create(&thread, NULL, check_from_new_thread, NULL));
    REQUIRE(!pthread_join(thread, NULL));
    check_refusals();
    check_import(exporter, sockets[0]);
}

int main(int argc, char **argv) {
    alarm(LIFETIME_SECONDS);
    REQUIRE(argc == 1 || strcmp(argv[1], "--quick") == 0);
    if (argc > 1)
        check_quickly();
    else
        check_everything();
    close_gpu();
    return EXIT_SUCCESS;
}
