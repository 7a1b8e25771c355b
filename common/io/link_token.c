#include "common/io/link_token.h"

#include <endian.h>
#include <sodium.h>
#include <string.h>

enum { SEALED_MARK = 's', CLEAR_MARK = 'c' };

static void draw_digits(char *text, size_t length) {
    uint8_t random[TOKEN_LENGTH / 2];
    randombytes_buf(random, length / 2);
    sodium_bin2hex(text, length + 1, random, length / 2);
}

void token_draw(char token[TOKEN_LENGTH + 1], bool is_sealed) {
    token[0] = is_sealed ? SEALED_MARK : CLEAR_MARK;
    draw_digits(token + 1, TOKEN_LENGTH - 1);
}

bool token_is_sealed(const char *token) {
    return token[0] == SEALED_MARK;
}

void token_draw_salt(char salt[SALT_LENGTH + 1]) {
    draw_digits(salt, SALT_LENGTH);
}

/* BLAKE2b, with the token as its key. */
void token_derive(uint8_t derived[DERIVED_BYTES], const char *token, const char *salt,
                  enum token_use use, uint64_t number) {
    struct {
        uint64_t use, number;
        char salt[SALT_LENGTH];
    } input = {htole64(use), htole64(number), {0}};
    memcpy(input.salt, salt, strnlen(salt, SALT_LENGTH));
    crypto_generichash(derived, DERIVED_BYTES, (const uint8_t *)&input, sizeof input,
                       (const uint8_t *)token, strnlen(token, TOKEN_LENGTH));
}

void token_prove(char proof[PROOF_LENGTH + 1], const char *token, const char *salt) {
    uint8_t derived[DERIVED_BYTES];
    token_derive(derived, token, salt, FOR_PROOF, 0);
    sodium_bin2hex(proof, PROOF_LENGTH + 1, derived, sizeof derived);
}
