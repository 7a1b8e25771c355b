#include "common/io/secret.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/io/files.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

enum { MIN_TEXT_BYTES = 16, MAX_FILE_BYTES = 16384, NEW_SECRET_BYTES = 32 };

static bool start_sodium(struct error *error) {
    return sodium_init() >= 0 || fail(error, "cannot start libsodium");
}

static bool hash_text(struct secret *secret, const uint8_t *text, size_t bytes, const char *path,
                      struct error *error) {
    if (bytes > MAX_FILE_BYTES)
        return fail(error, "the secret in %s is longer than %d bytes", path, MAX_FILE_BYTES);
    const uint8_t *end = text + bytes;
    const size_t mark_bytes = strlen(BYTE_ORDER_MARK);
    if (bytes >= mark_bytes && memcmp(text, BYTE_ORDER_MARK, mark_bytes) == 0)
        text += mark_bytes;
    while (text < end && isspace(text[0]))
        text++;
    while (text < end && isspace(end[-1]))
        end--;
    if (end - text < MIN_TEXT_BYTES)
        return fail(error, "the secret in %s is too short: it needs %d characters or more", path,
                    MIN_TEXT_BYTES);
    crypto_generichash(secret->bytes, sizeof secret->bytes, text, (size_t)(end - text), NULL, 0);
    return true;
}

bool secret_read(struct secret *secret, const char *path, struct error *error) {
    if (!start_sodium(error))
        return false;
    FILE *file = fopen(path, "rbe");
    if (!file)
        return fail_errno(error, "cannot read the secret in %s", path);
    setvbuf(file, NULL, _IONBF, 0); /* so that no copy stays in the heap */
    uint8_t text[MAX_FILE_BYTES + 1];
    size_t bytes = fread(text, 1, sizeof text, file);
    bool hashed = ferror(file) ? fail_errno(error, "cannot read the secret in %s", path)
                               : hash_text(secret, text, bytes, path, error);
    sodium_memzero(text, sizeof text);
    fclose(file);
    return hashed;
}

static bool write_random_text(int descriptor) {
    uint8_t bytes[NEW_SECRET_BYTES];
    char text[2 * sizeof bytes + 1];
    randombytes_buf(bytes, sizeof bytes);
    sodium_bin2hex(text, sizeof text, bytes, sizeof bytes);
    text[sizeof text - 1] = '\n';
    errno = ENOSPC; /* what a short write means */
    bool written = write(descriptor, text, sizeof text) == sizeof text && fsync(descriptor) == 0;
    sodium_memzero(bytes, sizeof bytes);
    sodium_memzero(text, sizeof text);
    return written;
}

bool secret_create(const char *path, struct error *error) {
    if (!start_sodium(error))
        return false;
    int descriptor = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, PRIVATE_FILE_MODE);
    if (descriptor < 0)
        return errno == EEXIST || fail_errno(error, "cannot create %s", path);
    bool written = write_random_text(descriptor) || fail_errno(error, "cannot write %s", path);
    close(descriptor);
    if (!written)
        unlink(path);
    return written;
}
