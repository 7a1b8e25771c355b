#include "services/reducer/archive.h"

#include "tests/support/scratch.h"

#define FOLDER "run/checkpoints"

static struct loop *loop;
static struct archive *archive;
static struct error error;
static struct {
    struct stamp stamp;
    struct error failure;
} reports[16];
static size_t report_count;

static void saved(void *context, struct stamp stamp, const char *failure) {
    (void)context;
    reports[report_count].stamp = stamp;
    SET_TEXT(reports[report_count].failure.text, failure);
    report_count++;
}

static struct block *loaded_image;

static void on_loaded(void *context, struct stamp stamp, struct block *image, const char *failure) {
    loaded_image = image ? block_hold(image) : NULL;
    saved(context, stamp, failure);
}

static void set_up(void) {
    scratch_enter();
    loop = loop_new(&error);
    archive = archive_new(loop, "run", &(struct archive_events){saved, on_loaded, NULL}, &error);
    cr_assert_not_null(archive, "%s", error.text);
}

static void tear_down(void) {
    archive_free(archive);
    loop_free(loop);
    scratch_leave();
}

TestSuite(archive, .init = set_up, .fini = tear_down, .timeout = 60);

/* Lets go of the image at once, so that the archive must hold it. */
static void save(uint64_t step, char filling, size_t bytes) {
    struct block *image = block_new(bytes);
    memset(image->data, filling, bytes);
    archive_save(archive, image, (struct stamp){0xab, step});
    block_drop(image);
}

static const char *await_report(size_t count) {
    while (report_count < count) {
        loop_turn(loop, -1);
        archive_tick(archive, UINT64_MAX);
    }
    return reports[count - 1].failure.text;
}

Test(archive, a_save_lies_under_its_temporary_name_and_is_private) {
    save(5, 'a', 3);
    cr_assert_str_empty(await_report(1));
    assert_listing(FOLDER, ".step-5-00000000000000ab.tmp");
    cr_assert_str_eq(text_of(FOLDER "/.step-5-00000000000000ab.tmp"), "aaa");
    cr_assert_eq(status_of(FOLDER "/.step-5-00000000000000ab.tmp").st_mode & ALLPERMS, 0600);
    cr_assert_eq(status_of(FOLDER).st_mode & ALLPERMS, 0700);
}

Test(archive, saves_are_reported_once_each_in_order_and_from_the_loop) {
    for (uint64_t step = 0; step < 10; step++)
        save(step, 'a', step ? 1 : MIB);
    cr_assert_eq(report_count, 0);
    await_report(10);
    archive_tick(archive, UINT64_MAX);
    cr_assert_eq(report_count, 10);
    for (uint64_t step = 0; step < 10; step++)
        cr_assert(stamp_equal(reports[step].stamp, (struct stamp){0xab, step}));
}

Test(archive, a_deleted_run_directory_is_made_again) {
    save(1, 'a', 1);
    await_report(1);
    remove_tree("run");
    save(2, 'b', 1);
    cr_assert_str_empty(await_report(2));
    assert_listing(FOLDER, ".step-2-00000000000000ab.tmp");
}

Test(archive, a_full_disk_is_reported_and_harms_no_file) {
    save(1, 'a', 3);
    await_report(1);
    append_text(FOLDER "/step-1.safetensors", "older");
    limit_file_bytes(4096);
    save(1, 'b', 5000);
    save(2, 'b', 5000);
    await_report(3);
    limit_file_bytes(RLIM_INFINITY);
    assert_mentions(reports[1].failure.text, "File too large");
    assert_mentions(reports[2].failure.text, "File too large");
    assert_listing(FOLDER, ".step-1-00000000000000ab.tmp step-1.safetensors");
    cr_assert_str_eq(text_of(FOLDER "/.step-1-00000000000000ab.tmp"), "aaa");
    cr_assert_str_eq(text_of(FOLDER "/step-1.safetensors"), "older");
    save(2, 'b', 5000);
    cr_assert_str_empty(await_report(4));
}

Test(archive, a_file_in_the_folders_place_is_reported) {
    append_text("run", "not a folder");
    save(1, 'a', 1);
    cr_assert_str_eq(await_report(1), "run is not a directory");
}

Test(archive, ending_lets_go_of_every_image) {
    struct block *image = block_new(KIB);
    memset(image->data, 0, image->bytes);
    for (uint64_t step = 0; step < 10; step++)
        archive_save(archive, image, (struct stamp){1, step});
    archive_free(archive);
    archive = NULL;
    loop_turn(loop, 0);
    cr_assert_eq(report_count, 0);
    cr_assert_eq(atomic_load(&image->holders), 1);
    block_drop(image);
}

Test(archive, a_checkpoint_opens_by_its_step) {
    cr_assert(directory_make(FOLDER, &error));
    append_text(FOLDER "/step-12.safetensors", "twelve");
    archive_load(archive, (struct stamp){1, 12});
    cr_assert_str_empty(await_report(1));
    struct block *image = loaded_image;
    cr_assert(image->bytes == 6 && image->descriptor >= 0 && !memcmp(image->data, "twelve", 6));
    block_drop(image);
    archive_load(archive, (struct stamp){1, 13});
    assert_mentions(await_report(2), "step-13.safetensors: No such file");
    cr_assert_null(loaded_image);
}
