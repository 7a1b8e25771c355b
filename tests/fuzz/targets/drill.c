/* A drill file. What is accepted survives a dump and another load. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/settings/document.h"
#include "services/drill/scenario.h"
#include "tests/fuzz/fuzz.h"

/* Such a drill could name any file of this machine, a terminal among them. */
static bool names_its_job(const char *text, size_t bytes) {
    struct document document;
    const yaml_node_t *job = document_load(&document, text, bytes, &(struct error){0})
                                 ? document_find(&document, "job")
                                 : NULL;
    bool is_name = job && job->type == YAML_SCALAR_NODE && !node_is_null(job);
    document_free(&document);
    return is_name;
}

/* NULL if it is refused. */
static char *load_and_dump(const char *text, size_t bytes) {
    static struct scenario scenario;
    int file = file_holding(text, bytes);
    char path[NAME_BYTES];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    struct error error;
    bool accepted = scenario_load(&scenario, path, NULL, 0, &error);
    close(file);
    if (!accepted)
        assert_one_line(error.text);
    return accepted ? scenario_dump(&scenario) : NULL;
}

static bool loads(const char *text, size_t bytes) {
    char *dump = names_its_job(text, bytes) ? NULL : load_and_dump(text, bytes);
    if (!dump)
        return false;
    char *again = load_and_dump(dump, strlen(dump));
    assert(again && strcmp(dump, again) == 0);
    free(dump);
    free(again);
    return true;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t byte_count) {
    loads((const char *)bytes, byte_count);
    return 0;
}

void make_seeds(void) {
    static const char *const seeds[] = {
        "name: \"caf\xc3\xa9 \\x7f\\N\"\npace: 5ms\ndeadline: 1.5m\nfaults: []\n",
        "x-kill: &kill {do: kill, target: worker-0-1}\n"
        "faults:\n"
        "  - {<<: *kill, at: {step: 20, phase: reduce, bucket: 1}}\n"
        "  - {at: {during: 1}, do: crash_loop, target: joiner, lives: 2}\n"
        "  - {at: {every: 1s}, times: 3, do: freeze, target: reducer-0, for: 250ms}\n"
        "  - {at: {time: 2s}, do: reload, set: workers.count=3}\n",
        "job: {hosts: 2, steps: 50}\n"
        "faults:\n"
        "  - {at: {every: 10}, do: delay, target: host, peer: host-1, direction: in,\n"
        "     by: 5ms, for: 1s}\n"
        "expect: {recovery: 500ms, steps_lost: 0, goodput: 0.9, at_least: {accuracy: 0.5}}\n",
        "random: {seed: 1, budget: 10m, rounds: 4}\nexpect: {stop: diverged}\n",
    };
    for (size_t i = 0; i < COUNT_OF(seeds); i++) {
        assert(loads(seeds[i], strlen(seeds[i])));
        add_seed(seeds[i], strlen(seeds[i]));
    }
}
