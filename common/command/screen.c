#include "common/command/screen.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/basics.h"
#include "common/base/text.h"

#define BEHIND_BYTES (256 * KIB)
#define MAX_QUEUED_BYTES (16 * MIB)

#define ERASE_ROW "\r\033[K"
#define ROW_UP "\033[A"
/* Only the terminal knows how wide a text is, so it is the one to cut a row. */
#define WRAPPING_OFF "\033[?7l"
#define WRAPPING_ON "\033[?7h"

/* A terminal that polls as writable may have room for one byte. Ours must not block then, and the
 * description that the shell shares must stay as it is. */
void screen_hurry(struct screen *screen) {
    const char *name = ttyname(STDOUT_FILENO);
    int terminal = name ? open(name, O_WRONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC) : -1;
    screen->terminal = MAX(terminal, 0);
    screen->hurried = true;
}

static int descriptor(const struct screen *screen) {
    return screen->terminal ? screen->terminal : STDOUT_FILENO;
}

static void enqueue_bytes(struct screen *screen, const char *text, size_t bytes) {
    screen->queue = reserve(screen->queue, &screen->capacity, screen->queued_bytes + bytes + 1, 1);
    memcpy(screen->queue + screen->queued_bytes, text, bytes);
    screen->queued_bytes += bytes;
}

static void enqueue(struct screen *screen, const char *text) {
    enqueue_bytes(screen, text, strlen(text));
}

static void erase_footer(struct screen *screen) {
    for (; screen->drawn_rows; screen->drawn_rows--) {
        enqueue(screen, screen->drawn_rows > 1 ? ERASE_ROW ROW_UP : ERASE_ROW);
        screen->footer_changed = true;
    }
}

static void draw_footer(struct screen *screen) {
    erase_footer(screen);
    for (enum footer_row row = 0; row < FOOTER_ROWS; row++) {
        if (!*screen->footer[row])
            continue;
        enqueue(screen, screen->drawn_rows++ ? "\n" WRAPPING_OFF : WRAPPING_OFF);
        enqueue(screen, screen->footer[row]);
        enqueue(screen, WRAPPING_ON);
    }
    screen->footer_changed = false;
}

void screen_add_line(struct screen *screen, const char *text) {
    if (screen->queued_bytes > MAX_QUEUED_BYTES)
        return;
    erase_footer(screen);
    enqueue(screen, text);
    enqueue(screen, "\n");
}

void screen_add_bytes(struct screen *screen, const char *text, size_t bytes) {
    if (screen->queued_bytes <= MAX_QUEUED_BYTES)
        enqueue_bytes(screen, text, bytes);
}

void screen_set_row(struct screen *screen, enum footer_row row, const char *text) {
    char cut[ROW_BYTES];
    SET_TEXT(cut, text);
    cut[text_make_printable(cut, strlen(cut))] = '\0';
    screen->footer_changed |= strcmp(screen->footer[row], cut) != 0;
    SET_TEXT(screen->footer[row], cut);
}

/* A pipe that polls as writable takes PIPE_BUF bytes. Ending at a newline keeps lines whole beside
 * those of another writer. What cannot be written because the reader has gone counts as written. */
static size_t write_some(const struct screen *screen, const char *text, size_t bytes) {
    const char *newline = bytes > PIPE_BUF ? memrchr(text, '\n', PIPE_BUF) : NULL;
    size_t piece_bytes = newline ? (size_t)(newline + 1 - text) : MIN(bytes, PIPE_BUF);
    ssize_t count = TEMP_FAILURE_RETRY(write(descriptor(screen), text, piece_bytes));
    return count >= 0 ? (size_t)count : errno == EAGAIN ? 0 : bytes;
}

static void write_queue(struct screen *screen) {
    struct pollfd reader = {.fd = descriptor(screen), .events = POLLOUT};
    size_t done = 0;
    while (done < screen->queued_bytes &&
           TEMP_FAILURE_RETRY(poll(&reader, 1, screen->hurried ? 0 : -1)) > 0) {
        size_t count = write_some(screen, screen->queue + done, screen->queued_bytes - done);
        if (!count && screen->hurried)
            break;
        done += count;
    }
    screen->queued_bytes -= done;
    if (screen->queued_bytes) {
        memmove(screen->queue, screen->queue + done, screen->queued_bytes);
    } else {
        free(screen->queue);
        screen->queue = NULL;
        screen->capacity = 0;
    }
}

void screen_flush(struct screen *screen) {
    write_queue(screen);
    if (screen->queued_bytes || !screen->footer_changed)
        return;
    draw_footer(screen);
    write_queue(screen);
}

bool screen_is_behind(const struct screen *screen) {
    return screen->queued_bytes >= BEHIND_BYTES;
}

void screen_settle(struct screen *screen) {
    for (enum footer_row row = 0; row < FOOTER_ROWS; row++)
        screen_set_row(screen, row, "");
    if (screen->terminal)
        close(screen->terminal);
    screen->terminal = 0;
    screen->hurried = false;
    screen_flush(screen);
}
