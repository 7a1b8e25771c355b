/* Bytes with several holders. A zero-copy send borrows them until ZeroMQ lets go, which can be on
 * another thread and long after the generation that sent them has ended. */
#ifndef REKNIT_BASE_BLOCK_H
#define REKNIT_BASE_BLOCK_H

#include <stdatomic.h>
#include <stddef.h>

struct block {
    char *data;
    size_t bytes;
    int descriptor; /* that another process can map, or -1 */
    atomic_int holders;
    void (*destroy)(struct block *);
};

/* Part of a block. */
struct slice {
    struct block *block;
    const void *data;
    size_t bytes;
};

/* Uninitialised heap memory, aligned for tensors, with one holder. */
struct block *block_new(size_t bytes);
struct block *block_hold(struct block *block);
/* From any thread. Accepts NULL. */
void block_drop(struct block *block);

#endif
