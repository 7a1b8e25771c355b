#include "services/worker/minute_book.h"

#include <criterion/criterion.h>
#include <stdlib.h>

static struct minute_book book;

static void clear_book(void) {
    minute_book_clear(&book);
}

TestSuite(minute_book, .fini = clear_book, .timeout = 60);

#define AT(number_, part_) PART(Occasion, occasion, .number = (number_), .part = (part_))

static void add(Occasion *occasion, uint64_t held_in, size_t bytes, bool is_passing) {
    Motion *motion = PART(Motion, motion, .occasion = occasion, .name = "worker", .purpose = "test",
                          .data = {bytes, allocate(bytes, 1)});
    minute_book_add(&book,
                    PART(Minutes, minutes, .occasion = occasion, .held_in = held_in,
                         .motions = &motion, .n_motions = 1),
                    is_passing);
    free(motion->data.data);
}

Test(minute_book, finds_each_part_of_each_meeting_and_nothing_else) {
    cr_assert_null(minute_book_find(&book, AT(0, 0)));
    for (uint64_t i = 0; i < 100; i++)
        add(AT(i / 2, i % 2), 1, i, false);
    for (uint64_t i = 0; i < 100; i++)
        cr_assert_eq(minute_book_find(&book, AT(i / 2, i % 2))->motions[0]->data.len, i);
    cr_assert_null(minute_book_find(&book, AT(7, 2)));
    cr_assert_null(minute_book_find(&book, AT(50, 0)));
    cr_assert_not(minute_book_may_have_forgotten(&book, AT(0, 0)));
}

Test(minute_book, keeps_passing_minutes_until_the_next_come) {
    add(AT(0, 0), 1, 8, false);
    add(AT(1, 0), 1, 8, true);
    cr_assert_not_null(minute_book_find(&book, AT(1, 0)));
    add(AT(2, 0), 1, 8, false);
    cr_assert_null(minute_book_find(&book, AT(1, 0)));
    cr_assert(minute_book_may_have_forgotten(&book, AT(1, 0)));
    cr_assert_not(minute_book_may_have_forgotten(&book, AT(1, 1)));
    cr_assert(minute_book_find(&book, AT(0, 0)) && minute_book_find(&book, AT(2, 0)));
}

Test(minute_book, forgets_the_oldest_past_its_limit) {
    enum { PAGES = 150 };
    for (uint64_t i = 0; i < PAGES; i++) {
        add(AT(i, 0), 1, MIB, false);
        cr_assert_leq(book.bytes, MINUTE_BOOK_BYTES);
    }
    uint64_t oldest = PAGES - (MINUTE_BOOK_BYTES / MIB - 1);
    for (uint64_t i = 0; i < PAGES; i++) {
        cr_assert_eq(minute_book_find(&book, AT(i, 0)) != NULL, i >= oldest);
        cr_assert_eq(minute_book_may_have_forgotten(&book, AT(i, 0)), i < oldest);
    }
}

Test(minute_book, keeps_the_latest_however_large) {
    add(AT(0, 0), 1, 8, false);
    add(AT(1, 0), 1, MINUTE_BOOK_BYTES, false);
    cr_assert(!minute_book_find(&book, AT(0, 0)) && minute_book_find(&book, AT(1, 0)));
}

Test(minute_book, remembers_that_others_had_forgotten) {
    minute_book_add(&book, PART(Minutes, minutes, .occasion = AT(0, 0), .held_in = 9), false);
    cr_assert_null(minute_book_find(&book, AT(0, 0)));
    cr_assert(minute_book_may_have_forgotten(&book, AT(0, 0)));
    cr_assert_eq(book.sitting_count, 0, "it cannot know which generation held the meeting");
}

Test(minute_book, has_one_sitting_for_each_generation_even_of_torn_pages) {
    for (uint64_t i = 0; i < 10; i++)
        add(AT(i, 0), i < 7 ? 3 : 5, 8, true);
    cr_assert_eq(book.sitting_count, 2);
    const Sitting *early = book.sittings[0], *late = book.sittings[1];
    cr_assert(early->held_in == 3 && early->first->number == 0 && early->last->number == 6);
    cr_assert(late->held_in == 5 && late->first->number == 7 && late->last->number == 9);

    minute_book_clear(&book);
    cr_assert(!book.sitting_count && !minute_book_may_have_forgotten(&book, AT(0, 0)));
}
