/* The reducer process: the core, and the sockets, memory and threads that serve its ports. */
#ifndef REKNIT_REDUCER_SHELL_H
#define REKNIT_REDUCER_SHELL_H

#include "common/io/service.h"
#include "services/reducer/core.h"

struct shell {
    struct service service;
    struct reducer *core;
    struct archive *archive;

    /* peers.c */
    struct listener *listener;
    struct link *membership;
    struct peer_link **peers; /* by id */
    size_t peer_count, peer_capacity;

    /* desk.c */
    int desk;
    struct watch *desk_watch;
    struct visitor *visitors;

    /* gpu.c */
    struct gpu_opening *gpu;
};

/* peers.c: ZeroMQ links to membership, other reducers and the buffers service. */
bool peers_open(struct shell *shell, char address[ADDRESS_BYTES], struct error *error);
void peers_fill_ports(struct reducer_ports *ports);
void peers_close(struct shell *shell);

/* desk.c: channels to this host's workers. */
bool desk_open(struct shell *shell, struct error *error);
void desk_fill_ports(struct reducer_ports *ports);
void desk_close(struct shell *shell);
/* Hands over the descriptor of a worker's GPU memory, or -1. */
int desk_take_gpu_descriptor(void *handle);

/* gpu.c: the GPU that this host's workers share. */
void gpu_fill_ports(struct reducer_ports *ports);
void gpu_close(struct shell *shell);

#endif
