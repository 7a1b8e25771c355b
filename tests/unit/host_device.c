#include <criterion/criterion.h>
#include <sys/stat.h>

#include "common/device/device.h"
#include "tests/support/fold_cases.h"
#include "tests/support/process_probes.h"

static struct error error;
static struct device *device;
static struct queue *queue;

static void open_device(void) {
    device = device_open_host(3);
    queue = device->ops->queue_new(device, &error);
}

static void close_device(void) {
    queue->ops->free(queue);
    device->ops->close(device);
}

TestSuite(host_device, .init = open_device, .fini = close_device, .timeout = 60);

static nlink_t thread_count(void) {
    struct stat status;
    cr_assert_eq(stat("/proc/self/task", &status), 0);
    return status.st_nlink - 2;
}

static void fold_on_queue(const void *unused, const struct fold_task *task) {
    (void)unused;
    queue->ops->fold(queue, task);
    cr_assert(queue->ops->wait(queue, &error));
}

Test(host_device, small_folds_start_no_thread) {
    nlink_t before = thread_count();
    for (uint64_t seed = 0; seed < 100; seed++)
        cr_assert(fold_case_passes(fold_case_random(seed, 300), fold_on_queue, NULL));
    cr_assert_eq(thread_count(), before);
}

Test(host_device, large_folds_are_shared_and_equal_the_reference) {
    nlink_t before = thread_count();
    for (uint64_t seed = 0; seed < 12; seed++)
        cr_assert(fold_case_passes(fold_case_random(seed, 150000), fold_on_queue, NULL));
    cr_assert_eq(thread_count(), before + 2);
}

Test(host_device, copies_exactly_the_bytes_asked_for) {
    const size_t sizes[] = {0, 1, 4097, 3 * MIB + 5};
    char *from = allocate(4, MIB);
    for (size_t i = 0; i < 4 * MIB; i++)
        from[i] = (char)(1 + i % 101);
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        char *to = allocate(sizes[i] + 2, 1);
        queue->ops->copy(queue, to + 1, from + 3, sizes[i]);
        cr_assert(queue->ops->idle(queue));
        cr_assert_eq(memcmp(to + 1, from + 3, sizes[i]), 0);
        cr_assert(!to[0] && !to[sizes[i] + 1]);
        free(to);
    }
    free(from);
}

Test(host_device, imports_a_block_only_at_its_size) {
    int descriptors = open_descriptors();
    struct block *block = device->ops->allocate(device, 5000, false, &error);
    cr_assert_not_null(block, "%s", error.text);
    cr_assert_null(device->ops->import(device, dup(block->descriptor), 5001, &error));
    cr_assert_str_eq(error.text, "the shared memory has 5000 bytes, not 5001");

    struct block *imported = device->ops->import(device, dup(block->descriptor), 5000, &error);
    cr_assert_not_null(imported, "%s", error.text);
    block->data[4999] = 7;
    block_drop(block);
    cr_assert_eq(imported->data[4999], 7);
    block_drop(imported);
    cr_assert_eq(open_descriptors(), descriptors);
}

static void set_flag(void *flag, bool succeeded) {
    *(bool *)flag = succeeded;
}

Test(host_device, notifies_at_once_and_has_no_collectives) {
    bool notified = false;
    queue->ops->notify(queue, set_flag, &notified);
    cr_assert(notified);
    cr_assert_null(device->ops->collectives(device, &error));
    cr_assert_not_null(strstr(error.text, "host memory"));
}
