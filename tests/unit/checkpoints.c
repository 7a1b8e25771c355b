#include "services/membership/checkpoints.h"

#include "common/io/checkpoint_files.h"
#include "tests/support/image_cases.h"
#include "tests/support/scratch.h"

#define FOLDER "run/checkpoints"

static Model *model;
static struct checkpoints *checkpoints;
static struct error error;
static char damage[4096];

static void damaged(void *context, const char *file, const char *cause) {
    (void)context;
    size_t used = strlen(damage);
    snprintf(damage + used, sizeof damage - used, "%s: %s\n", file, cause);
}

static bool reopen(void) {
    checkpoints_free(checkpoints);
    checkpoints = checkpoints_open("run", damaged, NULL, &error);
    return checkpoints != NULL;
}

/* Waits for the work in the background, without the cleaning that opening does. */
static void finish(void) {
    checkpoints_free(checkpoints);
    checkpoints = NULL;
}

static void set_up(void) {
    scratch_enter();
    model = awkward_model();
    cr_assert(reopen(), "%s", error.text);
}

static void tear_down(void) {
    finish();
    wire_free(model);
    scratch_leave();
}

TestSuite(checkpoints, .init = set_up, .fini = tear_down, .timeout = 60);

static struct block *image_at(uint64_t generation, uint64_t step) {
    struct image_label label = label_at(model, stamp_at(generation, step));
    return blank_image(model, &label);
}

/* Takes the image. */
static void store(const char *path, struct block *image) {
    append_bytes(path, image->data, image->bytes);
    block_drop(image);
}

static void save(uint64_t generation, uint64_t step) {
    char *path = checkpoint_temporary_path(FOLDER, stamp_at(generation, step));
    store(path, image_at(generation, step));
    free(path);
}

static bool adopt(uint64_t generation, uint64_t step, uint64_t keep) {
    struct image_label label = label_at(model, stamp_at(generation, step));
    return checkpoints_adopt(checkpoints, &label, keep, &error);
}

static void add(uint64_t generation, uint64_t step, uint64_t keep) {
    save(generation, step);
    cr_assert(adopt(generation, step, keep), "%s", error.text);
}

static bool best_is(uint64_t generation, uint64_t step) {
    const struct image_label *best = checkpoints_best(checkpoints);
    return best && stamp_equal(best->stamp, stamp_at(generation, step));
}

Test(checkpoints, a_new_folder_is_private_and_empty) {
    cr_assert_null(checkpoints_best(checkpoints));
    cr_assert_eq(status_of(FOLDER).st_mode & ALLPERMS, 0700);
}

Test(checkpoints, the_best_few_are_kept) {
    for (uint64_t step = 8; step <= 12; step++)
        add(1, step, 2);
    cr_assert(best_is(1, 12));
    finish();
    assert_listing(FOLDER, "step-11.safetensors step-12.safetensors");
}

Test(checkpoints, they_rank_by_stamp_and_not_by_step) {
    add(1, 100, 9);
    add(1, 200, 9);
    add(2, 50, 9);
    cr_assert(best_is(2, 50));
    cr_assert(reopen() && best_is(2, 50));
    add(2, 60, 3);
    finish();
    assert_listing(FOLDER, "step-50.safetensors step-60.safetensors step-200.safetensors");
}

Test(checkpoints, of_two_of_one_step_the_higher_stamp_stays) {
    add(1, 100, 9);
    add(3, 100, 9);
    add(2, 100, 9);
    finish();
    assert_listing(FOLDER, "step-100.safetensors");
    cr_assert(reopen() && best_is(3, 100));
}

Test(checkpoints, a_stamp_may_be_saved_and_reported_twice) {
    add(1, 100, 9);
    add(1, 100, 9);
    cr_assert(adopt(1, 100, 9));
    checkpoints_discard(checkpoints, stamp_at(1, 100), "bad");
    cr_assert_null(checkpoints_best(checkpoints));
}

/* Each adoption here retires the very name that the next one gives anew. */
Test(checkpoints, a_late_removal_spares_a_new_file_of_the_same_name) {
    enum { LAST = 40 };
    for (uint64_t generation = 1; generation <= LAST; generation++)
        save(generation, generation % 2);
    for (uint64_t generation = 1; generation <= LAST; generation++)
        cr_assert(adopt(generation, generation % 2, 1), "%s", error.text);
    finish();
    assert_listing(FOLDER, "step-0.safetensors");
    cr_assert(reopen() && best_is(LAST, 0));
}

Test(checkpoints, a_failed_adoption_changes_nothing) {
    add(1, 10, 1);
    cr_assert_not(adopt(1, 20, 1));
    assert_mentions(error.text, "step-20.safetensors");
    cr_assert_not(adopt(2, 10, 1));
    cr_assert(best_is(1, 10));
    finish();
    assert_listing(FOLDER, "step-10.safetensors");
}

Test(checkpoints, temporary_files_go_when_abandoned_or_outdated) {
    save(1, 5);
    append_text(FOLDER "/.step-6-00000001fedcba98.tmp.a1B2c3", "a draft");
    save(2, 8);
    save(2, 9);
    checkpoints_abandon(checkpoints, stamp_at(2, 8));
    add(2, 7, 1);
    finish();
    assert_listing(FOLDER, ".step-9-00000002fedcba98.tmp step-7.safetensors");
    cr_assert(reopen());
    assert_listing(FOLDER, "step-7.safetensors");
}

Test(checkpoints, other_files_are_left_alone) {
    static const char *const names[] = {".step-1-notes.tmp",
                                        "best.safetensors",
                                        "step-.safetensors",
                                        "step--1.safetensors",
                                        "step-007.safetensors",
                                        "step-3.safetensors.bak",
                                        "step-99999999999999999999999.safetensors"};
    cr_assert_eq(chdir(FOLDER), 0);
    for (size_t i = 0; i < COUNT_OF(names); i++)
        append_text(names[i], "mine");
    cr_assert_eq(chdir("../.."), 0);
    cr_assert(reopen());
    add(1, 7, 1);
    add(1, 8, 1);
    finish();
    cr_assert_eq(chdir(FOLDER), 0);
    for (size_t i = 0; i < COUNT_OF(names); i++)
        cr_assert_str_eq(text_of(names[i]), "mine");
    cr_assert_str_empty(damage);
}

Test(checkpoints, damaged_files_are_set_aside_and_the_one_before_is_best) {
    add(1, 1, 9);
    append_text(FOLDER "/step-2.safetensors", "");
    struct block *image = image_at(1, 3);
    image->bytes--;
    store(FOLDER "/step-3.safetensors", image);
    store(FOLDER "/step-4.safetensors", image_at(1, 5));
    image = image_at(1, 6);
    edit_image(image, "seed\":\"7", "seed\":\"6");
    store(FOLDER "/step-6.safetensors", image);
    cr_assert(reopen() && best_is(1, 1));
    assert_mentions(damage, "step-2.safetensors: it is truncated");
    assert_mentions(damage, "step-3.safetensors: it is truncated");
    assert_mentions(damage, "step-4.safetensors: its header is that of step 5");
    assert_mentions(damage, "step-6.safetensors: its label does not match");
    assert_listing(FOLDER, "step-1.safetensors step-2.safetensors.damaged "
                           "step-3.safetensors.damaged step-4.safetensors.damaged "
                           "step-6.safetensors.damaged");
}

Test(checkpoints, discarding_never_overwrites_earlier_damage) {
    append_text(FOLDER "/step-2.safetensors.damaged", "first");
    add(1, 1, 9);
    add(1, 2, 9);
    checkpoints_discard(checkpoints, stamp_at(2, 2), "of another stamp");
    cr_assert(best_is(1, 2));
    checkpoints_discard(checkpoints, stamp_at(1, 2), "a bad digest");
    cr_assert(best_is(1, 1));
    cr_assert_str_eq(damage, "step-2.safetensors: a bad digest\n");
    cr_assert_str_eq(text_of(FOLDER "/step-2.safetensors.damaged"), "first");
    assert_listing(FOLDER,
                   "step-1.safetensors step-2.safetensors.2.damaged step-2.safetensors.damaged");
}

static void assert_refused(const char *cause) {
    cr_assert_not(reopen());
    assert_mentions(error.text, FOLDER "/step-4.safetensors");
    assert_mentions(error.text, cause);
    cr_assert_str_empty(damage);
    cr_assert_eq(remove(FOLDER "/step-4.safetensors"), 0);
}

Test(checkpoints, what_we_cannot_judge_is_an_error_and_stays) {
    struct block *image = image_at(1, 4);
    edit_image(image, "format\":\"1", "format\":\"3");
    store(FOLDER "/step-4.safetensors", image);
    assert_refused("format 3");
    store(FOLDER "/step-4.safetensors",
          image_with_header("{\"w\":{\"dtype\":\"U8\",\"shape\":[],\"data_offsets\":[0,1]}}", 1));
    assert_refused("reknit did not write");
    cr_assert_eq(symlink("/nowhere/at/all", FOLDER "/step-4.safetensors"), 0);
    assert_refused("cannot be read");
}

Test(checkpoints, any_one_of_another_job_is_named) {
    struct image_label ours = label_at(model, (struct stamp){0});
    add(1, 2, 9);
    cr_assert(checkpoints_agree(checkpoints, &ours, &error));
    struct image_label other = label_at(model, stamp_at(1, 1));
    other.seed = 8;
    store(FOLDER "/step-1.safetensors", blank_image(model, &other));
    cr_assert(reopen());
    cr_assert_not(checkpoints_agree(checkpoints, &ours, &error));
    assert_mentions(error.text, "step-1.safetensors belongs to another job: its seed is 8");
}

Test(checkpoints, a_deleted_run_directory_is_survived) {
    add(1, 1, 9);
    add(1, 2, 9);
    cr_assert(reopen());
    remove_tree("run");
    cr_assert_not(adopt(1, 2, 1));
    checkpoints_abandon(checkpoints, stamp_at(1, 3));
    checkpoints_discard(checkpoints, stamp_at(1, 2), "gone");
    cr_assert(directory_make(FOLDER, &error));
    add(1, 4, 1);
    finish();
    assert_listing(FOLDER, "step-4.safetensors");
}
