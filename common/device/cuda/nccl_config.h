#ifndef REKNIT_DEVICE_CUDA_NCCL_CONFIG_H
#define REKNIT_DEVICE_CUDA_NCCL_CONFIG_H

#include <nccl.h>

/* Over a network, a channel buffers less for sends and receives than for a ring, and NCCL's two
 * channels leave the link idle. NCCL's environment variables override all of this. */
static inline ncclConfig_t nccl_tuned_config(void) {
    enum { LEAST_CHANNELS = 8, MOST_CHANNELS = 32 };
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.minCTAs = LEAST_CHANNELS;
    config.maxCTAs = MOST_CHANNELS;
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 0)
    config.nChannelsPerNetPeer = LEAST_CHANNELS;
#endif
    return config;
}

#endif
