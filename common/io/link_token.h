/* A listener's token, which only ever travels over links that the job's secret protects.
 *
 * For each connection a dialer draws a salt, and shows it with a proof that only a holder of the
 * token can make. A listener takes a salt once. So a connection that was recorded cannot be played
 * again, and no two connections share the keys that are derived here. All three are text. */
#ifndef REKNIT_IO_LINK_TOKEN_H
#define REKNIT_IO_LINK_TOKEN_H

#include <stdbool.h>
#include <stdint.h>

enum { SALT_LENGTH = 32, PROOF_LENGTH = 32, TOKEN_LENGTH = 41, DERIVED_BYTES = 16 };

enum token_use { FOR_PROOF, FOR_DIALER_KEY, FOR_LISTENER_KEY };

void token_draw(char token[TOKEN_LENGTH + 1], bool is_sealed);
/* The listener decides, and its token says so. */
bool token_is_sealed(const char *token);
void token_draw_salt(char salt[SALT_LENGTH + 1]);
void token_prove(char proof[PROOF_LENGTH + 1], const char *token, const char *salt);
void token_derive(uint8_t derived[DERIVED_BYTES], const char *token, const char *salt,
                  enum token_use use, uint64_t number);

#endif
