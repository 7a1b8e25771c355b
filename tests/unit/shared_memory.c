#include <criterion/criterion.h>

#include "common/base/basics.h"
#include "common/io/shared_memory.h"
#include "tests/support/process_probes.h"
#include "tests/support/scratch.h"

static struct error error;
static int descriptors_at_start;

static void count_descriptors(void) {
    descriptors_at_start = open_descriptors();
}

TestSuite(shared_memory, .init = count_descriptors, .timeout = 60);

static size_t resident_bytes(const struct block *block) {
    struct stat status;
    cr_assert_eq(fstat(block->descriptor, &status), 0);
    return (size_t)status.st_blocks * 512;
}

static struct block *new_block(size_t bytes) {
    struct block *block = shared_memory_new("test", bytes, &error);
    cr_assert_not_null(block, "%s", error.text);
    return block;
}

Test(shared_memory, is_zeroed_sealed_and_shared) {
    const size_t sizes[] = {0, 1, 4096, 2 * MIB, 67 * MIB + 1};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        size_t bytes = sizes[i];
        struct block *block = new_block(bytes);
        cr_assert(shared_memory_populate(block, &error), "%s", error.text);
        cr_assert_geq(resident_bytes(block), bytes);
        cr_assert_neq(ftruncate(block->descriptor, (off_t)bytes - 1), 0);
        cr_assert_neq(ftruncate(block->descriptor, (off_t)bytes + 1), 0);
        cr_assert(fcntl(block->descriptor, F_GETFD) & FD_CLOEXEC);

        struct block *other = shared_memory_map(dup(block->descriptor), &error);
        cr_assert_not_null(other, "%s", error.text);
        cr_assert_eq(other->bytes, bytes);
        cr_assert_eq((uintptr_t)other->data % (2 * MIB), 0);
        if (bytes) {
            cr_assert_eq(block->data[bytes - 1], 0);
            other->data[bytes - 1] = 9;
            cr_assert_eq(block->data[bytes - 1], 9);
        }
        block_drop(block);
        block_drop(other);
    }
    cr_assert_eq(open_descriptors(), descriptors_at_start);
}

Test(shared_memory, populating_keeps_what_was_written) {
    struct block *block = new_block(5 * MIB);
    block->data[0] = block->data[3 * MIB] = 1;
    cr_assert(shared_memory_populate(block, &error), "%s", error.text);
    cr_assert(block->data[0] && block->data[3 * MIB]);
    block_drop(block);
}

Test(shared_memory, pages_come_as_far_as_asked_and_go_for_everybody) {
    struct block *block = new_block(9 * MIB);
    size_t populated = 0;
    cr_assert(shared_memory_populate_to(block, &populated, 3 * MIB, &error), "%s", error.text);
    struct block *other = shared_memory_map(dup(block->descriptor), &error);
    cr_assert_eq(resident_bytes(block), 4 * MIB);
    other->data[0] = 1;
    cr_assert(shared_memory_populate_to(block, &populated, 9 * MIB, &error), "%s", error.text);
    cr_assert_geq(resident_bytes(block), 9 * MIB);
    cr_assert_eq(block->data[0], 1);
    shared_memory_vacate(block, &populated, 1);
    cr_assert(resident_bytes(other) == 2 * MIB && populated == 2 * MIB && other->data[0] == 1);
    block_drop(block);
    block_drop(other);
}

Test(shared_memory, mapping_gives_a_block_no_pages) {
    struct block *block = new_block(64 * MIB);
    block->data[0] = 1;
    size_t before = resident_bytes(block);
    block_drop(shared_memory_map(dup(block->descriptor), &error));
    block_drop(shared_memory_view(dup(block->descriptor), &error));
    cr_assert_eq(resident_bytes(block), before);
    cr_assert_leq(before, 2 * MIB);
    block_drop(block);
}

Test(shared_memory, refuses_more_than_is_free) {
    /* No memory stands behind it, so even a broken check could not exhaust the machine. */
    struct block huge = {.bytes = (size_t)1 << 50, .descriptor = -1};
    cr_assert_not(shared_memory_populate(&huge, &error));
    assert_mentions(error.text, "not enough memory: 1073741824.0 MiB more is needed, and ");
    assert_mentions(error.text, " MiB is free");
}

Test(shared_memory, reports_the_file_size_limit_without_a_signal) {
    limit_file_bytes(MIB);
    signal(SIGXFSZ, SIG_DFL);
    cr_assert_null(shared_memory_new("test", 3 * MIB, &error));
    cr_assert_str_eq(error.text,
                     "3.0 MiB of shared memory is needed, but ulimit -f allows 1.0 MiB");
}

Test(shared_memory, reports_a_lack_of_address_space) {
    cr_assert_null(shared_memory_new("test", (size_t)1 << 60, &error));
    assert_mentions(error.text, "ulimit -v");
    cr_assert_null(shared_memory_new("test", SIZE_MAX, &error));
    cr_assert_eq(open_descriptors(), descriptors_at_start);
}

Test(shared_memory, only_views_what_could_shrink) {
    int unsealed = memfd_create("test", MFD_ALLOW_SEALING);
    cr_assert_eq(write(unsealed, "abc", 3), 3);
    cr_assert_null(shared_memory_map(dup(unsealed), &error));
    assert_mentions(error.text, "not sealed");

    struct block *view = shared_memory_view(unsealed, &error);
    cr_assert_not_null(view, "%s", error.text);
    cr_assert(view->bytes == 3 && memcmp(view->data, "abc", 3) == 0);
    block_drop(view);
    cr_assert_eq(open_descriptors(), descriptors_at_start);
}

Test(shared_memory, refuses_what_is_no_file) {
    int ends[2];
    cr_assert_eq(pipe(ends), 0);
    cr_assert_null(shared_memory_map(ends[0], &error));
    cr_assert_null(shared_memory_view(ends[1], &error));
    assert_mentions(error.text, "neither shared memory nor a file");
    cr_assert_eq(open_descriptors(), descriptors_at_start);
}
