#include "common/io/shared_memory.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/basics.h"
#include "common/io/resources.h"

/* The kernel that runs this may be newer than the headers that built it. */
#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#define MADV_POPULATE_WRITE 23
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

#define HUGE_PAGE_BYTES (2 * MIB)
/* Workers that start together each find enough memory at first, so they look again this often. */
#define POPULATE_STEP_BYTES (64 * MIB)

static double in_mib(uint64_t bytes) {
    return (double)bytes / MIB;
}

/* An empty block still has an address. */
static size_t mapped_bytes(size_t bytes) {
    return round_up(MAX(bytes, 1), (size_t)getpagesize());
}

static void destroy(struct block *block) {
    munmap(block->data, mapped_bytes(block->bytes));
    close(block->descriptor);
    free(block);
}

/* A huge page can be mapped whole only at a multiple of its size. NULL, with errno, on failure. */
static char *map_aligned(int descriptor, size_t bytes, int protection) {
    size_t room_bytes = bytes + HUGE_PAGE_BYTES;
    char *room = mmap(NULL, room_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED)
        return NULL;
    size_t before = -(uintptr_t)room % HUGE_PAGE_BYTES;
    char *data = mmap(room + before, bytes, protection, MAP_SHARED | MAP_FIXED, descriptor, 0);
    if (data == MAP_FAILED) {
        munmap(room, room_bytes);
        return NULL;
    }
    if (before)
        munmap(room, before);
    munmap(data + bytes, HUGE_PAGE_BYTES - before);
    return data;
}

static struct block *give_up(int descriptor) {
    close(descriptor);
    return NULL;
}

static size_t missing_bytes(const struct block *block) {
    struct stat status;
    size_t present = fstat(block->descriptor, &status) == 0 ? (size_t)status.st_blocks * 512 : 0;
    return block->bytes - MIN(present, block->bytes);
}

static struct block *map_whole(int descriptor, int protection, struct error *error) {
    struct stat status;
    if (fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode)) {
        error_set(error, "cannot map what is neither shared memory nor a file");
        return give_up(descriptor);
    }
    size_t bytes = (size_t)status.st_size;
    char *data = map_aligned(descriptor, mapped_bytes(bytes), protection);
    if (!data) {
        error_set_errno(error, "cannot map %.1f MiB%s", in_mib(bytes),
                        errno == ENOMEM ? " into the address space (see ulimit -v)" : "");
        return give_up(descriptor);
    }
    struct block *block = allocate(1, sizeof *block);
    *block = (struct block){
        .data = data, .bytes = bytes, .descriptor = descriptor, .holders = 1, .destroy = destroy};
    return block;
}

struct block *shared_memory_new(const char *name, size_t bytes, struct error *error) {
    /* To the kernel a memfd is a file, and growing one past this limit raises SIGXFSZ. */
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur) {
        error_set(error, "%.1f MiB of shared memory is needed, but ulimit -f allows %.1f MiB",
                  in_mib(bytes), in_mib(limit.rlim_cur));
        return NULL;
    }
    int descriptor = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (descriptor < 0) {
        error_set_errno(error, "cannot create shared memory");
        return NULL;
    }
    if (ftruncate(descriptor, (off_t)bytes) != 0 ||
        fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
        error_set_errno(error, "cannot create %.1f MiB of shared memory", in_mib(bytes));
        return give_up(descriptor);
    }
    return map_whole(descriptor, PROT_READ | PROT_WRITE, error);
}

/* Huge pages are quicker to get, to map, to fold and to free when their owner dies. Most systems
 * give shared memory none unless told to collapse a range, which must hold a page to start from.
 * This is only advice: a kernel that is too old, or too fragmented, gives small pages. */
static void ask_for_pages(char *data, size_t bytes) {
    size_t huge_bytes = bytes - bytes % HUGE_PAGE_BYTES;
    for (size_t offset = 0; offset < huge_bytes; offset += HUGE_PAGE_BYTES)
        madvise(data + offset, 1, MADV_POPULATE_WRITE);
    madvise(data, huge_bytes, MADV_COLLAPSE);
    madvise(data, bytes, MADV_POPULATE_WRITE);
}

/* Asking for more than there is would not fail: it would wake the out-of-memory killer. */
bool shared_memory_fits(const struct block *block, size_t end, struct error *error) {
    size_t missing = missing_bytes(block);
    missing -= MIN(missing, block->bytes - end);
    uint64_t free_bytes = resources_free_bytes("");
    return missing <= free_bytes ||
           fail(error, "not enough memory: %.1f MiB more is needed, and %.1f MiB is free",
                in_mib(missing), in_mib(free_bytes));
}

static bool populate_towards(struct block *block, size_t *populated, size_t end,
                             struct error *error) {
    if (!shared_memory_fits(block, end, error))
        return false;
    size_t offset = *populated, bytes = MIN(POPULATE_STEP_BYTES, end - offset);
    ask_for_pages(block->data + offset, bytes);
    if (TEMP_FAILURE_RETRY(fallocate(block->descriptor, 0, (off_t)offset, (off_t)bytes)) != 0)
        return fail_errno(error, "cannot get %.1f MiB of memory", in_mib(block->bytes));
    *populated += bytes;
    return true;
}

bool shared_memory_populate_more(struct block *block, size_t *populated, struct error *error) {
    return populate_towards(block, populated, block->bytes, error);
}

bool shared_memory_populate_to(struct block *block, size_t *populated, size_t bytes,
                               struct error *error) {
    size_t end = MIN(round_up(bytes, HUGE_PAGE_BYTES), block->bytes);
    while (*populated < end)
        if (!populate_towards(block, populated, end, error))
            return false;
    return true;
}

bool shared_memory_populate(struct block *block, struct error *error) {
    return shared_memory_populate_to(block, &(size_t){0}, block->bytes, error);
}

void shared_memory_vacate(struct block *block, size_t *populated, size_t kept_bytes) {
    size_t start = round_up(kept_bytes, HUGE_PAGE_BYTES);
    if (start < block->bytes)
        madvise(block->data + start, mapped_bytes(block->bytes) - start, MADV_REMOVE);
    *populated = MIN(*populated, start);
}

struct block *shared_memory_reserve(const char *name, size_t bytes, struct error *error) {
    struct block *block = shared_memory_new(name, bytes, error);
    if (block && shared_memory_populate(block, error))
        return block;
    block_drop(block);
    return NULL;
}

struct block *shared_memory_map(int descriptor, struct error *error) {
    int seals = fcntl(descriptor, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK)) {
        error_set(error, "the shared memory is not sealed against shrinking");
        return give_up(descriptor);
    }
    struct block *block = map_whole(descriptor, PROT_READ | PROT_WRITE, error);
    /* Far cheaper than a fault for each page later. It would fill holes, so only up to one. */
    off_t hole = block ? lseek(descriptor, 0, SEEK_HOLE) : 0;
    if (hole > 0)
        madvise(block->data, (size_t)hole, MADV_POPULATE_READ);
    return block;
}

struct block *shared_memory_view(int descriptor, struct error *error) {
    return map_whole(descriptor, PROT_READ, error);
}
