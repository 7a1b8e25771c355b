/* What the library would ask of the operating system. Being defined here keeps the real ones out.
 */
#include <string.h>

#include "common/io/clock.h"
#include "common/io/shared_memory.h"
#include "common/model/occasion.h"
#include "services/worker/sigterm.h"
#include "tests/sim/sim.h"

const size_t meeting_part_bytes = 64;

uint64_t clock_ms(void) {
    return now_ms();
}

uint64_t clock_ns(void) {
    return world.now_us * 1000;
}

double clock_unix_seconds(void) {
    return (double)world.now_us / 1e6;
}

uint64_t random_id(void) {
    return world.running->id;
}

struct block *shared_memory_new(const char *name, size_t bytes, struct error *error) {
    (void)name, (void)error;
    struct block *block = block_new(bytes);
    memset(block->data, 0, bytes);
    return block;
}

bool shared_memory_populate(struct block *block, struct error *error) {
    (void)block, (void)error;
    return true;
}

bool shared_memory_populate_to(struct block *block, size_t *populated, size_t bytes,
                               struct error *error) {
    *populated = bytes;
    return shared_memory_populate(block, error);
}

bool shared_memory_fits(const struct block *block, size_t end, struct error *error) {
    (void)block, (void)end, (void)error;
    return true;
}

void shared_memory_vacate(struct block *block, size_t *populated, size_t kept_bytes) {
    memset(block->data + kept_bytes, 0, block->bytes - kept_bytes);
    *populated = kept_bytes;
}

struct block *shared_memory_reserve(const char *name, size_t bytes, struct error *error) {
    return shared_memory_new(name, bytes, error);
}

struct block *shared_memory_map(int descriptor, struct error *error) {
    (void)descriptor, (void)error;
    violation("the simulator has no descriptors");
}

/* Every process parses the same few texts, which would take most of a seed's time. The linker sends
 * those calls here. */
bool __real_settings_parse(struct settings *settings, const char *text, struct error *error);
bool __wrap_settings_parse(struct settings *settings, const char *text, struct error *error);
bool __wrap_settings_parse(struct settings *settings, const char *text, struct error *error) {
    static struct settings last;
    static char last_text[8192];
    if (strcmp(text, last_text) != 0) {
        if (!__real_settings_parse(&last, text, error))
            violation("%s", error->text);
        SET_TEXT(last_text, text);
    }
    *settings = last;
    return true;
}

void sigterm_install_handler(reknit *job) {
    (void)job;
}

void sigterm_remove_handler(const reknit *job) {
    (void)job;
}
