/* Writes a target's seeds to the folder that FUZZ_CORPUS names, before libFuzzer reads it. */
#include <stdio.h>
#include <stdlib.h>

#include "common/io/files.h"
#include "tests/fuzz/fuzz.h"

#define ENV_CORPUS "FUZZ_CORPUS"

void add_seed(const void *bytes, size_t byte_count) {
    static unsigned count;
    char name[NAME_BYTES];
    snprintf(name, sizeof name, "seed-%u", count++);
    char *path = file_path(getenv(ENV_CORPUS), name);
    assert(file_replace(path, bytes, byte_count, &(struct error){""}));
    free(path);
}

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerInitialize(int *argc, char ***argv) {
    (void)argc, (void)argv;
    if (getenv(ENV_CORPUS))
        make_seeds();
    return 0;
}
