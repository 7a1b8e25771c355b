#include "common/command/traceback.h"

#include <string.h>
#include <xxhash.h>

#include "common/base/basics.h"

#define HEADING "Traceback (most recent call last):"

struct span {
    const char *text;
    size_t bytes;
};

static bool begins_with(struct span line, const char *opening) {
    return line.bytes >= strlen(opening) && memcmp(line.text, opening, strlen(opening)) == 0;
}

static bool contains(struct span line, const char *part) {
    return memmem(line.text, line.bytes, part, strlen(part));
}

/* Moves past it. torch.distributed begins each line of a traceback with "[rankN]: ", which is left
 * out. */
static struct span next_line(const char *text, size_t bytes, size_t *offset) {
    struct span line = {text + *offset, bytes - *offset};
    const char *newline = memchr(line.text, '\n', line.bytes);
    if (newline)
        line.bytes = newline - line.text;
    *offset += line.bytes + (newline != NULL);
    const char *label_end =
        begins_with(line, "[rank") ? memmem(line.text, line.bytes, "]: ", 3) : NULL;
    size_t label_bytes = label_end ? label_end + 3 - line.text : 0;
    return (struct span){line.text + label_bytes, line.bytes - label_bytes};
}

static bool announces_another(struct span line) {
    return begins_with(line, "During handling of the above exception") ||
           begins_with(line, "The above exception was the direct cause");
}

static void sign(struct traceback *traceback, struct span line) {
    const char *colon = memchr(line.text, ':', line.bytes);
    bool is_frame = contains(line, "  File \"");
    if (is_frame || !begins_with(line, " "))
        traceback->signature = XXH3_64bits_withSeed(
            line.text, colon && !is_frame ? (size_t)(colon - line.text) : line.bytes,
            traceback->signature);
}

/* Frames are indented, and the exception is the first line that is not. An exception group is
 * indented to its end. Where a message ends cannot be told, so more of it is taken only if a
 * chained traceback or the binding's line comes after it. */
static void follow(const char *text, size_t bytes, struct traceback *traceback) {
    bool in_frames = true, is_announced = false;
    for (size_t offset = traceback->end; offset < bytes && !traceback->closed;) {
        struct span line = next_line(text, bytes, &offset);
        if (begins_with(line, "reknit: ") && contains(line, " failed")) {
            traceback->closed = traceback->complete = true;
        } else if (in_frames) {
            sign(traceback, line);
            in_frames = begins_with(line, " ");
            traceback->complete = !in_frames || contains(line, "+--------");
        } else if (!contains(line, HEADING)) {
            is_announced |= announces_another(line);
            continue;
        } else if (is_announced || begins_with(line, "Original ")) { /* in a DataLoader's worker */
            in_frames = true;
            is_announced = false;
        } else {
            return;
        }
        traceback->end = offset;
    }
}

bool traceback_find(const char *text, size_t bytes, struct traceback *traceback) {
    const char *heading = memmem(text, bytes, HEADING, strlen(HEADING));
    if (!heading)
        return false;
    const char *newline = memrchr(text, '\n', heading - text);
    size_t start = newline ? newline + 1 - text : 0;
    *traceback = (struct traceback){.start = start, .end = start};
    next_line(text, bytes, &traceback->end);
    follow(text, bytes, traceback);
    return true;
}

bool traceback_find_last(const char *text, size_t bytes, struct traceback *traceback) {
    size_t offset = 0;
    for (struct traceback next; traceback_find(text + offset, bytes - offset, &next);) {
        next.start += offset;
        next.end += offset;
        offset = next.end;
        *traceback = next;
    }
    return offset > 0;
}
