/* Standard output. On a terminal the last rows are a footer that is drawn again and again. */
#ifndef REKNIT_COMMAND_SCREEN_H
#define REKNIT_COMMAND_SCREEN_H

#include <stdbool.h>
#include <stddef.h>

enum footer_row { ROW_WORKER, ROW_PROGRESS, FOOTER_ROWS };
enum { ROW_BYTES = 512 };

/* Zeroed, it is ready, and each flush waits until all is written. */
struct screen {
    bool hurried;
    int terminal; /* a description of its own while it is hurried, or 0 */
    char *queue;
    size_t queued_bytes, capacity;
    char footer[FOOTER_ROWS][ROW_BYTES];
    bool footer_changed;
    unsigned drawn_rows;
};

/* From here on nothing waits for a slow reader: what it has not taken is queued. */
void screen_hurry(struct screen *screen);
/* Undoes that, takes the footer away, and flushes. */
void screen_settle(struct screen *screen);

/* Both take printable text, and show it at the next flush. */
void screen_add_line(struct screen *screen, const char *text);
void screen_set_row(struct screen *screen, enum footer_row row, const char *text);
/* Bytes as they are, for a screen that has no footer. */
void screen_add_bytes(struct screen *screen, const char *text, size_t bytes);

void screen_flush(struct screen *screen);
/* True if the reader is so far behind that what can wait should. */
bool screen_is_behind(const struct screen *screen);

#endif
