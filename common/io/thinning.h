/* Thins the lines of a history to what tells its story: every event, the commits around each, and
 * one commit and one checkpoint in each stride of steps. It parses no JSON, so that it can go
 * through a long history quickly. */
#ifndef REKNIT_IO_THINNING_H
#define REKNIT_IO_THINNING_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The text ends with its newline, and a terminator follows. */
typedef void (*line_taker)(void *context, const char *text, size_t bytes);

/* Set the first three, and zero the rest. */
struct thinning {
    uint64_t stride; /* 1 keeps every line */
    line_taker take;
    void *context;

    bool has_begun, is_calm;
    uint64_t last_step, highest_step, checkpoint_step;
    bool has_fallen_back;
    char *held; /* the last commit, if it has not been passed on */
    size_t held_bytes, held_capacity;
};

/* What brings an amount, of steps or of bytes, down to `most`. It is a power of two, so that
 * thinning again to a longer stride keeps a part of the same commits. */
uint64_t thinning_stride(uint64_t amount, uint64_t most);

void thinning_add(struct thinning *thinning, const char *text, size_t bytes);
void thinning_finish(struct thinning *thinning);

#endif
