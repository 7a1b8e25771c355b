/* A job file, and after each zero byte an override or, if it starts so, a REKNIT_ variable. A file
 * that starts with a UTF-16 mark is all file. What is accepted survives a dump and a parse. */
#include <stdlib.h>
#include <string.h>

#include "common/settings/settings.h"
#include "tests/fuzz/fuzz.h"

enum { MAX_EXTRAS = 8 };

static void check_round_trip(const struct settings *settings) {
    static struct settings parsed;
    struct error error;
    char *text = settings_dump(settings);
    assert(settings_parse(&parsed, text, &error));
    assert(settings_agree(settings, &parsed, SCOPE_FIXED | SCOPE_LIVE | SCOPE_HOST, &error));
    char *again = settings_dump(&parsed);
    assert(strcmp(text, again) == 0);
    free(text);
    free(again);
}

static bool resolves(const uint8_t *bytes, size_t byte_count) {
    char *text = memcpy(allocate(byte_count + 1, 1), bytes, byte_count);
    bool is_wide = byte_count && bytes[0] >= 0xfe;
    const char *environment[MAX_EXTRAS + 1] = {0}, *overrides[MAX_EXTRAS];
    struct settings_sources sources = {.file_name = "jobs/job.yaml",
                                       .file_text = (const char *)bytes,
                                       .file_bytes = is_wide ? byte_count : strlen(text),
                                       .working_directory = "/here",
                                       .environment = environment,
                                       .overrides = overrides};
    size_t variable_count = 0;
    for (size_t at = sources.file_bytes + 1, i = 0; at < byte_count && i < MAX_EXTRAS; i++) {
        if (strncmp(text + at, "REKNIT_", strlen("REKNIT_")) == 0)
            environment[variable_count++] = text + at;
        else
            overrides[sources.override_count++] = text + at;
        at += strlen(text + at) + 1;
    }

    static struct settings settings;
    struct error error;
    bool accepted = settings_resolve(&settings, &sources, &error);
    if (accepted)
        check_round_trip(&settings);
    else
        assert_one_line(error.text);
    free(text);
    return accepted;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t byte_count) {
    resolves(bytes, byte_count);
    return 0;
}

static void add_valid(const char *text, size_t bytes) {
    assert(resolves((const uint8_t *)text, bytes));
    add_seed(text, bytes);
}

#define ADD_LITERAL(text) add_valid(text, sizeof(text) - 1)

void make_seeds(void) {
    ADD_LITERAL("\xef\xbb\xbfsteps: '1_000'\r\nseed: 1e3\r\nworkers: {restart: no}\r\n");
    ADD_LITERAL("\xff\xfes\0t\0e\0p\0s\0:\0 \0\x35\0\n\0");
    ADD_LITERAL("buffers:\n  - &rule {match: \"*.mean\", policy: mean}\n  - {<<: *rule, match: b}\n"
                "membership: {lease: 1.5s}\nreducer: {bucket_size: 2.5MiB}\n");
    ADD_LITERAL("trainer:\n  data: ../caf\xc3\xa9\n  hidden: [8, 8]\n  dropout: .25\n"
                "custom:\n  note: \"a\\tb\"\n  rate: 0.1\n");
    ADD_LITERAL("steps: 5\0REKNIT_WORKERS_COUNT=3\0trainer.hidden=[4, 2]\0custom.note=a b");

    static struct settings defaults;
    assert(settings_parse(&defaults, "", &(struct error){""}));
    char *everything = settings_dump(&defaults);
    add_valid(everything, strlen(everything));
    free(everything);
}
