/* A history.jsonl. If membership takes it, a commit that it then appends can be read back. */
#include "services/membership/history.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/io/files.h"
#include "common/io/history_tail.h"
#include "tests/fuzz/fuzz.h"

static char directory[] = P_tmpdir "/reknit-fuzz-XXXXXX";

static void remove_directory(void) {
    tree_remove(directory, &(struct error){0});
}

static int open_history_file(void) {
    assert(mkdtemp(directory) && atexit(remove_directory) == 0);
    char *path = file_path(directory, HISTORY_FILE);
    int descriptor = open(path, O_RDWR | O_CREAT, PRIVATE_FILE_MODE);
    free(path);
    return descriptor;
}

static void check_next_commit(struct history *history, int file) {
    const struct stamp next = {generation_make(5, 7), 100};
    history_has_commit(history, next);
    history_commit(history, next, NULL, 0);
    assert(history_has_commit(history, next));
    struct stamp position;
    uint64_t number = 0;
    assert(history_tail_read(directory, file, &position, &number, &(struct error){0}));
    assert(stamp_equal(position, next) && number == generation_number(next.generation));
}

/* Returns the step at which the job stands. */
static uint64_t open_and_go_on(const void *bytes, size_t byte_count) {
    static int file = -1;
    if (file < 0)
        file = open_history_file();
    assert(file_write_at(file, bytes, byte_count, 0) && ftruncate(file, byte_count) == 0);
    uint64_t step = 0, number = 0;
    assert(history_tail(directory, &step, &number));

    struct error error;
    struct history *history = history_open(directory, &error);
    if (history) {
        assert(history_position(history).step == step);
        check_next_commit(history, file);
    } else {
        assert_one_line(error.text);
    }
    history_close(history);
    return step;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t byte_count) {
    open_and_go_on(bytes, byte_count);
    return 0;
}

void make_seeds(void) {
    const char *text =
        "{\"event\":\"history\",\"time\":1.5,\"format\":1}\n"
        "{\"event\":\"commit\",\"step\":9,\"generation\":2,\"tag\":7,\"metrics\":{\"loss\":null}}\n"
        "{\"event\":\"swap\",\"generation\":3,\"reason\":\"worker-0-1 has died\"}\n"
        "{\"event\":\"resume\",\"step\":4,\"generation\":1,\"tag\":7,\"steps_lost\":5}\n"
        "{\"event\":\"commit\",\"step\":5,\"gener";
    assert(open_and_go_on(text, strlen(text)) == 4);
    add_seed(text, strlen(text));
}
