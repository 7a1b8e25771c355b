#include "common/base/text.h"

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

enum { ESCAPE = 0x1b };

void text_append(char *text, size_t text_bytes, const char *format, ...) {
    size_t used = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + used, text_bytes - used, format, arguments);
    va_end(arguments);
}

static bool is_between(uint32_t value, uint32_t first, uint32_t last) {
    return value >= first && value <= last;
}

size_t text_character_bytes(const char *text, size_t bytes_left) {
    static const uint32_t least[] = {[2] = 0xa0, [3] = 0x800, [4] = 0x10000};
    unsigned char lead = *text;
    if (lead < 0xc0)
        return is_between(lead, ' ', '~');
    size_t bytes = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
    if (bytes > bytes_left)
        return 0;
    uint32_t code = lead & (0xffU >> bytes);
    for (size_t i = 1; i < bytes; i++) {
        if ((text[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (text[i] & 0x3f);
    }
    bool is_character = is_between(code, least[bytes], 0x10ffff) &&
                        !is_between(code, 0xd800, 0xdfff) && !is_between(code, 0xfffe, 0xffff);
    return is_character ? bytes : 0;
}

/* Of a sequence such as sets a colour or moves the cursor, or 0. */
static size_t control_sequence_bytes(const char *text, size_t bytes_left) {
    if (bytes_left < 2 || text[0] != ESCAPE || text[1] != '[')
        return 0;
    size_t last = 2;
    while (last < bytes_left && is_between(text[last], ' ', '?'))
        last++;
    return last < bytes_left && is_between(text[last], '@', '~') ? last + 1 : 0;
}

size_t text_make_printable(char *text, size_t bytes) {
    size_t written = 0;
    for (size_t read = 0, span; read < bytes; read += span) {
        if ((span = control_sequence_bytes(text + read, bytes - read)))
            continue;
        if ((span = text_character_bytes(text + read, bytes - read))) {
            memmove(text + written, text + read, span);
        } else {
            text[written] = text[read] == '\t' ? '\t' : '?';
            span = 1;
        }
        written += span;
    }
    return written;
}
