/* What the rules under `buffers` mean for a model, and which are refused. */
#include "common/model/policies.h"

#include "tests/support/settings.h"

TestSuite(policies, .timeout = 60);

enum { MEAN, VARIANCE, BATCHES, LONE_VARIANCE, TIED_VARIANCE, TIED_MEAN, FLAGS, CACHE, LOSS };

static uint64_t four = 4, five = 5;
static struct error error;

#define TENSOR(name_, kind_, dtype_, ...)                                                          \
    { .name = (name_), .kind = KIND__##kind_, .dtype = DTYPE_##dtype_, .n_shape = 1, __VA_ARGS__ }

static Tensor tensors[] = {
    [MEAN] = TENSOR("bn.running_mean", BUFFER, F32, .shape = &four),
    [VARIANCE] = TENSOR("bn.running_var", BUFFER, F32, .shape = &four),
    [BATCHES] = TENSOR("bn.num_batches_tracked", BUFFER, I64, .shape = &four),
    [LONE_VARIANCE] = TENSOR("rms.running_var", BUFFER, F32, .shape = &four),
    [TIED_VARIANCE] = TENSOR("v", BUFFER, F16, .shape = &four, .n_aliases = 1,
                             .aliases = (char *[]){"running_var"}),
    [TIED_MEAN] = TENSOR("m", BUFFER, F16, .shape = &four, .n_aliases = 1,
                         .aliases = (char *[]){"running_mean"}),
    [FLAGS] = TENSOR("flags", BUFFER, BOOL, .shape = &four),
    [CACHE] = TENSOR("cache", IGNORED, F32, .shape = &four),
    [LOSS] = {.name = "loss", .kind = KIND__METRIC, .dtype = DTYPE_F64},
};
static Tensor *pointers[COUNT_OF(tensors)];
static Model model = {.tensors = pointers, .n_tensors = COUNT_OF(tensors)};

static const struct settings *with(const char *rules) {
    for (size_t i = 0; i < COUNT_OF(tensors); i++)
        pointers[i] = &tensors[i];
    return resolved(sources_of(NULL, NULL, LIST(rules)));
}

static void expect_error(bool accepted, const char *expected) {
    cr_assert_not(accepted, "accepted, not: %s", expected);
    cr_expect(strstr(error.text, expected), "got:  %s\nwant: %s", error.text, expected);
}

Test(policies, batch_norm_means_something_else_for_each_of_a_layers_buffers) {
    const struct settings *settings = with("buffers=[{match: 'bn.*', policy: batch_norm}, "
                                           "{match: 'running_*', policy: batch_norm}]");
    cr_assert(model_check_policies(&model, settings, &error), "%s", error.text);
    cr_expect_eq(model_merging(&model, settings, MEAN).policy, POLICY_MEAN);
    cr_expect_eq(model_merging(&model, settings, BATCHES).policy, POLICY_FIRST);
    struct merging variance = model_merging(&model, settings, VARIANCE);
    cr_expect(variance.policy == POLICY_BATCH_NORM && variance.running_mean == MEAN &&
              variance.momentum == 0.1);
    cr_expect_eq(model_merging(&model, settings, TIED_VARIANCE).running_mean, TIED_MEAN);
}

Test(policies, an_impossible_pairing_is_refused_by_name) {
    const char *cases[][2] = {
        {"buffers=[{match: flags, policy: mean}]", "mean matches flags, which is BOOL and has no"},
        {"buffers=[{match: 'bn.*', policy: mean}]", "bn.num_batches_tracked, which is I64"},
        {"buffers=[{match: flags, policy: sum}]", "flags, which is BOOL and has no sum"},
        {"buffers=[{match: flags, policy: delta}]", "flags, which is BOOL and has no sum"},
        {"buffers=[{match: flags, policy: batch_norm}]", "flags, which is no running_mean"},
        {"buffers=[{match: 'rms.*', policy: batch_norm}]",
         "rms.running_var, which has no running_mean"},
        {"buffers=[{match: bn.running_var, policy: batch_norm}]", "when for bn.running_mean"},
        {"buffers=[{match: '*n', policy: batch_norm, every: 2}, {match: 'bn.*', policy: "
         "batch_norm}]",
         "when for bn.running_mean"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        expect_error(model_check_policies(&model, with(cases[i][0]), &error), cases[i][1]);

    const struct settings *settings = with("buffers=[{match: 'bn.*', policy: batch_norm}]");
    tensors[MEAN].shape = &five;
    expect_error(model_check_policies(&model, settings, &error),
                 "another size than bn.running_mean");
    tensors[MEAN].kind = KIND__IGNORED;
    expect_error(model_check_policies(&model, settings, &error), "which has no running_mean");
}

Test(policies, what_share_0_sends_must_fit_a_message) {
    tensors[FLAGS].shape = (uint64_t[]){300 * MIB};
    cr_expect(model_check_policies(&model, with("buffers=[]"), &error));
    expect_error(
        model_check_policies(&model, with("buffers=[{match: flags, policy: max}]"), &error),
        "larger than 512 MiB");
}

Test(policies, a_part_is_used_only_if_something_is_in_it) {
    const char *late = "buffers=[{match: '*', policy: first, when: before_forward}]";
    cr_expect_eq(model_value_parts(&model, with("buffers=[]")), 3);
    cr_expect_eq(model_value_parts(&model, with(late)), 1U << VALUES_LATE);
    model.n_tensors = LOSS;
    cr_expect_eq(model_value_parts(&model, with("buffers=[]")), 1U << VALUES_EARLY);
}

Test(policies, a_reload_cannot_change_what_is_local) {
    static struct settings before;
    before = *with("buffers=[{match: cache, policy: local}]");
    const char *cases[][2] = {
        {"buffers=[]", "cache would stop being local"},
        {"buffers=[{match: 'c*', policy: max}, {match: cache, policy: local}]", "cache would stop"},
        {"buffers=[{match: '[cf]*', policy: local}]", "flags would become local"},
        {"buffers=[{match: cache, policy: local}, {match: flags, policy: mean}]", "which is BOOL"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        expect_error(model_check_reload(&model, &before, with(cases[i][0]), &error), cases[i][1]);
        expect_error(model_check_reload(NULL, &before, with(cases[i][0]), &error), "are local");
    }
    const char *harmless = "buffers=[{match: flags, policy: max}, {match: 'cach?', policy: local}]";
    cr_expect(model_check_reload(&model, &before, with(harmless), &error), "%s", error.text);
    cr_expect(model_check_reload(NULL, &before, &before, &error));
}
