#include <errno.h>
#include <malloc.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>
#include <xxhash.h>

#include "common/io/clock.h"
#include "common/io/link_private.h"
#include "common/io/log.h"

enum {
    /* A dialer takes three ZeroMQ sockets, and closed ones are reaped a little later. */
    MAX_SOCKETS = 16 * MAX_HOSTS,
    WANTED_DESCRIPTORS = 64 * MAX_HOSTS,
    CORES_PER_IO_THREAD = 4,
    MAX_IO_THREADS = 4,
    /* The first I/O thread is for dialers that look a name up, which can block it for seconds. */
    NAME_THREAD_MASK = 1,

    KEEPALIVE_IDLE_S = 10,
    KEEPALIVE_INTERVAL_S = 5,
    UNACKNOWLEDGED_LIMIT_MS = 60000,
    CIPHER_OVERHEAD_BYTES = 64,
    COMPLAINT_INTERVAL_MS = 5000,
};

enum key_id { LISTENER_KEY = 1, DIALER_KEY };

/* A dialer needs the listener's public key, and a listener admits only the dialer's. So each end
 * proves to the other that it knows the secret. */
static void derive_keys(struct key_pair *keys, const struct secret *secret, enum key_id id) {
    uint8_t seed[crypto_box_SEEDBYTES];
    crypto_kdf_derive_from_key(seed, sizeof seed, id, "rk-links", secret->bytes);
    crypto_box_seed_keypair(keys->public_key, keys->secret_key, seed);
    sodium_memzero(seed, sizeof seed);
}

static void raise_descriptor_limit(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= WANTED_DESCRIPTORS)
        return;
    limit.rlim_cur = MIN(limit.rlim_max, WANTED_DESCRIPTORS);
    setrlimit(RLIMIT_NOFILE, &limit);
}

/* ZeroMQ allocates every frame that it receives or encrypts. Left alone, glibc hands that memory
 * back to the kernel, and each chunk then pays for its page faults again. */
static void keep_frame_memory(void) {
    mallopt(M_MMAP_THRESHOLD, 32 * MIB);
    mallopt(M_TRIM_THRESHOLD, 256 * MIB);
}

/* Encryption runs on these threads, and each connection stays with one of them. */
static int count_io_threads(void) {
    cpu_set_t cores;
    int count = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : CPU_SETSIZE;
    return MAX(1, MIN(count / CORES_PER_IO_THREAD, MAX_IO_THREADS));
}

static bool start_zeromq(struct network *network, struct error *error) {
    if (!zmq_has("curve"))
        return fail(error, "this ZeroMQ library was built without CURVE, so it cannot encrypt");
    network->context = zmq_ctx_new();
    if (!network->context)
        return fail_errno(error, "cannot start ZeroMQ");
    zmq_ctx_set(network->context, ZMQ_MAX_SOCKETS, MAX_SOCKETS);
    zmq_ctx_set(network->context, ZMQ_IO_THREADS, 1 + count_io_threads());
    return zap_start(network, error);
}

struct network *network_new(struct loop *loop, const struct secret *secret, const char *job_name,
                            struct error *error) {
    if (sodium_init() < 0) {
        error_set(error, "cannot start libsodium");
        return NULL;
    }
    raise_descriptor_limit();
    keep_frame_memory();

    struct network *network = allocate(1, sizeof *network);
    network->loop = loop;
    network->job = XXH3_64bits(job_name, strlen(job_name));
    derive_keys(&network->listener_keys, secret, LISTENER_KEY);
    derive_keys(&network->dialer_keys, secret, DIALER_KEY);
    if (start_zeromq(network, error))
        return network;
    network_free(network);
    return NULL;
}

void network_free(struct network *network) {
    if (!network)
        return;
    socket_close(&network->zap, NULL);
    if (network->context)
        TEMP_FAILURE_RETRY(zmq_ctx_term(network->context));
    parcel_free_spares(network);
    free(network->packed);
    sodium_memzero(network, sizeof *network);
    free(network);
}

uint64_t network_dropped(const struct network *network) {
    return network->dropped;
}

/* There are no ZMTP heartbeats: the I/O thread would answer them for a process that is stuck. The
 * kernel's probes only clear away connections to machines that have vanished. */
void network_configure(struct socket *socket, bool looks_up_names) {
    const int64_t frame_limit = FRAME_BYTES + CIPHER_OVERHEAD_BYTES;
    const uint64_t threads = looks_up_names ? NAME_THREAD_MASK : ~(uint64_t)NAME_THREAD_MASK;
    socket_set_bytes(socket, ZMQ_MAXMSGSIZE, &frame_limit, sizeof frame_limit);
    socket_set_bytes(socket, ZMQ_AFFINITY, &threads, sizeof threads);
    socket_set(socket, ZMQ_HANDSHAKE_IVL, HANDSHAKE_TIMEOUT_MS);
    socket_set(socket, ZMQ_TCP_KEEPALIVE, 1);
    socket_set(socket, ZMQ_TCP_KEEPALIVE_IDLE, KEEPALIVE_IDLE_S);
    socket_set(socket, ZMQ_TCP_KEEPALIVE_INTVL, KEEPALIVE_INTERVAL_S);
    socket_set(socket, ZMQ_TCP_MAXRT, UNACKNOWLEDGED_LIMIT_MS);
}

void require_memory(bool obtained) {
    if (!obtained) {
        log_line("out of memory for a message");
        abort();
    }
}

void network_complain(struct network *network, enum complaint complaint, const char *format, ...) {
    uint64_t now_ms = clock_ms();
    if (now_ms < network->quiet_until_ms[complaint])
        return;
    network->quiet_until_ms[complaint] = now_ms + COMPLAINT_INTERVAL_MS;

    char text[ERROR_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    log_line("%s", text);
}
