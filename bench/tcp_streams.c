/* How fast plain TCP is here: tcp-streams BLOCK_BYTES SECONDS (SENDING RECEIVING)...
 *
 * Each pair of descriptors is a connection, and each end gets a thread. Prints the bytes that a
 * connection carries in a millisecond. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/basics.h"
#include "common/io/clock.h"

enum { FIRST_DESCRIPTOR = 3, WARM_UP_US = 50000 };

static size_t block_bytes;
static atomic_size_t received;

static _Noreturn void give_up(const char *reason) {
    fprintf(stderr, "tcp-streams: %s\n", reason);
    _Exit(EXIT_FAILURE);
}

static void *send_for_ever(void *number) {
    int descriptor = (int)strtol(number, NULL, 10);
    char *block = memset(allocate(block_bytes, 1), 1, block_bytes);
    while (write(descriptor, block, block_bytes) > 0)
        continue;
    give_up("cannot send");
}

static void *receive_for_ever(void *number) {
    int descriptor = (int)strtol(number, NULL, 10);
    char *block = allocate(block_bytes, 1);
    for (ssize_t count; (count = read(descriptor, block, block_bytes)) > 0;)
        received += count;
    give_up("cannot receive");
}

int main(int argc, char **argv) {
    int connections = (argc - FIRST_DESCRIPTOR) / 2;
    if (connections < 1)
        give_up("usage: tcp-streams BLOCK_BYTES SECONDS (SENDING RECEIVING)...");
    block_bytes = strtoull(argv[1], NULL, 10);
    for (int i = 0; i < 2 * connections; i++) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, i % 2 ? receive_for_ever : send_for_ever,
                           argv[FIRST_DESCRIPTOR + i]) != 0)
            give_up("cannot start a thread");
    }
    usleep(WARM_UP_US);
    uint64_t began_ns = clock_ns();
    received = 0;
    usleep((useconds_t)(1e6 * strtod(argv[2], NULL)));
    printf("%.5g\n", 1e6 * (double)received / connections / (double)(clock_ns() - began_ns));
    return EXIT_SUCCESS;
}
