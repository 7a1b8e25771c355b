/* Keeps Criterion's runner from deadlocking under AddressSanitizer.
 *
 * The runner has several threads, and the child that it forks for a test calls malloc before
 * execve. ASan before gcc 14 has no fork handlers, so the child waits forever if another thread
 * held an allocator lock at the fork. This gives that child, and no other process, memory from
 * mmap. */
#ifdef __SANITIZE_ADDRESS__
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/mman.h>

void *__interceptor_malloc(size_t bytes);

static bool is_runner_child;

static void mark_runner_child(void) {
    is_runner_child = true;
}

/* BXFI_MAP marks a process that executes a test. */
__attribute__((constructor)) static void register_fork_handler(void) {
    if (!getenv("BXFI_MAP"))
        pthread_atfork(NULL, NULL, mark_runner_child);
}

/* Not instrumented, because it may be called before ASan has mapped its shadow memory. */
__attribute__((visibility("default"), no_sanitize("address", "undefined"))) void *
malloc(size_t bytes) {
    if (!is_runner_child)
        return __interceptor_malloc(bytes);
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return memory == MAP_FAILED ? NULL : memory;
}
#endif
