/* The shape of the fixed tree, for everything that adds along it. */
#ifndef REKNIT_FOLD_TREE_H
#define REKNIT_FOLD_TREE_H

#include <stdint.h>

/* A whole subtree: `count` is a power of two that divides `first`. */
struct subtree {
    uint32_t first, count;
};

/* The level at which the nodes that begin at two different shares are added. */
static inline int tree_meeting_level(uint32_t left_share, uint32_t right_share) {
    return 32 - __builtin_clz(left_share ^ right_share);
}

#endif
