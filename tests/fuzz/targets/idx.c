/* An IDX file, plain or gzipped. */
#include "services/trainer/idx.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zlib.h>

#include "tests/fuzz/fuzz.h"

static bool reads(const uint8_t *bytes, size_t byte_count) {
    struct idx idx;
    struct problem problem;
    if (!idx_read(&idx, file_holding(bytes, byte_count), "data", &problem)) {
        assert(!idx.bytes && problem.bad_input);
        assert_one_line(problem.text);
        return false;
    }
    size_t data_bytes = idx.items * idx.item_bytes;
    bool is_plain = bytes[0] == 0;
    assert(data_bytes);
    assert(!is_plain || (data_bytes < byte_count &&
                         !memcmp(idx.bytes, bytes + byte_count - data_bytes, data_bytes)));
    free(idx.bytes);
    return true;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t byte_count) {
    reads(bytes, byte_count);
    return 0;
}

static void add_plain_and_gzipped(const uint8_t *plain, size_t plain_bytes) {
    int file = file_holding("", 0);
    gzFile writer = gzdopen(dup(file), "wb");
    assert(gzwrite(writer, plain, plain_bytes) > 0 && gzclose(writer) == Z_OK);
    uint8_t gzipped[KIB];
    ssize_t gzipped_bytes = pread(file, gzipped, sizeof gzipped, 0);
    close(file);

    assert(reads(plain, plain_bytes) && reads(gzipped, gzipped_bytes));
    add_seed(plain, plain_bytes);
    add_seed(gzipped, gzipped_bytes);
}

void make_seeds(void) {
    const uint8_t labels[] = {0, 0, 8, 1, 0, 0, 0, 3, 7, 8, 9};
    const uint8_t images[] = {0, 0, 8, 3, 0, 0, 0, 2, 0, 0, 0, 1, 0, 0, 0, 2, 6, 7, 8, 9};
    add_plain_and_gzipped(labels, sizeof labels);
    add_plain_and_gzipped(images, sizeof images);
}
