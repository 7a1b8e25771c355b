#include "services/trainer/idx.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>
#include <zlib.h>

#include "services/trainer/pages.h"

enum {
    TYPE_UNSIGNED_BYTE = 0x08,
    MAX_IDX_DIMENSIONS = 4,
    MAX_ITEM_BYTES = 1 << 24,
    MAX_FILE_GIB = 64,
    READ_BYTES = 1 << 20,
    FIRST_ROOM_BYTES = 64 << 20,
};

struct reader {
    gzFile file;
    const char *name;
    struct problem *problem;
};

static bool explain_short_read(const struct reader *reader) {
    const char *system_cause = strerror(errno);
    int code;
    gzerror(reader->file, &code);
    switch (code) {
    case Z_ERRNO:
        return reject(reader->problem, "cannot read %s: %s", reader->name, system_cause);
    case Z_MEM_ERROR:
        return give_up(reader->problem, "too little memory to read %s", reader->name);
    case Z_DATA_ERROR:
        return reject(reader->problem, "%s is corrupt: its gzip data is damaged", reader->name);
    default:
        return reject(reader->problem, "%s is truncated", reader->name);
    }
}

static bool read_exactly(const struct reader *reader, void *into, size_t bytes) {
    return gzread(reader->file, into, bytes) == (int)bytes || explain_short_read(reader);
}

static void add_item_dimension(struct idx *idx, uint32_t size) {
    if (size == 1)
        return;
    size_t length = idx->item_bytes > 1 ? strlen(idx->item_shape) : 0;
    snprintf(idx->item_shape + length, sizeof idx->item_shape - length, "%s%u", length ? "x" : "",
             size);
    idx->item_bytes *= size;
}

static bool read_header(const struct reader *reader, struct idx *idx) {
    uint8_t magic[4];
    if (!read_exactly(reader, magic, sizeof magic))
        return false;
    unsigned dimensions = magic[3];
    if (magic[0] || magic[1] || magic[2] != TYPE_UNSIGNED_BYTE || dimensions == 0 ||
        dimensions > MAX_IDX_DIMENSIONS)
        return reject(reader->problem,
                      "%s is not an IDX file of unsigned bytes in 1 to %d dimensions", reader->name,
                      MAX_IDX_DIMENSIONS);

    *idx = (struct idx){.item_bytes = 1, .item_shape = "1"};
    for (unsigned i = 0; i < dimensions; i++) {
        uint32_t big_endian;
        if (!read_exactly(reader, &big_endian, sizeof big_endian))
            return false;
        if (i == 0)
            idx->items = be32toh(big_endian);
        else
            add_item_dimension(idx, be32toh(big_endian));
        if (idx->item_bytes > MAX_ITEM_BYTES)
            return reject(reader->problem, "%s declares items over the limit of %d bytes each",
                          reader->name, MAX_ITEM_BYTES);
    }
    size_t bytes = idx->items * idx->item_bytes;
    if (bytes == 0)
        return reject(reader->problem, "%s holds no data", reader->name);
    if (bytes > (size_t)MAX_FILE_GIB << 30)
        return reject(reader->problem, "%s declares %zu bytes, over the limit of %d GiB",
                      reader->name, bytes, MAX_FILE_GIB);
    return true;
}

static bool read_items(const struct reader *reader, struct idx *idx) {
    size_t total = idx->items * idx->item_bytes, room = 0;
    for (size_t done = 0; done < total; done += READ_BYTES) {
        if (done == room) {
            room = MIN(total, MAX(2 * room, FIRST_ROOM_BYTES));
            uint8_t *grown = realloc(idx->bytes, room);
            if (!grown)
                return give_up(reader->problem, "too little memory for the %zu bytes of %s", total,
                               reader->name);
            idx->bytes = grown;
            if (room == total) /* any earlier, and realloc would have to copy */
                prefer_huge_pages(grown + done, room - done);
        }
        if (!read_exactly(reader, idx->bytes + done, MIN(total - done, READ_BYTES)))
            return false;
    }
    return true;
}

/* zlib verifies a gzip file's checksum and length only when asked to read past the last byte. */
static bool read_end(const struct reader *reader) {
    if (gzgetc(reader->file) >= 0)
        return reject(reader->problem, "%s is corrupt: it holds more than its header declares",
                      reader->name);
    int code;
    gzerror(reader->file, &code);
    return code == Z_OK || explain_short_read(reader);
}

bool idx_read(struct idx *idx, int fd, const char *name, struct problem *problem) {
    *idx = (struct idx){0};
    struct reader reader = {gzdopen(fd, "rb"), name, problem};
    if (!reader.file) {
        close(fd);
        return give_up(problem, "too little memory to read %s", name);
    }
    bool whole = read_header(&reader, idx) && read_items(&reader, idx) && read_end(&reader);
    gzclose(reader.file);
    if (!whole) {
        free(idx->bytes);
        *idx = (struct idx){0};
    }
    return whole;
}
