/* The loader, the split of a recovery and the cleaning of text. tests/process/test_report.py parses
 * the files that are made of them. */
#include "common/report/report.h"

#include <math.h>

#include "common/base/basics.h"
#include "common/io/history_tail.h"
#include "common/report/text.h"
#include "tests/support/scratch.h"

#define LINE(time, event, fields) "{\"event\":\"" event "\",\"time\":" #time fields "}\n"
#define COMMIT(time, step) LINE(time, "commit", ",\"step\":" #step)
#define SWAP(time) LINE(time, "swap", "")
#define PLAN(time, generation, joiners)                                                            \
    LINE(time, "plan", ",\"generation\":" #generation ",\"joiners\":[" joiners "]")
#define TRANSFERRED(time, generation) LINE(time, "transferred", ",\"generation\":" #generation)
#define TRAINING SWAP(1) PLAN(2, 1, "") COMMIT(9, 4) COMMIT(10, 5)
#define UNKNOWN "\uFFFD"

static struct timeline timeline;
static struct error error;

static void tear_down(void) {
    timeline_release(&timeline);
    scratch_leave();
}

TestSuite(report, .init = scratch_enter, .fini = tear_down, .timeout = 60);

static void load(const char *lines) {
    append_text(HISTORY_FILE, lines);
    timeline_release(&timeline);
    cr_assert(timeline_load(&timeline, ".", &error), "%s", error.text);
}

/* In seconds: "TOTAL = DETECT + SWAP + TRANSFER + REDO". */
static void assert_split(double fault_time, double next_fault_time, const char *expected) {
    json_t *split = recovery_split(&timeline, fault_time, next_fault_time);
    char found[200] = "none";
    double total, detect, swap, transfer, redo;
    if (json_unpack(split, "{sf sf sf sf sf!}", "total_ms", &total, "detect_ms", &detect, "swap_ms",
                    &swap, "transfer_ms", &transfer, "redo_ms", &redo) == 0)
        snprintf(found, sizeof found, "%g = %g + %g + %g + %g", total / 1e3, detect / 1e3,
                 swap / 1e3, transfer / 1e3, redo / 1e3);
    json_decref(split);
    cr_assert_str_eq(found, expected, "it is %s", found);
}

Test(report, a_torn_line_is_passed_over_until_it_is_whole) {
    load(COMMIT(1, 1) "{\"event\":\"commit\",\"time\":2,\"step\":2}");
    cr_assert(timeline.count == 1 && timeline.damaged_lines == 0);
    load("\n");
    cr_assert(timeline.count == 2 && timeline.events[1].step == 2);
}

Test(report, damaged_lines_are_counted_and_unknown_events_kept) {
    load("garbage\n[]\n{\"event\":\"swap\"}\n" LINE(1, "novel", ",\"why\":\"so\"") COMMIT(2, 1));
    cr_assert(timeline.count == 2 && timeline.damaged_lines == 3);
    cr_assert_eq(timeline.events[0].kind, EVENT_OTHER);
    cr_assert_str_eq(event_text(&timeline.events[0], "why"), "so");
    cr_assert_str_empty(event_text(&timeline.events[1], "why"));
}

Test(report, time_never_runs_backwards) {
    load(COMMIT(5, 1) COMMIT(3, 2) COMMIT(6, 3));
    cr_assert_eq(timeline.events[1].time, 5);
    cr_assert_eq(timeline_after(&timeline, 4), 0);
    cr_assert_eq(timeline_after(&timeline, 5), 2);
    cr_assert_eq(timeline_after(&timeline, 6), 3);
}

Test(report, the_metric_is_the_loss_wherever_it_stands) {
    load(COMMIT(1, 1) LINE(2, "commit", ",\"metrics\":{\"a\":1,\"loss\":2}")
             LINE(3, "commit", ",\"metrics\":{\"a\":1,\"loss\":null}"));
    cr_assert_str_eq(timeline.metric_name, "loss");
    cr_assert(isnan(timeline.events[0].metric) && isnan(timeline.events[2].metric));
    cr_assert_eq(timeline.events[1].metric, 2);
}

Test(report, no_history_is_empty_and_a_later_format_is_refused) {
    cr_assert(timeline_load(&timeline, ".", &error) && timeline.count == 0);
    assert_split(1, INFINITY, "none");
    append_text(HISTORY_FILE, LINE(1, "history", ",\"format\":2") COMMIT(2, 1));
    cr_assert_not(timeline_load(&timeline, ".", &error));
    assert_mentions(error.text, "history.jsonl is of format 2");
}

Test(report, survivors_need_no_transfer) {
    load(TRAINING SWAP(12) PLAN(14, 2, "") COMMIT(18, 6) COMMIT(19, 7));
    assert_split(11, INFINITY, "7 = 1 + 2 + 0 + 4");
}

Test(report, a_transfer_ends_with_the_last_joiner_of_its_plan) {
    load(TRAINING SWAP(12) PLAN(14, 3, "\"a\",\"b\"") TRANSFERRED(15, 2) TRANSFERRED(16, 3)
             TRANSFERRED(17, 3) COMMIT(21, 6));
    assert_split(11, INFINITY, "10 = 1 + 2 + 3 + 4");
}

Test(report, steps_that_were_lost_are_redo) {
    load(TRAINING SWAP(12) LINE(13, "resume", ",\"step\":3") PLAN(14, 2, "\"a\"") TRANSFERRED(17, 2)
             COMMIT(18, 4) COMMIT(19, 5) COMMIT(20, 6) COMMIT(21, 7));
    assert_split(11, INFINITY, "9 = 1 + 2 + 3 + 3");
}

Test(report, a_commit_that_was_under_way_does_not_end_a_recovery) {
    load(TRAINING COMMIT(11.5, 6) SWAP(20) PLAN(21, 2, "") COMMIT(23, 7));
    assert_split(11, INFINITY, "11.5 = 8.5 + 1 + 0 + 2");
}

Test(report, faults_during_a_recovery_prolong_it) {
    load(TRAINING SWAP(12) PLAN(14, 2, "") SWAP(17) PLAN(22, 3, "") COMMIT(23, 6));
    assert_split(11, 11.5, "12 = 1 + 7 + 0 + 4");
    assert_split(16, 20, "7 = 1 + 5 + 0 + 1");
    assert_split(20, INFINITY, "3 = 0 + 2 + 0 + 1");
}

Test(report, a_harmless_fault_is_not_given_the_next_ones_recovery) {
    load(TRAINING COMMIT(12, 6) SWAP(14) PLAN(15, 2, "") COMMIT(16, 7) LINE(17, "done", ""));
    assert_split(11, 13, "none");
    assert_split(13, 16.5, "3 = 1 + 1 + 0 + 1");
    assert_split(16.5, INFINITY, "none");
}

Test(report, a_fault_after_the_last_step_lasts_until_the_job_is_done) {
    load(TRAINING SWAP(12) PLAN(14, 2, ""));
    assert_split(11, INFINITY, "none");
    load(LINE(18, "done", ""));
    assert_split(11, INFINITY, "7 = 1 + 2 + 0 + 4");
}

Test(report, a_job_that_failed_has_not_recovered) {
    load(TRAINING SWAP(12) LINE(13, "failed", "") SWAP(50) PLAN(51, 2, "") COMMIT(52, 6));
    assert_split(11, INFINITY, "none");
}

static void assert_cleaned(const char *text, size_t max_bytes, const char *expected) {
    json_t *dirty = json_string_nocheck(text), *clean = report_clean(dirty, max_bytes);
    cr_assert_str_eq(json_string_value(clean), expected);
    json_decref(dirty);
    json_decref(clean);
}

Test(report, only_what_xml_forbids_is_replaced) {
    assert_cleaned("<a&\"'>\t\n \u00e9\u20ac\U0001F600", 99, "<a&\"'>\t\n \u00e9\u20ac\U0001F600");
    assert_cleaned("\x01\x1b\r\x7f", 99, UNKNOWN UNKNOWN UNKNOWN UNKNOWN);
    assert_cleaned("\xff \xc0\x80 \xe2\x82", 99, UNKNOWN " " UNKNOWN UNKNOWN " " UNKNOWN UNKNOWN);
    assert_cleaned("\xed\xa0\x80", 99, UNKNOWN UNKNOWN UNKNOWN); /* a surrogate */
    assert_cleaned("\xef\xbf\xbf", 99, UNKNOWN UNKNOWN UNKNOWN);
}

Test(report, long_text_is_cut_between_characters) {
    assert_cleaned("abc", 3, "abc");
    assert_cleaned("\U0001F600\U0001F600", 1, "\U0001F600\u2026");
    assert_cleaned("\xff\xff\xff", 2, UNKNOWN UNKNOWN "\u2026");
}

/* No report.json can bring such a verdict, since JSON is UTF-8. */
Test(report, a_verdict_that_is_not_utf8_gives_files_that_are) {
    json_t *verdict = json_pack("{so s[{so ss}]}", "name", json_string_nocheck("a\xffz"), "checks",
                                "name", json_string_nocheck("b\xc3"), "status", "passed");
    cr_assert(report_write("nothing", NULL, verdict, ".", &error), "%s", error.text);
    json_decref(verdict);
    assert_mentions(text_of(JUNIT_FILE), "classname=\"a" UNKNOWN "z\" name=\"b" UNKNOWN "\"");
    const char *element = strstr(text_of(PAGE_FILE), "application/json");
    json_t *data = json_loads(strchr(element, '{'), JSON_DISABLE_EOF_CHECK, NULL);
    const char *name = NULL;
    cr_assert_eq(json_unpack(data, "{s{ss}}", "verdict", "name", &name), 0);
    cr_assert_str_eq(name, "a" UNKNOWN "z");
    json_decref(data);
}
