#include "common/base/block.h"

#include <stdlib.h>

#include "common/base/basics.h"

static void destroy_heap_block(struct block *block) {
    free(block);
}

struct block *block_new(size_t bytes) {
    struct block *block = malloc(sizeof *block + TENSOR_ALIGNMENT + bytes);
    if (!block)
        abort();
    char *after = (char *)(block + 1);
    *block = (struct block){.data = after + (-(uintptr_t)after % TENSOR_ALIGNMENT),
                            .bytes = bytes,
                            .descriptor = -1,
                            .holders = 1,
                            .destroy = destroy_heap_block};
    return block;
}

struct block *block_hold(struct block *block) {
    atomic_fetch_add(&block->holders, 1);
    return block;
}

void block_drop(struct block *block) {
    if (block && atomic_fetch_sub(&block->holders, 1) == 1)
        block->destroy(block);
}
