/* Sources together, and settings on their way out. */
#include <stdio.h>
#include <stdlib.h>

#include "common/settings/table.h"
#include "tests/support/random.h"
#include "tests/support/settings.h"

TestSuite(settings, .timeout = 60);

static struct error error;
static struct settings ours, theirs;

Test(settings, defaults) {
    const struct settings *settings = resolved((struct settings_sources){0});
    cr_expect_str_eq(settings->name, "job");
    cr_expect(settings->workers.count == 2 && settings->workers.restart);
    cr_expect(settings->batch.size == 256 && settings->batch.shares == 8);
    cr_expect(settings->membership.lease_ms == 2000 && settings->membership.stall_ms == 600000);
    cr_expect(settings->network.encrypt_tensors && !*settings->network.secret_file);
    cr_expect_eq(settings->reducer.bucket_bytes, 25 * MIB);
    cr_expect(settings->trainer.hidden_count == 2 && settings->trainer.hidden[1] == 128);
    cr_expect_eq(settings->trainer.learning_rate, 0.001);
}

Test(settings, each_row_has_a_field_and_a_variable_of_its_own) {
    for (const struct setting *row = SETTINGS; row < SETTINGS_END; row++)
        for (const struct setting *other = SETTINGS; other < row; other++)
            cr_assert(
                row->offset != other->offset &&
                    strcmp(setting_variable(row->key).text, setting_variable(other->key).text) != 0,
                "%s and %s", row->key, other->key);
}

Test(settings, a_dump_as_given_leaves_out_what_nobody_chose) {
    ours = *resolved(sources_of("seed: 0\nbatch: {shares: 8}\ncustom: {a: b}", NULL, NULL));
    ours.workers.min = 2;
    char *text = settings_dump_as_given(&ours);
    cr_expect_str_eq(text,
                     "seed: 0\nworkers:\n  min: 2\nbatch:\n  shares: 8\ncustom:\n  a: \"b\"\n");
    free(text);
}

Test(settings, later_sources_win) {
    struct settings_sources sources =
        sources_of("seed: 1\nsteps: 1\nepochs: 1\ncustom: {Warm.up: 1}\ntrainer.hidden: [1, 2, 3]",
                   LIST("REKNIT_STEPS=2", "REKNIT_EPOCHS=2", "REKNIT_GPU_POOL=off",
                        "REKNIT_SEED=", "REKNIT_SEEDS=9", "REKNIT_RUN_DIR=x",
                        "REKNIT_CUSTOM_WARM_UP=2", "REKNIT_CUSTOM_KEY=3"),
                   LIST("epochs=3", "epochs=4", "trainer.hidden=9,8", "name=a: b=#c",
                        "buffers=[{match: '*', policy: mean}]"));
    const char *expected[][2] = {{"seed", "1"},        {"steps", "2"},
                                 {"epochs", "4"},      {"gpu.pool", "0"},
                                 {"custom.key", "3"},  {"custom.Warm.up", "2"},
                                 {"name", "a: b=#c"},  {"trainer.hidden", "9,8"},
                                 {"buffers", "*=mean"}};
    for (size_t i = 0; i < COUNT_OF(expected); i++)
        expect_value(sources, expected[i][0], expected[i][1]);
}

Test(settings, an_error_names_its_source) {
    expect_refusal(sources_of(NULL, LIST("REKNIT_WORKERS_COUNT=many"), NULL),
                   "REKNIT_WORKERS_COUNT: workers.count: expected a whole number, not \"many\"");
    expect_refusal(sources_of(NULL, NULL, LIST("sead=1")),
                   "--set: sead: unknown key; did you mean seed?");
    expect_refusal(sources_of(NULL, NULL, LIST("steps")), "--set: expected KEY=VALUE");
    expect_refusal(sources_of(NULL, NULL, LIST("trainer.hidden=[1")), "--set: trainer.hidden: did");
}

Test(settings, impossible_combinations) {
    expect_refusal(sources_of("seed: 1\nbatch: {size: 4}", NULL, NULL),
                   "job.yaml:2: batch.size: 8 shares need more samples than a batch of 4; set "
                   "batch.shares to at most batch.size");
    expect_refusal(sources_of("batch.size: 4\nbatch.shares: 5", NULL, NULL),
                   "job.yaml:2: batch.shares: 5 shares");
    expect_refusal(sources_of("workers.min: 2", NULL, LIST("workers.count=1")),
                   "--set: workers.count: workers.min is 2 but");
    expect_refusal(sources_of("reducer: {order: any, compression: bf16}", NULL, NULL),
                   "job.yaml:1: reducer.compression: bf16");
    expect_value(sources_of("batch.size: 4", NULL, LIST("batch.shares=4")), "batch.size", "4");
    expect_value(sources_of("workers.min: 4\nhosts: 2", NULL, NULL), "workers.min", "4");
    expect_value(sources_of("workers.min: 9\nnetwork.port: 7000", NULL, NULL), "workers.min", "9");
}

Test(settings, a_path_starts_where_it_was_written) {
    const char *cases[][3] = {
        {"job.yaml", "trainer.data: d", "/here/d"},
        {"./jobs/job.yaml", "trainer.data: ./d", "/here/jobs/d"},
        {"/jobs/job.yaml", "trainer.data: ../d", "/jobs/../d"},
        {"/job.yaml", "trainer.data: d", "/d"},
        {"jobs/job.yaml", "trainer.data: /d", "/d"},
        {"jobs/job.yaml", "trainer.data: ~/d", "/home/me/d"},
        {"jobs/job.yaml", "trainer.data: ''", ""},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct settings_sources sources =
            sources_of(cases[i][1], LIST("HOME=/home/me"), LIST("network.secret_file=key"));
        sources.file_name = cases[i][0];
        expect_value(sources, "trainer.data", cases[i][2]);
        expect_value(sources, "network.secret_file", "/here/key");
    }
    expect_refusal(sources_of("trainer.data: ~/d", NULL, NULL), "job.yaml:1: trainer.data: ~");

    char barely_fits[PATH_MAX + 16];
    snprintf(barely_fits, sizeof barely_fits, "trainer.data=%0*d", PATH_MAX - 1, 0);
    expect_refusal(sources_of(NULL, NULL, LIST(barely_fits)), "--set: trainer.data: longer than");
}

static void random_text(uint64_t *state, char *text, size_t text_bytes) {
    const char *pieces[] = {
        "a",      " ",        "\"",         "'",      "\\",      "\n",           "\r",  "\t",
        "#",      ": ",       "~",          "null",   "\x01",    "\x7f",         "é",   "\u2028",
        "\ufeff", "\xc2\x85", "\U0001F527", "\uffff", "\n---\n", "\xed\xa0\x80", "\xff"};
    size_t kinds = COUNT_OF(pieces) - 2 * random_below(state, 2); /* the last two are not UTF-8 */
    memset(text, 0, text_bytes);
    for (size_t count = 1 + random_below(state, 1 << random_below(state, 8)); count; count--)
        text_append(text, text_bytes, "%s", pieces[random_below(state, kinds)]);
}

static void randomise(uint64_t *state, const struct setting *row, void *field) {
    size_t choices = 0;
    switch (row->type) {
    case TYPE_WHOLE:
    case TYPE_CAPS:
        *(uint64_t *)field = row->most - random_below(state, row->most - row->least);
        break;
    case TYPE_REAL:
    case TYPE_FRACTION:
        *(double *)field = (double)(random_next(state) >> 11) * 0x1p-53;
        break;
    case TYPE_BOOLEAN:
        *(bool *)field = random_below(state, 2);
        break;
    case TYPE_CHOICE:
        while (row->choices[++choices])
            ;
        *(int *)field = (int)random_below(state, choices);
        break;
    case TYPE_TEXT:
    case TYPE_PATH:
        random_text(state, field, row->most + 1);
        break;
    default:
        break;
    }
}

static void add_random_rule(uint64_t *state) {
    struct buffer_rule *rule = &ours.buffer_rules[ours.buffer_rule_count++];
    *rule = *settings_rule(&(struct settings){0}, "", NULL, 0);
    random_text(state, rule->match, sizeof rule->match);
    rule->policy = (int)random_below(state, POLICY_COUNT);
    if (rule->policy != POLICY_LOCAL) {
        rule->every += random_below(state, 3);
        rule->when = (int)random_below(state, 2);
    }
    if (rule->policy == POLICY_BATCH_NORM)
        rule->momentum = 1.0 / (double)(1 + random_below(state, 20));
    if (rule->policy == POLICY_PLUGIN) {
        struct plugin_setting *plugin = &ours.plugins[rule->plugin = ours.plugin_count++];
        random_text(state, plugin->path, sizeof plugin->path);
        random_text(state, plugin->argument, sizeof plugin->argument);
    }
}

static void expect_round_trip(void) {
    char *dump = settings_dump(&ours);
    cr_assert(settings_parse(&theirs, dump, &error), "%s\n%s", error.text, dump);
    cr_assert_arr_eq((const char *)&ours, (const char *)&theirs, sizeof ours, "%s", dump);
    free(dump);
}

Test(settings, a_dump_parses_back_to_the_same_bytes) {
    uint64_t state = 3;
    for (int trial = 0; trial < 300; trial++) {
        memset(&ours, 0, sizeof ours);
        for (const struct setting *row = SETTINGS; row < SETTINGS_END; row++)
            randomise(&state, row, (char *)&ours + row->offset);
        for (size_t i = 0; i < (size_t)trial % 4; i++) {
            ours.trainer.hidden[ours.trainer.hidden_count++] = 1 + random_below(&state, 999);
            ours.reducer.first_caps[ours.reducer.first_cap_count++] = random_below(&state, GIB);
            random_text(&state, ours.ignore[ours.ignore_count++], sizeof *ours.ignore);
            add_random_rule(&state);
            SET_TEXT(ours.custom[i].key, ((const char *[]){"010", "a", "a.x-b"}[i]));
            random_text(&state, ours.custom[i].value, sizeof ours.custom[i].value);
            ours.custom_count++;
        }
        expect_round_trip();
    }
}

Test(settings, the_longest_dump_is_within_the_limits_of_a_file) {
    cr_assert(settings_parse(&ours, "", &error));
    for (const struct setting *row = SETTINGS; row < SETTINGS_END; row++)
        if (row->type == TYPE_TEXT || row->type == TYPE_PATH)
            memset((char *)&ours + row->offset, '\x01', row->most);
    for (struct buffer_rule *rule = ours.buffer_rules; ours.buffer_rule_count < MAX_BUFFER_RULES;
         rule++, ours.buffer_rule_count++) {
        *rule = (struct buffer_rule){.policy = POLICY_BATCH_NORM,
                                     .when = BEFORE_FORWARD,
                                     .every = MAX_STEPS,
                                     .momentum = 0.1};
        memset(rule->match, '\x01', sizeof rule->match - 1);
    }
    for (struct plugin_setting *plugin = ours.plugins; ours.plugin_count < MAX_PLUGINS;
         plugin++, ours.plugin_count++) {
        ours.buffer_rules[ours.plugin_count].policy = POLICY_PLUGIN;
        ours.buffer_rules[ours.plugin_count].plugin = ours.plugin_count;
        memset(plugin->path, '\x01', sizeof plugin->path - 1);
        memset(plugin->argument, '\x01', sizeof plugin->argument - 1);
    }
    while (ours.ignore_count < MAX_IGNORE_PATTERNS)
        memset(ours.ignore[ours.ignore_count++], '\x01', sizeof *ours.ignore - 1);
    for (struct custom_setting *custom = ours.custom; ours.custom_count < MAX_CUSTOM_SETTINGS;
         custom++, ours.custom_count++) {
        snprintf(custom->key, sizeof custom->key, "%063zu", ours.custom_count);
        memset(custom->value, '\x01', sizeof custom->value - 1);
    }
    expect_round_trip();
}

Test(settings, the_order_and_spelling_of_a_file_leave_no_trace) {
    cr_assert(settings_parse(&ours, "custom: {a: 1, b: 2}\ngpu.timeout: 60s", &error));
    cr_assert(settings_parse(&theirs, "gpu: {timeout: 1m}\ncustom: {b: 2, a: '1'}", &error));
    cr_assert_arr_eq((const char *)&ours, (const char *)&theirs, sizeof ours);
}

Test(settings, plain_values) {
    cr_assert(settings_parse(&ours, "", &error));
    char text[8];
    cr_expect(settings_format(&ours, "membership.lease", text, sizeof text));
    cr_expect_str_eq(text, "2000");
    cr_expect(settings_format(&ours, "reducer.chunk_size", text, sizeof text));
    cr_expect_str_eq(text, "1048576");
    cr_expect(settings_format(&ours, "network.listen", text, sizeof text));
    cr_expect_str_eq(text, "127.0.0");
    const char *absent[] = {"", "workers", "workers.counts", "custom.KEY", "custom."};
    for (size_t i = 0; i < COUNT_OF(absent); i++)
        cr_expect_not(settings_format(&ours, absent[i], text, sizeof text), "%s", absent[i]);
}

Test(settings, agreement_is_by_scope) {
    const struct {
        const char *text, *difference;
        unsigned scope;
    } cases[] = {
        {"custom.a: 1\nseed: 7", "seed is 7, not 0", SCOPE_FIXED},
        {"custom.a: 1\ntrainer.hidden: 4", "trainer.hidden is [4], not [256, 128]", SCOPE_FIXED},
        {"custom.a: 1\nmembership.lease: 500ms", "membership.lease is 500ms, not 2s", SCOPE_LIVE},
        {"custom.a: 1\ndevice: cuda", "device is cuda, not cpu", SCOPE_HOST},
        {"custom: {a: 1, b: 2}", "custom.b is \"2\", not unset", SCOPE_LIVE},
        {"", "custom.a is unset, not \"1\"", SCOPE_LIVE},
    };
    cr_assert(settings_parse(&ours, "custom.a: 1", &error));
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        cr_assert(settings_parse(&theirs, cases[i].text, &error));
        cr_expect(settings_agree(&ours, &theirs, ~cases[i].scope, &error), "%s", error.text);
        cr_assert_not(settings_agree(&ours, &theirs, cases[i].scope, &error));
        cr_expect_str_eq(error.text, cases[i].difference);
    }
}

Test(settings, the_first_matching_rule_gives_the_policy) {
    cr_assert(settings_parse(&ours,
                             "buffers: [{match: 'head.*', policy: first},"
                             " {match: '*.running_*', policy: mean}]",
                             &error));
    cr_expect_eq(settings_rule(&ours, "body.1.running_var", NULL, 0)->policy, POLICY_MEAN);
    cr_expect_eq(settings_rule(&ours, "head.running_var", NULL, 0)->policy, POLICY_FIRST);
    cr_expect_eq(settings_rule(&ours, "body.1.count", NULL, 0)->policy, POLICY_FIRST);
    char *aliases[] = {"tail.running_var", "head.count"};
    cr_expect_eq(settings_rule(&ours, "count", aliases, 1), &ours.buffer_rules[1]);
    cr_expect_eq(settings_rule(&ours, "a.running_var", aliases, 2), &ours.buffer_rules[0]);
}

Test(settings, a_rule_is_described_with_what_sets_it_apart) {
    const char *cases[][2] = {
        {"buffers: []", "first"},
        {"buffers: [{match: a, policy: mean, every: 10}]", "mean, every 10 steps"},
        {"buffers: [{match: a, policy: batch_norm, when: before_forward}]",
         "batch_norm, momentum 0.1, before_forward"},
        {"buffers: [{match: a, policy: plugin, plugin: lib/x.so, argument: 0.9}]",
         "plugin /here/lib/x.so (0.9)"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        const struct settings *settings = resolved(sources_of(cases[i][0], NULL, NULL));
        char text[64];
        settings_describe_rule(settings, settings_rule(settings, "a", NULL, 0), text, sizeof text);
        cr_expect_str_eq(text, cases[i][1]);
    }
}

Test(settings, lists_of_sizes_and_patterns) {
    const struct settings *settings = resolved(
        sources_of("reducer.bucket_size: [1KiB, 0, 2MiB]\nignore: [a, 'b.*']", NULL, NULL));
    cr_expect(settings->reducer.first_cap_count == 2 && settings->reducer.first_caps[0] == KIB);
    cr_expect_eq(settings->reducer.bucket_bytes, 2 * MIB);
    cr_expect(settings->ignore_count == 2 && strcmp(settings->ignore[1], "b.*") == 0);
    expect_value(sources_of("reducer.bucket_size: [1, 2]", NULL, LIST("reducer.bucket_size=1KiB")),
                 "reducer.bucket_size", "1024");
    expect_value(sources_of("ignore: head.*", NULL, NULL), "ignore", "head.*");
    expect_value(sources_of("ignore: [a, b]", NULL, LIST("ignore=*.bias")), "ignore", "*.bias");
    expect_value(sources_of("ignore: [a, b]", NULL, LIST("ignore=")), "ignore", "");
}

Test(settings, the_earliest_variable_that_is_set_wins_and_each_old_one_warns) {
    const char *count = "warning: PET_NPROC_PER_NODE is deprecated; use REKNIT_WORKERS_COUNT\n";
    const struct {
        const char *const *environment;
        const char *value, *warnings;
    } cases[] = {
        {NULL, "2", ""},
        {LIST("PET_NPROC_PER_NODE=3"), "3", count},
        {LIST("REKNIT_WORKERS_COUNT=5", "PET_NPROC_PER_NODE=3"), "5", count},
        {LIST("PET_NPROC_PER_NODE=3", "REKNIT_WORKERS_COUNT=5"), "5", count},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        expect_value(sources_of(NULL, cases[i].environment, NULL), "workers.count", cases[i].value);
        char *warnings = settings_deprecations(cases[i].environment);
        cr_expect_str_eq(warnings, cases[i].warnings);
        free(warnings);
    }
    char *both = settings_deprecations(LIST("PET_NPROC_PER_NODE=3", "DDP_DISABLE_COMM_MEM=1"));
    cr_expect(strstr(both, count) && strstr(both, "use REKNIT_GPU_POOL, which says the opposite"));
    free(both);
    cr_expect(settings_reads_variable("PET_NPROC_PER_NODE=3"));
    cr_expect_not(settings_reads_variable("PET_NPROC_PER_NODES=3"));
}

Test(settings, an_old_variable_is_parsed_strictly_even_if_it_loses) {
    const char *bad[] = {"PET_NPROC_PER_NODE=x", "PET_NPROC_PER_NODE=auto",
                         "PET_NPROC_PER_NODE=12abc", "PET_NPROC_PER_NODE=99999999999999999999"};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        expect_refusal(sources_of(NULL, LIST("REKNIT_WORKERS_COUNT=5", bad[i]), NULL),
                       "PET_NPROC_PER_NODE: workers.count: ");
    expect_refusal(sources_of("workers.min: 2", LIST("PET_NPROC_PER_NODE=1"), NULL),
                   "PET_NPROC_PER_NODE: workers.count: workers.min is 2");
    expect_refusal(sources_of(NULL, LIST("DDP_DISABLE_COMM_MEM=2"), NULL),
                   "DDP_DISABLE_COMM_MEM: gpu.pool: expected true or false");
    expect_value(sources_of(NULL, LIST("DDP_DISABLE_COMM_MEM=YeS"), NULL), "gpu.pool", "0");
    expect_value(sources_of(NULL, LIST("DDP_DISABLE_COMM_MEM=true"), NULL), "gpu.pool", "0");
    expect_value(sources_of("gpu.pool: no", LIST("DDP_DISABLE_COMM_MEM=F"), NULL), "gpu.pool", "1");
    expect_value(sources_of(NULL, LIST("DDP_DISABLE_COMM_MEM=1", "REKNIT_GPU_POOL=1"), NULL),
                 "gpu.pool", "1");
}

Test(settings, help_lists_every_key_within_100_columns) {
    char *help = settings_help();
    for (const struct setting *row = SETTINGS; row < SETTINGS_END; row++)
        cr_expect(strstr(help, row->key), "%s", row->key);
    for (const char *line = help; *line; line = strchr(line, '\n') + 1)
        cr_expect_leq(strcspn(line, "\n"), 100);
    free(help);
}

Test(settings, the_reference_page_has_the_current_tables) {
    static char page[64 * KIB];
    FILE *file = fopen("docs/settings.md", "r");
    cr_assert(file, "run this from the repository's root");
    cr_assert_gt(fread(page, 1, sizeof page - 1, file), 0);
    fclose(file);
    char *tables = settings_markdown();
    const char *found = strstr(page, "### Top level");
    if (!found || strcmp(found, tables) != 0) {
        fputs(tables, stderr);
        cr_expect_fail("docs/settings.md must end with the tables printed above");
    }
    free(tables);
}
