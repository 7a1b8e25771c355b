/* Large memory in huge pages. */
#ifndef REKNIT_TRAINER_PAGES_H
#define REKNIT_TRAINER_PAGES_H

#include <stdint.h>
#include <sys/mman.h>

/* Comes before the memory is first written. Small pages take longer to get than to fill. They also
 * hide a death: the kernel closes a process's sockets only once it has freed them all. */
static inline void prefer_huge_pages(void *memory, size_t bytes) {
    const size_t huge_bytes = 2 << 20, before = -(uintptr_t)memory % huge_bytes;
    if (bytes >= before + huge_bytes)
        madvise((char *)memory + before, (bytes - before) / huge_bytes * huge_bytes, MADV_HUGEPAGE);
}

#endif
