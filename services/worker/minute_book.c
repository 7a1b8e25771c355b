#include "services/worker/minute_book.h"

#include <stdlib.h>
#include <string.h>

static size_t bytes_of(const Minutes *minutes) {
    return minutes__get_packed_size(minutes) + sizeof *minutes +
           minutes->n_motions * sizeof(Motion);
}

static void forget(struct minute_book *book, const Occasion *occasion) {
    if (!minute_book_may_have_forgotten(book, occasion))
        book->forgotten = occasion_copy(occasion);
    book->has_forgotten = true;
}

static void tear_out(struct minute_book *book, Minutes *page) {
    forget(book, page->occasion);
    book->bytes -= bytes_of(page);
    wire_free(page);
}

static void note_sitting(struct minute_book *book, const Minutes *minutes) {
    Occasion occasion = occasion_copy(minutes->occasion);
    Sitting *latest = book->sitting_count ? book->sittings[book->sitting_count - 1] : NULL;
    if (latest && latest->held_in == minutes->held_in) {
        *latest->last = occasion;
        return;
    }
    book->sittings = reserve(book->sittings, &book->sitting_capacity, book->sitting_count + 1,
                             sizeof(Sitting *));
    book->sittings[book->sitting_count++] = wire_copy(
        PART(Sitting, sitting, .first = &occasion, .last = &occasion, .held_in = minutes->held_in));
}

void minute_book_add(struct minute_book *book, const Minutes *minutes, bool is_passing) {
    if (!minutes->n_motions) {
        forget(book, minutes->occasion);
        return;
    }
    note_sitting(book, minutes);
    if (book->last_is_passing)
        tear_out(book, book->pages[--book->end]);
    book->bytes += bytes_of(minutes);
    while (book->bytes > MINUTE_BOOK_BYTES && book->first < book->end)
        tear_out(book, book->pages[book->first++]);
    if (book->first > book->end / 2) {
        book->end -= book->first;
        memmove(book->pages, book->pages + book->first, book->end * sizeof(Minutes *));
        book->first = 0;
    }
    book->pages = reserve(book->pages, &book->capacity, book->end + 1, sizeof(Minutes *));
    book->pages[book->end++] = wire_copy(minutes);
    book->last_is_passing = is_passing;
}

static int compare_page(const void *key, const void *item) {
    return occasion_compare(key, (*(Minutes *const *)item)->occasion);
}

const Minutes *minute_book_find(const struct minute_book *book, const Occasion *occasion) {
    size_t count = book->end - book->first;
    Minutes **page =
        count ? bsearch(occasion, book->pages + book->first, count, sizeof(Minutes *), compare_page)
              : NULL;
    return page ? *page : NULL;
}

bool minute_book_may_have_forgotten(const struct minute_book *book, const Occasion *occasion) {
    return book->has_forgotten && occasion_compare(occasion, &book->forgotten) <= 0;
}

void minute_book_clear(struct minute_book *book) {
    while (book->first < book->end)
        wire_free(book->pages[book->first++]);
    free(book->pages);
    while (book->sitting_count)
        wire_free(book->sittings[--book->sitting_count]);
    free(book->sittings);
    *book = (struct minute_book){0};
}
