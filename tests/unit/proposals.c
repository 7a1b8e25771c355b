#include "tests/support/image_cases.h"

static struct error error;
static struct settings settings;
static Model *model;

static void set_up(void) {
    cr_assert(settings_parse(&settings, "", &error));
    model = awkward_model();
}

static void tear_down(void) {
    wire_free(model);
}

TestSuite(proposals, .init = set_up, .fini = tear_down, .timeout = 60);

/* Valid until the next call. */
static const Model *proposing(char *key, char *value) {
    static Proposal proposal, *pointer = &proposal;
    static Model proposer;
    proposal = *PART(Proposal, proposal, .key = key, .value = value);
    proposer = *model;
    proposer.proposals = &pointer;
    proposer.n_proposals = 1;
    return &proposer;
}

Test(proposals, decide_the_schedule) {
    struct schedule schedule;
    cr_assert(schedule_of_model(&schedule, &settings, proposing("steps", "17"), &error));
    cr_assert_eq(schedule.steps, 17);
    cr_assert(
        schedule_of_model(&schedule, &settings, proposing("batch.mode", "per_worker"), &error));
    cr_assert(schedule.is_per_worker && !schedule_known_steps(&schedule));
}

Test(proposals, give_way_to_what_the_user_named_and_are_still_checked) {
    const struct settings_sources sources = {.overrides = (const char *[]){"seed=3"},
                                             .override_count = 1};
    cr_assert(settings_resolve(&settings, &sources, &error), "%s", error.text);
    cr_assert(settings_propose(&settings, "seed", "4", &error));
    cr_assert(settings_propose(&settings, "steps", "5", &error));
    cr_assert(settings.seed == 3 && settings.steps == 5);
    cr_assert_not(settings_propose(&settings, "seed", "many", &error));
}

Test(proposals, of_tuning_give_way_to_a_reload) {
    const Model *proposer = proposing("reducer.bucket_size", "1KiB");
    model_apply_proposals(proposer, &settings);
    cr_assert_eq(settings.reducer.bucket_bytes, 1024);
    cr_assert(settings_parse(&settings, "reducer: {bucket_size: 2KiB}", &error));
    model_apply_proposals(proposer, &settings);
    cr_assert_eq(settings.reducer.bucket_bytes, 2048);
}

Test(proposals, are_refused_unless_a_trainer_may_make_them) {
    cr_assert(model_check(proposing("batch.size", "64"), &error), "%s", error.text);
    cr_assert_not(model_check(proposing("workers.count", "2"), &error));
    cr_assert_not(model_check(proposing("batch.size", "large"), &error));
    cr_assert_not(model_check(proposing("batch.nothing", "1"), &error));
}

Test(proposals, must_be_alike_on_all_workers_but_not_in_a_checkpoint) {
    const Model *proposer = proposing("steps", "17");
    cr_assert_neq(model_digest(proposer), model_digest(model));
    cr_assert_eq(model_state_digest(proposer), model_state_digest(model));
    model_explain_difference(model, proposer, &error);
    cr_assert_not_null(strstr(error.text, "proposes steps 17"), "%s", error.text);
}
