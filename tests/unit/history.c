#include "services/membership/history.h"

#include <math.h>

#include "common/io/history_parts.h"
#include "common/io/history_tail.h"
#include "common/settings/scalars.h"
#include "services/membership/summary.h"
#include "tests/support/scratch.h"

#define RUN "runs/first"
#define LINES RUN "/history.jsonl"
#define CEILING RUN "/generation-ceiling"
#define METRIC(name_, value_) PART(Number, number, .name = (name_), .value = (value_))

static struct history *history;
static struct error error;

static bool reopen(void) {
    history_close(history);
    history = history_open(RUN, &error);
    return history != NULL;
}

static void set_up(void) {
    scratch_enter();
    cr_assert(reopen(), "%s", error.text);
}

static void tear_down(void) {
    history_close(history);
    scratch_leave();
}

TestSuite(history, .init = set_up, .fini = tear_down, .timeout = 60);

static struct stamp at(uint64_t generation, uint64_t step) {
    return (struct stamp){generation_make(generation, 4000000000), step};
}

static void commit(uint64_t generation, uint64_t step) {
    history_commit(history, at(generation, step), NULL, 0);
}

static void note(size_t text_bytes) {
    char *text = memset(allocate(text_bytes + 1, 1), 'x', text_bytes);
    history_event(history, "note", json_pack("{ss}", "text", text));
    free(text);
}

/* Every line must be whole, and be an object with a time, which is taken out. */
static json_t *read_lines(void) {
    json_t *lines = json_array();
    FILE *file = fopen(LINES, "r");
    char *text = NULL;
    size_t capacity = 0;
    for (ssize_t bytes; (bytes = getline(&text, &capacity, file)) > 0;) {
        json_t *line = json_loadb(text, bytes, JSON_REJECT_DUPLICATES, NULL);
        cr_assert(line && text[bytes - 1] == '\n', "%.200s", text);
        cr_assert_gt(json_real_value(json_object_get(line, "time")), 1e9);
        json_object_del(line, "time");
        json_array_append_new(lines, line);
    }
    free(text);
    fclose(file);
    return lines;
}

/* Takes the value. In `expected`, ' stands for ". */
static void assert_json(json_t *value, const char *expected) {
    char *text = json_dumps(value, JSON_COMPACT);
    cr_assert_not_null(text);
    for (char *quote = text; (quote = strchr(quote, '"'));)
        *quote = '\'';
    cr_assert_str_eq(text, expected, "found %s", text);
    free(text);
    json_decref(value);
}

static void assert_tail(uint64_t step, uint64_t generation) {
    uint64_t found_step = 99;
    uint64_t found_generation = 99;
    cr_assert(history_tail(RUN, &found_step, &found_generation));
    cr_assert_eq(found_step, step);
    cr_assert_eq(found_generation, generation);
}

Test(history, a_new_directory_is_private_and_at_zero) {
    cr_assert(stamp_equal(history_position(history), (struct stamp){0}));
    cr_assert_eq(history_generation_ceiling(history), 0);
    cr_assert_eq(status_of(RUN).st_mode & ALLPERMS, 0700);
    cr_assert_eq(status_of(LINES).st_mode & ALLPERMS, 0600);
    cr_assert(reopen());
    cr_assert_eq(history_generation_ceiling(history), 0);
    assert_json(read_lines(), "[{'event':'history','format':1}]");
}

Test(history, a_directory_in_use_is_refused) {
    cr_assert_null(history_open(RUN, &error));
    assert_mentions(error.text, RUN " is in use");
    cr_assert(reopen());
}

Test(history, lines_are_as_documented) {
    commit(1, 1);
    Number *metrics[] = {METRIC("loss", 0.25), METRIC("nan", NAN), METRIC("low", -INFINITY)};
    history_commit(history, at(1, 2), metrics, COUNT_OF(metrics));
    history_resume(history, at(1, 1), 1);
    history_event(history, "plan", json_pack("{si s[s]}", "generation", 2, "workers", "a"));
    history_event(history, "empty", json_object());
    history_event(history, "none", NULL);
    assert_json(read_lines(),
                "[{'event':'history','format':1},"
                "{'event':'commit','step':1,'generation':1,'tag':4000000000},"
                "{'event':'commit','step':2,'generation':1,'tag':4000000000,"
                "'metrics':{'loss':0.25,'nan':null,'low':null}},"
                "{'event':'resume','step':1,'generation':1,'tag':4000000000,'steps_lost':1},"
                "{'event':'plan','generation':2,'workers':['a']},"
                "{'event':'empty'},{'event':'none'}]");
}

Test(history, any_name_and_any_number_of_a_metric_come_back) {
    char ascii[128] = "";
    for (int i = 1; i < 128; i++)
        ascii[i - 1] = i;
    Number *metrics[] = {METRIC(ascii, 0.1), METRIC("損失 %s\\", -1.7976931348623157e308),
                         METRIC("", 4.9e-324), METRIC("whole", 9.9e16), METRIC("more", 1e19)};
    history_commit(history, at(1, 1), metrics, COUNT_OF(metrics));
    json_t *lines = read_lines();
    json_t *found = json_object_get(json_array_get(lines, 1), "metrics");
    for (size_t i = 0; i < COUNT_OF(metrics); i++)
        cr_assert_eq(json_number_value(json_object_get(found, metrics[i]->name)),
                     metrics[i]->value);
    json_decref(lines);
}

Test(history, the_position_is_the_last_commit_or_resume) {
    commit(1, 7);
    for (size_t bytes = 950; bytes < 1050; bytes++)
        note(bytes);
    note(200 * KIB);
    append_text(LINES, "\nnot JSON\n[]\n{\"event\":\"commit\"}\n");
    cr_assert(reopen() && stamp_equal(history_position(history), at(1, 7)));
    history_resume(history, at(1, 4), 3);
    cr_assert(stamp_equal(history_position(history), at(1, 7)));
    cr_assert(reopen() && stamp_equal(history_position(history), at(1, 4)));
}

Test(history, a_line_torn_at_any_byte_is_mended_away) {
    commit(1, 1);
    off_t whole_bytes = status_of(LINES).st_size;
    commit(1, 2);
    char *line = copy_text(text_of(LINES) + whole_bytes);
    cr_assert_eq(truncate(LINES, whole_bytes), 0);
    for (size_t bytes = 1; bytes < strlen(line); bytes++) {
        append_bytes(LINES, line, bytes);
        assert_tail(1, 1);
        cr_assert(reopen() && stamp_equal(history_position(history), at(1, 1)));
        cr_assert_eq(status_of(LINES).st_size, whole_bytes);
    }
    free(line);
    cr_assert_eq(truncate(LINES, 5), 0);
    cr_assert(reopen());
    assert_json(read_lines(), "[{'event':'history','format':1}]");
}

static void assert_refused_and_unchanged(const char *text, const char *cause) {
    cr_assert_eq(unlink(LINES), 0);
    append_text(LINES, text);
    cr_assert_not(reopen());
    assert_mentions(error.text, cause);
    cr_assert_str_eq(text_of(LINES), text);
}

Test(history, a_later_format_or_a_strangers_file_is_refused) {
    assert_refused_and_unchanged("{\"event\":\"history\",\"format\":2}\n{\"ev", "format 2");
    assert_refused_and_unchanged("{\"command\":\"ls\"}", "not a history that reknit wrote");
}

Test(history, only_a_commit_of_that_very_stamp_is_found) {
    for (uint64_t step = 1; step <= 50; step++)
        commit(1, step);
    history_resume(history, at(2, 20), 30);
    commit(3, 21);
    note(10);
    cr_assert(history_has_commit(history, at(1, 1)));
    cr_assert(history_has_commit(history, at(1, 50)));
    cr_assert(history_has_commit(history, at(3, 21)));
    cr_assert_not(history_has_commit(history, at(1, 0)));
    cr_assert_not(history_has_commit(history, at(1, 51)));
    cr_assert_not(history_has_commit(history, at(2, 20)));
    cr_assert_not(history_has_commit(history, at(3, 22)));
    cr_assert_not(history_has_commit(history, (struct stamp){generation_make(3, 1), 21}));
}

Test(history, the_tail_tells_the_step_and_the_generation_without_the_lock) {
    uint64_t unused = 0;
    cr_assert_not(history_tail("elsewhere", &unused, &unused));
    assert_tail(0, 0);
    history_resume(history, at(2, 5), 0);
    assert_tail(5, 2);
    commit(4, 6);
    note(10);
    assert_tail(6, 4);
    history_resume(history, at(2, 5), 1);
    assert_tail(5, 4);
    history_event(history, "plan", json_pack("{si}", "generation", 7));
    assert_tail(5, 7);
}

Test(history, generations_are_reserved_a_hundred_at_a_time) {
    for (uint64_t number = 1; number <= 100; number++)
        cr_assert(history_claim_generation(history, number, &error));
    cr_assert_eq(history_generation_ceiling(history), 0);
    cr_assert(reopen());
    cr_assert_eq(history_generation_ceiling(history), 100);
    cr_assert(history_claim_generation(history, 101, &error) && reopen());
    cr_assert_eq(history_generation_ceiling(history), 200);
}

Test(history, a_damaged_ceiling_is_refused_and_a_lost_one_comes_from_the_lines) {
    commit(42, 1);
    append_text(CEILING, "x");
    cr_assert_not(reopen());
    assert_mentions(error.text, "generation-ceiling is damaged");
    cr_assert_eq(unlink(CEILING), 0);
    cr_assert(reopen());
    cr_assert_eq(history_generation_ceiling(history), 42);
}

Test(history, on_a_full_disk_lines_wait_and_swaps_go_on) {
    off_t limit = status_of(LINES).st_size + 150; /* within the second commit */
    limit_file_bytes(limit);
    for (uint64_t step = 1; step <= 5; step++)
        commit(1, step);
    bool claimed = history_claim_generation(history, 5000, &error);
    limit_file_bytes(RLIM_INFINITY);
    cr_assert(claimed);
    cr_assert_eq(status_of(LINES).st_size, limit);
    assert_tail(1, 1);
    for (uint64_t step = 1; step <= 6; step++)
        cr_assert_eq(history_has_commit(history, at(1, step)), step <= 5);

    commit(1, 6);
    json_t *lines = read_lines();
    cr_assert_eq(json_array_size(lines), 7);
    for (json_int_t step = 1; step <= 6; step++)
        cr_assert_eq(json_integer_value(json_object_get(json_array_get(lines, step), "step")),
                     step);
    json_decref(lines);
}

Test(history, waiting_lines_are_bounded_and_the_latest_follow_at_closing) {
    char *name = memset(allocate(MIB + 1, 1), 'x', MIB);
    limit_file_bytes(status_of(LINES).st_size + 10);
    for (uint64_t step = 1; step <= 65; step++)
        history_commit(history, at(1, step), (Number *[]){METRIC(name, 1)}, 1);
    limit_file_bytes(RLIM_INFINITY);
    free(name);
    cr_assert(reopen() && stamp_equal(history_position(history), at(1, 65)));
    cr_assert_lt((size_t)status_of(LINES).st_size, 40 * MIB);
    assert_mentions(text_of(LINES), "\"step\":1,");
}

Test(history, the_summary_is_replaced_whole_or_not_at_all) {
    static const char expected[] =
        "{'format':1,'steps':600,'digest':'abc','generations':3,'accuracy':0.875,'odd':null}";
    Number *metrics[] = {METRIC("accuracy", 0.875), METRIC("steps", 1), METRIC("odd", NAN)};
    cr_assert(
        summary_write(RUN, (&(struct summary){600, 3, "abc", metrics, COUNT_OF(metrics)}), &error));
    assert_json(json_load_file(RUN "/summary.json", JSON_REJECT_DUPLICATES, NULL), expected);

    limit_file_bytes(10);
    bool replaced = summary_write(RUN, (&(struct summary){700, 4, "def", NULL, 0}), &error);
    limit_file_bytes(RLIM_INFINITY);
    cr_assert_not(replaced);
    assert_json(json_load_file(RUN "/summary.json", 0, NULL), expected);

    cr_assert(summary_remove(RUN, &error));
    cr_assert(summary_remove(RUN, &error));
    assert_listing(RUN, "generation-ceiling history.jsonl membership.lock");
}

Test(history, summary_keeps_metrics_only_of_identical_state) {
    Number *first[] = {METRIC("accuracy", 0.5), METRIC("bleu", 0.25)};
    Number *second[] = {METRIC("accuracy", 0.75)};
    cr_assert(summary_write(RUN, (&(struct summary){6, 1, "abc", first, 2}), &error));
    cr_assert(summary_write(RUN, (&(struct summary){6, 1, "abc", second, 1}), &error));
    assert_json(
        json_load_file(RUN "/summary.json", 0, NULL),
        "{'format':1,'steps':6,'digest':'abc','generations':1,'accuracy':0.75,'bleu':0.25}");
    cr_assert(summary_write(RUN, (&(struct summary){6, 1, "def", NULL, 0}), &error));
    assert_json(json_load_file(RUN "/summary.json", 0, NULL),
                "{'format':1,'steps':6,'digest':'def','generations':1}");
}

Test(history, a_deleted_run_directory_is_survived) {
    remove_tree("runs");
    commit(1, 1);
    cr_assert(history_has_commit(history, at(1, 1)));
    cr_assert(history_claim_generation(history, 2, &error));
    cr_assert(summary_write(RUN, (&(struct summary){1, 2, "abc", NULL, 0}), &error), "%s",
              error.text);
    assert_listing(RUN, "summary.json");
}

/* ---- Rotation */

#define PARTS RUN "/" HISTORY_FOLDER

enum { SMALL_BYTES = 4096 };

static void reopen_limited(size_t max_bytes, size_t keep) {
    cr_assert(reopen() && history_limit(history, max_bytes, keep, &error), "%s", error.text);
}

static void commit_range(uint64_t generation, uint64_t first, uint64_t last) {
    for (uint64_t step = first; step <= last; step++)
        commit(generation, step);
}

/* Commits as their steps, with a run of them as FIRST-LAST, and other events by name. */
struct story {
    char text[2048];
    uint64_t step;
    bool in_run;
};

static void tell_line(void *context, const char *text, size_t bytes) {
    struct story *story = context;
    json_t *line = json_loadb(text, bytes, 0, NULL);
    const char *event = json_string_value(json_object_get(line, "event"));
    cr_assert(event, "%s", text);
    struct stamp stamp;
    if (history_line_stamp(line, "commit", &stamp)) {
        bool follows = story->step && stamp.step == story->step + 1;
        if (follows && story->in_run)
            *strrchr(story->text, '-') = '\0';
        text_append(story->text, sizeof story->text, follows ? "-%zu" : " %zu", stamp.step);
        story->step = stamp.step;
        story->in_run = follows;
    } else if (strcmp(event, "history") != 0) {
        text_append(story->text, sizeof story->text, " %s", event);
        story->step = 0;
    }
    json_decref(line);
}

static const char *story_at(uint64_t stride) {
    static struct story story;
    story = (struct story){0};
    cr_assert(history_read(RUN, stride, tell_line, &story, &error), "%s", error.text);
    return story.text + 1;
}

#define assert_story(stride, expected) cr_assert_str_eq(story_at(stride), expected)

Test(history, rotation_loses_nothing_and_a_search_crosses_it) {
    reopen_limited(SMALL_BYTES, 100);
    commit_range(1, 1, 300);
    cr_assert_lt(status_of(LINES).st_size, SMALL_BYTES + 200);
    assert_story(1, "1-300");
    cr_assert(reopen() && stamp_equal(history_position(history), at(1, 300)));
    for (uint64_t step = 1; step <= 300; step += 13)
        cr_assert(history_has_commit(history, at(1, step)));
    cr_assert_not(history_has_commit(history, at(1, 0)) || history_has_commit(history, at(2, 5)));
}

Test(history, a_rotation_that_was_interrupted_repeats_and_loses_nothing) {
    commit_range(1, 1, 50);
    append_text(LINES ".draft", "{\"event\":\"commit\",\"time\":1,\"step\":51,\"gener");
    cr_assert(mkdir(PARTS, 0700) == 0 && link(LINES, PARTS "/part-000001.jsonl") == 0);
    assert_story(1, "1-50");
    assert_tail(50, 1);
    reopen_limited(SMALL_BYTES, 100);
    commit(1, 51);
    assert_story(1, "1-51");
    assert_listing(PARTS, "part-000001.jsonl");
    cr_assert_eq(access(LINES ".draft", F_OK), -1);
}

Test(history, a_new_file_that_a_power_cut_emptied_leaves_the_position_to_the_last_part) {
    commit_range(1, 1, 50);
    reopen_limited(SMALL_BYTES, 1);
    commit(1, 51);
    cr_assert_eq(truncate(LINES, 0), 0);
    assert_tail(50, 1);
    cr_assert(reopen() && stamp_equal(history_position(history), at(1, 50)));
}

Test(history, a_rotation_that_fails_costs_no_line) {
    append_text(PARTS, "in the way");
    reopen_limited(SMALL_BYTES, 1);
    commit_range(1, 1, 100);
    assert_story(1, "1-100");
    cr_assert_eq(unlink(PARTS), 0);
    commit_range(1, 101, 150);
    assert_story(1, "1-150");
    assert_listing(PARTS, "part-000001.jsonl");
}

Test(history, thinning_keeps_events_their_neighbours_and_the_end_of_a_recovery) {
    commit_range(1, 1, 40);
    history_event(history, "checkpoint", json_pack("{si}", "step", 39));
    history_event(history, "checkpoint", json_pack("{si}", "step", 40));
    commit_range(1, 41, 70);
    history_resume(history, at(1, 40), 30);
    commit_range(2, 41, 100);
    assert_story(32, "1 32 40 checkpoint 64 70 resume 41 64 71 96 100");
}

Test(history, older_parts_are_thinned_into_one_whatever_a_crash_has_left) {
    reopen_limited(4 * SMALL_BYTES, 1);
    commit_range(1, 1, 100);
    note(1);
    commit_range(1, 101, 600);
    cr_assert(reopen());
    assert_listing(PARTS, "part-000003.jsonl thinned-000002.jsonl");
    char *before = copy_text(story_at(1));
    assert_mentions(before, " 100 note 101 ");
    assert_mentions(before, " 377-600");

    append_text(PARTS "/part-000002.jsonl", "superseded\n");
    append_text(PARTS "/thinned-000001.jsonl", "superseded\n");
    append_text(PARTS "/thinned-000003.jsonl.a1b2c3", "a draft\n");
    append_text(PARTS "/part-000001.jsonl.gz", "the user's\n");
    assert_story(1, before);
    free(before);
    reopen_limited(4 * SMALL_BYTES, 1);
    commit_range(1, 601, 800);
    cr_assert(reopen());
    assert_listing(PARTS, "part-000001.jsonl.gz part-000004.jsonl thinned-000003.jsonl");
}

Test(history, events_alone_cannot_outgrow_the_limit) {
    reopen_limited(SMALL_BYTES, 1);
    for (uint64_t step = 1; step <= 20; step++) {
        note(SMALL_BYTES / 3);
        commit(1, step);
    }
    cr_assert(reopen());
    assert_listing(PARTS, "part-000006.jsonl thinned-000005.jsonl");
    cr_assert_leq(status_of(PARTS "/thinned-000005.jsonl").st_size, SMALL_BYTES);
    assert_story(1, "13 note 14 note 15 note 16 note 17 note 18 note 19 note 20");
}
