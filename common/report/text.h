/* Text from outside, made fit for JSON, XML and HTML alike. */
#ifndef REKNIT_REPORT_TEXT_H
#define REKNIT_REPORT_TEXT_H

#include <jansson.h>

/* A new JSON string of any bytes. U+FFFD stands for each byte that is not UTF-8, and for each
 * character that XML forbids: the control characters other than tab and newline among them. */
json_t *report_text(const char *text, size_t bytes);

/* A deep copy in which every key and string is such text. One longer than `max_bytes` is cut, and
 * ends in an ellipsis. */
json_t *report_clean(const json_t *value, size_t max_bytes);

#endif
