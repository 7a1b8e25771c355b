/* Job files as people write them, well and badly. */
#include <stdlib.h>

#include "common/settings/document.h"
#include "common/settings/scalars.h"
#include "tests/support/random.h"
#include "tests/support/settings.h"

TestSuite(settings_file, .timeout = 60);

static struct settings_sources file(const char *text) {
    return sources_of(text, NULL, NULL);
}

Test(settings_file, is_read_as_it_was_meant) {
    const char *cases[][3] = {
        {"", "workers.count", "2"},
        {"# nothing yet\n", "workers.count", "2"},
        {"workers:\nbuffers:\ncustom:\nsteps: 5", "steps", "5"},
        {"\xef\xbb\xbfseed: 1\r\nsteps: 5\r\n", "steps", "5"},
        {"%YAML 1.2\n---\nsteps: 5\n...\n", "steps", "5"},
        {"---\nsteps: 5\n---\n", "steps", "5"},
        {"{\"workers\": {\"count\": \"4\"}}", "workers.count", "4"},
        {"steps: !!int 1e3", "steps", "1000"},
        {"workers.count: 4\nworkers: {min: 2}", "workers.count", "4"},
        {"batch: {shuffle: No}", "batch.shuffle", "0"},
        {"device: CUDA", "device", "cuda"},
        {"name: no", "name", "no"},
        {"name: 'null'", "name", "null"},
        {"trainer: {data: null}", "trainer.data", ""},
        {"trainer.hidden: 64", "trainer.hidden", "64"},
        {"trainer.hidden: 64, 32", "trainer.hidden", "64,32"},
        {"trainer.hidden:\n- 64\n- '32'\n- 16", "trainer.hidden", "64,32,16"},
        {"trainer.hidden: []", "trainer.hidden", ""},
        {"custom: {adam: {beta: 0.90}}", "custom.adam.beta", "0.90"},
        {"seed: &n 7\nsteps: *n", "steps", "7"},
        {"x-w: &w {count: 4, min: 3}\nworkers: {<<: *w, count: 8}", "workers.min", "3"},
        {"x-w: &w {count: 4}\nworkers: {count: 8, <<: *w}", "workers.count", "8"},
        {"x-w: &w {count: 4}\nworkers: {<<: *w}\nworkers.count: 8", "workers.count", "8"},
        {"x-a: &a {workers: {count: 4}}\n<<: *a\nworkers.count: 8", "workers.count", "8"},
        {"x-a: &a {workers: {min: 2}}\n<<: *a\nworkers: {count: 8}", "workers.min", "1"},
        {"x-a: &a {seed: 1}\nx-b: &b {seed: 2}\n<<: [*a, *b]", "seed", "1"},
        {"x-m: &m {policy: mean}\nbuffers: [{<<: *m, match: a}]", "buffers", "a=mean"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        expect_value(file(cases[i][0]), cases[i][1], cases[i][2]);
}

Test(settings_file, may_be_utf16_of_either_order) {
    const char *plain = "seed: 1\r\nsteps: 5\r\n";
    for (size_t low = 0; low < 2; low++) {
        char wide[64] = {0};
        wide[low] = '\xff';
        wide[1 - low] = '\xfe';
        for (size_t i = 0; plain[i]; i++)
            wide[2 + 2 * i + low] = plain[i];
        struct settings_sources sources = file(wide);
        sources.file_bytes = 2 + 2 * strlen(plain);
        expect_value(sources, "steps", "5");
    }
}

Test(settings_file, a_mistake_is_named_with_its_line_and_key) {
    const char *cases[][2] = {
        {"seed: 1\nworkers:\n  cuont: 4",
         "job.yaml:3: workers.cuont: unknown key; did you mean workers.count?"},
        {"worker: {count: 4}", "job.yaml:1: worker: unknown key; did you mean workers?"},
        {"Steps: 4", "job.yaml:1: Steps: unknown key; did you mean steps?"},
        {"batch_size: 4", "job.yaml:1: batch_size: unknown key; did you mean batch.size?"},
        {"workers:\ncount: 4", "job.yaml:2: count: unknown key; did you mean workers.count?"},
        {"batch:\n  steps: 4", "job.yaml:2: batch.steps: unknown key; did you mean steps?"},
        {"checkpoint: {frequency: 4}",
         "job.yaml:1: checkpoint.frequency: unknown key; this section has checkpoint.every, "},
        {"momentum: 4", "job.yaml:1: momentum: unknown key; settings for your own trainer go"},
        {"workers: {x-a: 1}", "job.yaml:1: workers.x-a: unknown key"},
        {"\"a\\nb\": 1", "job.yaml:1: a?b: unknown key"},
        {"workers: 4", "job.yaml:1: workers: this is a section, not a value; set workers.count"},
        {"seed: 1\n\nseed: 1", "job.yaml:3: seed: duplicate key; it is also on line 1"},
        {"gpu: {}\ngpu: {}", "job.yaml:2: gpu: duplicate key"},
        {"batch:\n  size: 8\n  size: 9", "job.yaml:3: batch.size: duplicate key"},
        {"batch: {size: 8}\nbatch.size: 9", "job.yaml:2: batch.size: duplicate key"},
        {"custom: {a: 1}\ncustom.a: 2", "job.yaml:2: custom.a: duplicate key"},
        {"<<: {}\n<<: {}", "job.yaml:2: <<: duplicate key"},
        {"<<: 4", "job.yaml:1: <<: only mappings"},
        {"steps:", "job.yaml:1: steps: no value"},
        {"steps: [1]", "job.yaml:1: steps: expected a single value, not a list"},
        {"steps: {a: 1}", "job.yaml:1: steps: expected a single value, not a mapping"},
        {"hosts: 0", "job.yaml:1: hosts: 0 is out of range; it must be 1 to 1024"},
        {"membership.lease: 19ms", "job.yaml:1: membership.lease: 19ms is out of range"},
        {"trainer.dropout: 1", "job.yaml:1: trainer.dropout: 1 is out of range"},
        {"device: gpu", "job.yaml:1: device: expected cpu or cuda, not \"gpu\""},
        {"trainer.hidden:\n- 4\n- 0", "job.yaml:3: trainer.hidden: 0 is out of range"},
        {"trainer.hidden: 1,024", "job.yaml:1: trainer.hidden: 024 could be octal"},
        {"trainer.hidden:", "job.yaml:1: trainer.hidden: no value"},
        {"buffers: {match: a}", "job.yaml:1: buffers: expected a list of rules"},
        {"buffers:\n- match: a", "job.yaml:2: buffers: a rule needs both"},
        {"buffers:\n- match: a\n  polcy: mean", "job.yaml:3: buffers: polcy: unknown key"},
        {"buffers:\n- {match: a, policy: avg}", "job.yaml:2: buffers: policy: expected first, m"},
        {"buffers: [{match: a, policy: sum, every: 0}]", "job.yaml:1: buffers: every: 0 is out"},
        {"buffers: [{match: a, policy: sum, when: now}]", "job.yaml:1: buffers: when: expected"},
        {"buffers: [{match: a, policy: mean, momentum: 1}]", "job.yaml:1: buffers: momentum goes"},
        {"buffers: [{match: a, policy: batch_norm, momentum: 0}]",
         "job.yaml:1: buffers: momentum: 0 is out"},
        {"buffers: [{match: a, policy: local, every: 2}]", "job.yaml:1: buffers: a local buffer"},
        {"buffers: [{match: a, policy: plugin}]", "job.yaml:1: buffers: policy plugin needs"},
        {"buffers: [{match: a, policy: max, plugin: x}]", "job.yaml:1: buffers: plugin and arg"},
        {"ignore: ['']", "job.yaml:1: ignore: cannot be empty"},
        {"reducer.bucket_size: []", "job.yaml:1: reducer.bucket_size: needs at least one size"},
        {"reducer.bucket_size: 1,5MiB", "job.yaml:1: reducer.bucket_size: the comma"},
        {"reducer.chunk_size: 2MiB", "job.yaml:1: reducer.chunk_size: 2MiB is out of range"},
        {"buffers:\n- match: *.mean", "job.yaml:2: no such anchor; put quotes"},
        {"custom: {a b: 1}", "job.yaml:1: custom.a b: a custom key is"},
        {"name: \"a\\0b\"", "job.yaml:1: text cannot hold a zero byte"},
        {"name: !include a", "job.yaml:1: unknown tag !include"},
        {"name: !!binary '?'", "job.yaml:1: a !!binary value must be base64"},
        {"seed: 1\nname: caf\xe9 au lait", "job.yaml:2: invalid trailing UTF-8 octet; save the"},
        {"workers:\n\tcount: 4", "job.yaml:2: YAML does not allow a tab"},
        {"```yaml\nseed: 1\n```", "job.yaml:1: YAML does not allow a backtick"},
        {"seed:\u00a01", "job.yaml:1: expected lines of the form `key: value`, with a space after "
                         "the colon (line 1 has a no-break space)"},
        {"[a]: 1", "job.yaml:1: a key must be a name"},
        {"seed: 1\n---\nseed: 2", "job.yaml:2: a second document"},
        {"workers: {count: 4\nseed: 1", "job.yaml:2: did not find expected ',' or '}'"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        expect_refusal(file(cases[i][0]), cases[i][1]);
}

/* `item` may hold a %zu, for its number. */
static struct settings_sources repeated(const char *head, const char *item, size_t count) {
    static char text[2 * MAX_DOCUMENT_BYTES];
    size_t length = (size_t)snprintf(text, sizeof text, "%s", head);
    for (size_t i = 0; i < count; i++)
        length += (size_t)snprintf(text + length, sizeof text - length, item, i);
    return file(text);
}

Test(settings_file, limits) {
    expect_value(repeated("", "#", MAX_DOCUMENT_BYTES), "seed", "0");
    expect_refusal(repeated("", "#", MAX_DOCUMENT_BYTES + 1), "job.yaml: larger than the limit");
    expect_refusal(repeated("x-a: ", "[", 200000), "job.yaml:1: nested more than 32 deep");
    expect_refusal(repeated("x-a: [", "&a%zu 1,", 20000), "job.yaml:1: more than 10000 keys");
    expect_refusal(file("workers: &w {<<: *w}"), "job.yaml:1: with its aliases expanded: nested");

    expect_value(repeated("name: ", "n", 63), "seed", "0");
    expect_refusal(repeated("name: ", "n", 64), "job.yaml:1: name: longer than the limit of 63");
    expect_value(repeated("", "custom.k%zu: 1\n", 64), "custom.k63", "1");
    expect_refusal(repeated("", "custom.k%zu: 1\n", 65), "job.yaml:65: custom.k64: more than 64");
    expect_refusal(repeated("trainer.hidden:\n", "- 1\n", 17), "job.yaml:18: trainer.hidden: more");
    expect_refusal(repeated("buffers:\n", "- {match: a, policy: mean}\n", 65),
                   "job.yaml:1: buffers: more than 64 rules");
    expect_refusal(repeated("buffers:\n", "- {match: a, policy: plugin, plugin: x}\n", 9),
                   "job.yaml:10: buffers: more than 8 rules with a plug-in");
    expect_refusal(repeated("ignore:\n", "- a\n", 65), "job.yaml:66: ignore: more than 64");
    expect_refusal(repeated("reducer.bucket_size:\n", "- 1\n", 17),
                   "job.yaml:18: reducer.bucket_size: more than 16");
}

Test(settings_file, aliases_cannot_multiply_without_end) {
    char text[2048] = "x-0: &a0 1\n";
    for (int i = 0; i < 25; i++)
        text_append(text, sizeof text, "x-%d: &a%d [*a%d, *a%d, *a%d]\n", i + 1, i + 1, i, i, i);
    struct settings_sources sources = file(text);
    static struct settings settings;
    struct error error;
    cr_assert_not(settings_resolve(&settings, &sources, &error));
    cr_expect(strstr(error.text, "with its aliases expanded: more than 10000"), "%s", error.text);
}

Test(settings_file, a_damaged_file_is_read_or_refused_in_one_line) {
    static const char GOOD[] =
        "x-w: &w {count: 4}\nworkers: {<<: [*w], min: 2}\nname: !!binary YQ==\n"
        "buffers:\n  - {match: \"*.a\\n\", policy: mean}\ntrainer:\n"
        "  hidden: [8, 4]\n  dropout: 1e-1\ncustom: {a: {b: ~}}\n";
    static const char MARKS[] = "[]{}:,-?*&!|>'\"#%\\\n\t .01ew\xff";
    static struct settings settings;
    uint64_t state = 2;
    size_t accepted = 0, trials = 3000;
    for (size_t trial = 0; trial < trials; trial++) {
        char text[sizeof GOOD];
        memcpy(text, GOOD, sizeof GOOD);
        for (size_t i = 0; i <= trial % 3; i++)
            text[random_below(&state, strlen(GOOD))] = MARKS[random_below(&state, strlen(MARKS))];
        struct settings_sources sources = file(text);
        struct error error;
        if (settings_resolve(&settings, &sources, &error))
            accepted++;
        else if (strncmp(error.text, "job.yaml:", 9) != 0 || strchr(error.text, '\n'))
            cr_assert_fail("%s\ngave: %s", text, error.text);
    }
    cr_expect(accepted > 0 && accepted < trials);
}
