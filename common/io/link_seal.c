#include "common/io/link_seal.h"

#include <endian.h>
#include <openssl/crypto.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/basics.h"
#include "common/io/link_token.h"
#include "common/io/log.h"

enum { NONCE_BYTES = 12 };

struct direction {
    EVP_CIPHER_CTX *cipher;
    enum token_use use;
    uint64_t frames;
};

struct seal {
    char token[TOKEN_LENGTH + 1], salt[SALT_LENGTH + 1];
    struct direction out, in;
    bool is_broken;
};

/* For calls that fail only when there is no memory left, or no such cipher. */
static void require(bool succeeded) {
    if (!succeeded) {
        log_line("cannot encrypt with OpenSSL: %s", ERR_error_string(ERR_get_error(), NULL));
        abort();
    }
}

static struct direction direction_new(enum token_use use, bool encrypts) {
    EVP_CIPHER_CTX *cipher = EVP_CIPHER_CTX_new();
    require(cipher && EVP_CipherInit_ex2(cipher, EVP_aes_128_ocb(), NULL, NULL, encrypts, NULL));
    return (struct direction){.cipher = cipher, .use = use};
}

struct seal *seal_new(const char *token, const char *salt, bool is_dialer) {
    if (!token_is_sealed(token))
        return NULL;
    /* The cipher is part of the protocol, so a machine's own choice of ciphers has no say. */
    require(OPENSSL_init_crypto(OPENSSL_INIT_NO_LOAD_CONFIG, NULL));
    struct seal *seal = allocate(1, sizeof *seal);
    SET_TEXT(seal->token, token);
    SET_TEXT(seal->salt, salt);
    seal->out = direction_new(is_dialer ? FOR_DIALER_KEY : FOR_LISTENER_KEY, true);
    seal->in = direction_new(is_dialer ? FOR_LISTENER_KEY : FOR_DIALER_KEY, false);
    return seal;
}

void seal_free(struct seal *seal) {
    if (!seal)
        return;
    EVP_CIPHER_CTX_free(seal->out.cipher);
    EVP_CIPHER_CTX_free(seal->in.cipher);
    OPENSSL_cleanse(seal, sizeof *seal);
    free(seal);
}

static void begin_frame(const struct seal *seal, struct direction *direction, bool more) {
    uint8_t key[DERIVED_BYTES], nonce[NONCE_BYTES] = {[sizeof(uint64_t)] = more};
    bool needs_key = direction->frames % FRAMES_PER_KEY == 0;
    if (needs_key)
        token_derive(key, seal->token, seal->salt, direction->use, direction->frames);
    memcpy(nonce, &(uint64_t){htole64(direction->frames++)}, sizeof(uint64_t));
    require(EVP_CipherInit_ex2(direction->cipher, NULL, needs_key ? key : NULL, nonce, -1, NULL));
    OPENSSL_cleanse(key, sizeof key);
}

static bool transform(EVP_CIPHER_CTX *cipher, uint8_t *to, const uint8_t *from, size_t bytes) {
    int written = 0, last = 0;
    return (!bytes || EVP_CipherUpdate(cipher, to, &written, from, (int)bytes)) &&
           EVP_CipherFinal_ex(cipher, to + written, &last);
}

void seal_frame(struct seal *seal, void *sealed, const void *data, size_t bytes, bool more) {
    EVP_CIPHER_CTX *cipher = seal->out.cipher;
    begin_frame(seal, &seal->out, more);
    require(transform(cipher, sealed, data, bytes) &&
            EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_GET_TAG, SEAL_BYTES, (char *)sealed + bytes));
}

bool seal_open_frame(struct seal *seal, void *sealed, size_t sealed_bytes, bool more) {
    EVP_CIPHER_CTX *cipher = seal->in.cipher;
    seal->is_broken |= sealed_bytes < SEAL_BYTES;
    if (seal->is_broken)
        return false;
    size_t bytes = sealed_bytes - SEAL_BYTES;
    begin_frame(seal, &seal->in, more);
    require(EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_SET_TAG, SEAL_BYTES, (char *)sealed + bytes));
    seal->is_broken = !transform(cipher, sealed, sealed, bytes);
    return !seal->is_broken;
}

bool seal_is_broken(const struct seal *seal) {
    return seal && seal->is_broken;
}
