#include "common/base/text.h"

#include <criterion/criterion.h>
#include <string.h>

#include "common/base/basics.h"

Test(text, only_characters_reach_a_terminal) {
    static const char *const cases[][2] = {
        {"a\tb é █ 😀", "a\tb é █ 😀"},
        {"\033[1;31mred\033[0m\033[2J\033[?25l", "red"},
        {"\033]0;title\a \033[", "?]0;title? ?["},
        {"\n\r\b\x7f \xc2\x9b", "???? ??"},
        {"\xc0\xaf \xed\xa0\x80 \xf4\x90\x80\x80 \xf8\x90\x80\x80", "?? ??? ???? ????"},
        {"cut \xe2\x96", "cut ??"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char text[NAME_BYTES];
        SET_TEXT(text, cases[i][0]);
        text[text_make_printable(text, strlen(text))] = '\0';
        cr_expect_str_eq(text, cases[i][1]);
    }
}
