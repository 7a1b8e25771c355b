/* Text in arrays of a fixed size, and bytes from outside as text that is safe to show. */
#ifndef REKNIT_BASE_TEXT_H
#define REKNIT_BASE_TEXT_H

#include <stddef.h>

#include "common/base/error.h"

/* Appends to a terminated text, cutting what does not fit. */
void text_append(char *text, size_t text_bytes, const char *format, ...) PRINTF_LIKE(3, 4);

/* The length of the UTF-8 character that the text begins with. 0 if there is none, or if it is a
 * control character or one that XML forbids. */
size_t text_character_bytes(const char *text, size_t bytes_left);

/* Rewrites the text in place so that it can do nothing to a terminal but fill one line: escape
 * sequences go, and `?` stands for any other byte that is neither a tab nor part of a character.
 * Returns the new length, which is no greater. */
size_t text_make_printable(char *text, size_t bytes);

#endif
