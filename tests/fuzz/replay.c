/* Runs a target on its seeds, on the files named, and on mutations that are the same every time.
 * Each input is first written to LATEST, so that one that ends the process can be named again. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/io/files.h"
#include "tests/fuzz/fuzz.h"
#include "tests/support/random.h"

#pragma weak LLVMFuzzerCustomMutator

enum { MUTANTS = 1000, MAX_CHANGES = 4, MAX_SEEDS = 256, MAX_INPUT_BYTES = 16384 };

static struct input {
    uint8_t bytes[MAX_INPUT_BYTES];
    size_t byte_count;
} seeds[MAX_SEEDS];
static size_t seed_count;
static uint64_t random_state;

static size_t draw(size_t bound) {
    return random_below(&random_state, bound);
}

void add_seed(const void *bytes, size_t byte_count) {
    assert(seed_count < MAX_SEEDS && byte_count <= MAX_INPUT_BYTES);
    memcpy(seeds[seed_count].bytes, bytes, byte_count);
    seeds[seed_count++].byte_count = byte_count;
}

static void add_file(const char *path) {
    static uint8_t bytes[MAX_INPUT_BYTES + 1];
    int descriptor = open(path, O_RDONLY);
    ssize_t byte_count = descriptor < 0 ? -1 : read(descriptor, bytes, sizeof bytes);
    if (byte_count < 0) {
        perror(path);
        exit(EXIT_BAD_INPUT);
    }
    add_seed(bytes, byte_count);
    close(descriptor);
}

size_t LLVMFuzzerMutate(uint8_t *bytes, size_t byte_count, size_t capacity) {
    if (!byte_count)
        return 0;
    size_t at = draw(byte_count), after = byte_count - at;
    size_t run = 1 + draw(MIN(after, 16));
    switch (draw(8)) {
    case 0:
        return at;
    case 1:
        memmove(bytes + at, bytes + at + run, after - run);
        return byte_count - run;
    case 2:
        run = MIN(run, capacity - byte_count);
        memmove(bytes + at + run, bytes + at, after);
        return byte_count + run;
    case 3:
        memmove(bytes + at, bytes + draw(byte_count - run + 1), run);
        return byte_count;
    case 4:
        bytes[at] = draw(UINT8_MAX + 1);
        return byte_count;
    default:
        bytes[at] ^= 1 << draw(8);
        return byte_count;
    }
}

static void mutate(struct input *input) {
    input->byte_count = LLVMFuzzerCustomMutator
                            ? LLVMFuzzerCustomMutator(input->bytes, input->byte_count,
                                                      MAX_INPUT_BYTES, random_next(&random_state))
                            : LLVMFuzzerMutate(input->bytes, input->byte_count, MAX_INPUT_BYTES);
}

static void run(const struct input *input, int latest) {
    assert(file_write_at(latest, input->bytes, input->byte_count, 0) &&
           ftruncate(latest, input->byte_count) == 0);
    /* Of just its size, so that ASan sees a read past its end. */
    uint8_t *copy = memcpy(allocate(input->byte_count, 1), input->bytes, input->byte_count);
    LLVMFuzzerTestOneInput(copy, input->byte_count);
    free(copy);
}

int main(int argc, char **argv) {
    if (argc < 2) {
        fprintf(stderr, "usage: %s LATEST [INPUT]...\n", argv[0]);
        return EXIT_BAD_INPUT;
    }
    make_seeds();
    for (int i = 2; i < argc; i++)
        add_file(argv[i]);
    int latest = open(argv[1], O_WRONLY | O_CREAT, PRIVATE_FILE_MODE);
    if (latest < 0) {
        perror(argv[1]);
        return EXIT_BAD_INPUT;
    }

    for (size_t i = 0; i < seed_count; i++)
        run(&seeds[i], latest);
    assert(seed_count);
    for (size_t i = 0; i < MUTANTS; i++) {
        struct input mutant = seeds[draw(seed_count)];
        for (size_t changes = 1 + draw(MAX_CHANGES); changes; changes--)
            mutate(&mutant);
        run(&mutant, latest);
    }
    printf("%s: %zu seeds and %d mutants passed\n", argv[0], seed_count, MUTANTS);
    return EXIT_OK;
}
