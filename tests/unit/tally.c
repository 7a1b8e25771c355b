#include "services/membership/monitor/tally.h"

#include <criterion/criterion.h>

static struct tally tally;

static void release(void) {
    tally_release(&tally);
}

TestSuite(tally, .fini = release);

static uint64_t commit_every(uint64_t period_ms, uint64_t from_ms, unsigned count) {
    for (; count; count--)
        tally_commit(&tally, PART(Prepared, prepared, .n_metrics = 0), from_ms += period_ms);
    return from_ms;
}

Test(tally, the_rate_follows_a_change_and_falls_when_commits_stop) {
    cr_assert_eq(tally_steps_per_second(&tally, 5), 0);
    uint64_t now_ms = commit_every(10, 0, 2000);
    cr_assert_eq(tally_steps_per_second(&tally, now_ms + 10), 100);
    now_ms = commit_every(50, now_ms, 120);
    cr_assert_eq(tally_steps_per_second(&tally, now_ms), 20);
    cr_assert_lt(tally_steps_per_second(&tally, now_ms + 100000), 1);
}

Test(tally, long_steps_have_a_steady_rate) {
    uint64_t now_ms = commit_every(40000, 0, 3);
    cr_assert_eq(tally_steps_per_second(&tally, now_ms), 0.025);
    cr_assert_eq(tally_steps_per_second(&tally, now_ms + 39000), 0.025);
}

Test(tally, hosts_that_come_and_go_take_no_more_room) {
    for (uint64_t host = 1; host <= 1000; host++) {
        Heartbeat *card =
            PART(Heartbeat, heartbeat, .id = host, .load = PART(Load, load, .sent_bytes = host));
        tally_heartbeat(&tally, WIRE(HEARTBEAT, heartbeat, card, 0, 0), 10000 * host);
    }
    cr_assert_lt(tally.load_count, 10);
    cr_assert_eq(tally_load(&tally, 999)->load->sent_bytes, 999);
    cr_assert_null(tally_load(&tally, 1));
}
