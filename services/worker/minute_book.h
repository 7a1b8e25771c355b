/* The minutes that a worker keeps for those who missed them. Zeroed, it is empty. */
#ifndef REKNIT_WORKER_MINUTE_BOOK_H
#define REKNIT_WORKER_MINUTE_BOOK_H

#include "common/model/occasion.h"

#define MINUTE_BOOK_BYTES (64 * MIB)

struct minute_book {
    Minutes **pages; /* in order of occasion, from `first` on */
    size_t first, end, capacity, bytes;
    bool last_is_passing;
    bool has_forgotten;
    Occasion forgotten; /* the latest that was held and has no page */

    /* Which generation decided each meeting. These outlast the pages. */
    Sitting **sittings;
    size_t sitting_count, sitting_capacity;
};

/* In order of occasion. Passing minutes are kept only until the next are, and past its limit the
 * book forgets the oldest. Minutes with no motions say that their occasion is forgotten. */
void minute_book_add(struct minute_book *book, const Minutes *minutes, bool is_passing);
/* The page of this occasion, or NULL. */
const Minutes *minute_book_find(const struct minute_book *book, const Occasion *occasion);
bool minute_book_may_have_forgotten(const struct minute_book *book, const Occasion *occasion);
void minute_book_clear(struct minute_book *book);

#endif
