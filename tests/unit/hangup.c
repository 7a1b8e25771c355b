#include <criterion/criterion.h>

#include "services/cli/hangup.h"

Test(hangup, signal_without_terminal_reloads_at_once) {
    struct hangup_filter filter = {0};
    hangup_filter_record_signal(&filter, 0);
    cr_assert(hangup_filter_poll(&filter, false, 0));
    cr_assert_not(hangup_filter_poll(&filter, false, 1));
}

Test(hangup, signal_reloads_once_terminal_has_stayed_attached) {
    struct hangup_filter filter = {.has_terminal = true};
    hangup_filter_record_signal(&filter, 100);
    cr_assert_not(hangup_filter_poll(&filter, true, 1099));
    cr_assert(hangup_filter_poll(&filter, true, 1100));
}

Test(hangup, signals_around_detachment_are_ignored_and_later_one_reloads) {
    struct hangup_filter filter = {.has_terminal = true};
    hangup_filter_record_signal(&filter, 100);
    cr_assert_not(hangup_filter_poll(&filter, true, 100));
    cr_assert_not(hangup_filter_poll(&filter, false, 300));
    hangup_filter_record_signal(&filter, 5299);
    cr_assert_not(hangup_filter_poll(&filter, false, 5299));
    cr_assert_not(hangup_filter_poll(&filter, false, 10000));
    hangup_filter_record_signal(&filter, 10000);
    cr_assert(hangup_filter_poll(&filter, false, 10000));
}
