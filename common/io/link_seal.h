/* Encrypts and authenticates the frames of one connection, with AES-128-OCB (RFC 7253). ZeroMQ's
 * own CURVE has a cipher that no processor helps with, and would be the slowest part of a
 * reduction.
 *
 * Each direction has its keys, and a frame's nonce is its number. So a frame that is changed, left
 * out, repeated or sent back does not open, and neither does any after it. */
#ifndef REKNIT_IO_LINK_SEAL_H
#define REKNIT_IO_LINK_SEAL_H

#include <stdbool.h>
#include <stddef.h>

enum {
    SEAL_BYTES = 16,          /* by which a frame grows */
    FRAMES_PER_KEY = 1 << 16, /* at most 64 GiB, where the RFC allows a key 4 PiB */
};

/* NULL for a token that asks for none. */
struct seal *seal_new(const char *token, const char *salt, bool is_dialer);
void seal_free(struct seal *seal); /* accepts NULL */

/* `more` says that the message goes on after this frame. */
void seal_frame(struct seal *seal, void *sealed, const void *data, size_t bytes, bool more);
/* In place. If it is false, the bytes mean nothing. */
bool seal_open_frame(struct seal *seal, void *sealed, size_t sealed_bytes, bool more);
bool seal_is_broken(const struct seal *seal); /* accepts NULL */

#endif
