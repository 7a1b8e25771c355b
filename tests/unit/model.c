#include <criterion/criterion.h>

#include "tests/support/model_cases.h"

static struct error error;
static struct sample_model ours, theirs;

/* weight F32[3, 4], count I64[], moment BF16[5], loss. */
static void declare(struct sample_model *sample) {
    *sample = (struct sample_model){.shapes = {{3, 4}, {0}, {5}},
                                    .names = {"weight", "count", "moment", "loss"}};
    const Tensor tensors[] = {{.kind = KIND__PARAM, .dtype = DTYPE_F32, .n_shape = 2},
                              {.kind = KIND__BUFFER, .dtype = DTYPE_I64},
                              {.kind = KIND__STATE, .dtype = DTYPE_BF16, .n_shape = 1},
                              {.kind = KIND__METRIC, .dtype = DTYPE_F64}};
    sample->model = (Model){.tensors = sample->pointers, .n_tensors = 4, .samples = 100};
    for (size_t i = 0; i < COUNT_OF(tensors); i++) {
        sample->tensors[i] = tensors[i];
        sample->tensors[i].name = sample->names[i];
        sample->tensors[i].shape = sample->shapes[i];
        sample->pointers[i] = &sample->tensors[i];
    }
}

static void declare_both(void) {
    declare(&ours);
    declare(&theirs);
}

TestSuite(model, .init = declare_both, .timeout = 60);

/* Takes the change that the caller has made to their model, and undoes it. */
static void assert_refused(const char *cause) {
    cr_assert_not(model_check(&theirs.model, &error), "accepted despite: %s", cause);
    cr_assert_not_null(strstr(error.text, cause), "\"%s\" lacks \"%s\"", error.text, cause);
    declare(&theirs);
}

Test(model, refuses_bad_names) {
    static char too_long[MAX_TENSOR_NAME_BYTES + 1];
    memset(too_long, 'a', MAX_TENSOR_NAME_BYTES);
    char *names[] = {"", "__metadata__", "\xff", too_long};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        theirs.tensors[1].name = names[i];
        assert_refused("a tensor's name must be");
    }
    theirs.tensors[3].name = "weight";
    assert_refused("weight is declared twice");
    theirs.tensors[1].name = too_long + 1;
    cr_assert(model_check(&theirs.model, &error), "%s", error.text);
}

Test(model, refuses_bad_types) {
    theirs.tensors[1].dtype = DTYPE_COUNT;
    assert_refused("count has an unknown kind or type");
    theirs.tensors[1].kind = KIND__IGNORED + 1;
    assert_refused("count has an unknown kind or type");
    theirs.tensors[0].dtype = DTYPE_I32;
    assert_refused("weight is I32, which cannot have a gradient");
    theirs.tensors[3].n_shape = 1;
    assert_refused("metric loss is not one F64");
}

Test(model, refuses_bad_sizes) {
    theirs.tensors[0].n_shape = MAX_DIMENSIONS + 1;
    assert_refused("more than 8 dimensions");
    theirs.shapes[0][1] = (uint64_t)-1;
    assert_refused("weight has a negative size");
    theirs.shapes[0][0] = theirs.shapes[0][1] = (uint64_t)1 << 32;
    assert_refused("larger than 4 TiB");
    theirs.shapes[2][0] = (uint64_t)1 << 41;
    assert_refused("the model is larger than 4 TiB");
    theirs.tensors[2].kind = KIND__BUFFER;
    theirs.shapes[2][0] = GIB;
    assert_refused("buffers are larger than 512 MiB");
    theirs.shapes[0][0] = 0;
    assert_refused("no parameter to train");
    theirs.model.n_tensors = MAX_TENSORS + 1;
    assert_refused("more than 1048576 tensors");
}

Test(model, counts_state_without_metrics) {
    cr_assert_eq(model_state_bytes(&ours.model), 48 + 8 + 10);
    cr_assert(model_has_values(&ours.model));
    ours.model.n_tensors = 1;
    cr_assert_not(model_has_values(&ours.model));
}

static void assert_differs(bool in_state, const char *explanation) {
    cr_assert_neq(model_digest(&ours.model), model_digest(&theirs.model));
    cr_assert_eq(model_state_digest(&ours.model) != model_state_digest(&theirs.model), in_state);
    model_explain_difference(&ours.model, &theirs.model, &error);
    cr_assert_str_eq(error.text, explanation);
    declare(&theirs);
}

Test(model, any_difference_changes_the_digest_and_is_named) {
    cr_assert_eq(model_digest(&ours.model), model_digest(&theirs.model));
    theirs.shapes[0][0] = 4;
    theirs.shapes[0][1] = 3;
    assert_differs(true,
                   "it declares parameter weight F32[4, 3] where the job has parameter weight "
                   "F32[3, 4]");
    theirs.tensors[1].kind = KIND__STATE;
    assert_differs(true, "it declares state count I64[] where the job has buffer count I64[]");
    theirs.tensors[2].dtype = DTYPE_F16;
    assert_differs(true, "it declares state moment F16[5] where the job has state moment BF16[5]");
    theirs.tensors[1].name = "steps";
    assert_differs(true, "it declares buffer steps I64[] where the job has buffer count I64[]");
    theirs.model.samples = 99;
    assert_differs(true, "its data set has 99 samples and the job's has 100");
    theirs.model.n_tensors = 3;
    assert_differs(false, "it declares nothing where the job has metric loss F64[]");
}

Test(model, the_digest_in_old_checkpoints_stays_valid) {
    uint64_t digest = model_state_digest(&ours.model);
    cr_assert_eq(digest, 0xd0a553ce414ba53dU, "it is now %#llx", (unsigned long long)digest);
}

Test(model, a_range_is_tiled_by_pieces_of_state) {
    for (uint64_t seed = 0; seed < 500; seed++) {
        uint64_t random = seed;
        const Model *model = random_model(&ours, &random);
        cr_assert(model_check(model, &error), "%s", error.text);
        uint64_t total = model_state_bytes(model);
        uint64_t offset = random_below(&random, total + 1);
        uint64_t bytes = seed % 4 ? random_below(&random, total) : UINT64_MAX;
        uint64_t reached = offset;
        struct state_range range = {.model = model, .offset = offset, .bytes = bytes};
        while (state_range_next(&range)) {
            const Tensor *tensor = model->tensors[range.tensor];
            const Model earlier = {.tensors = model->tensors, .n_tensors = range.tensor};
            cr_assert(tensor_is_state(tensor) && range.piece_bytes);
            cr_assert_leq(range.piece_offset + range.piece_bytes, tensor_bytes(tensor));
            cr_assert_eq(model_state_bytes(&earlier) + range.piece_offset, reached);
            reached += range.piece_bytes;
        }
        cr_assert_eq(reached - offset, MIN(bytes, total - offset));
    }
}

Test(model, only_copies_the_types_that_it_cannot_merge) {
    struct settings settings;
    for (enum dtype dtype = DTYPE_I8; dtype < DTYPE_COUNT; dtype++) {
        theirs.tensors[1].dtype = dtype;
        cr_assert(model_check(&theirs.model, &error), "%s", error.text);
        cr_assert(settings_parse(&settings, "", &error));
        cr_assert(model_check_policies(&theirs.model, &settings, &error), "%s", error.text);
        for (const char *const *policy = (const char *[]){"mean", "max", "delta", NULL}; *policy;
             policy++) {
            char text[64];
            snprintf(text, sizeof text, "buffers: [{match: count, policy: %s}]", *policy);
            cr_assert(settings_parse(&settings, text, &error), "%s", error.text);
            cr_assert_not(model_check_policies(&theirs.model, &settings, &error), "%s", text);
        }
        theirs.tensors[0].dtype = dtype;
        assert_refused("cannot have a gradient");
    }
}
