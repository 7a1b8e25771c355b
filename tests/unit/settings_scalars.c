#include <criterion/criterion.h>
#include <math.h>
#include <string.h>

#include "common/base/basics.h"
#include "common/settings/scalars.h"
#include "tests/support/random.h"

TestSuite(scalars, .timeout = 60);

static struct error error;

Test(scalars, whole_values_read_as_people_mean_them) {
    const struct {
        enum measure measure;
        const char *text;
        uint64_t value;
    } cases[] = {
        {MEASURE_COUNT, "0", 0},
        {MEASURE_COUNT, " +42 ", 42},
        {MEASURE_COUNT, "1e3", 1000},
        {MEASURE_COUNT, "1.5E+3", 1500},
        {MEASURE_COUNT, "4.0", 4},
        {MEASURE_COUNT, "1_000_000", 1000000},
        {MEASURE_COUNT, "0xC0FFEE", 0xc0ffee},
        {MEASURE_COUNT, "9007199254740993", 9007199254740993U},
        {MEASURE_COUNT, "18446744073709551615", UINT64_MAX},
        {MEASURE_SIZE, "4096", 4096},
        {MEASURE_SIZE, "0B", 0},
        {MEASURE_SIZE, "25MB", 25000000},
        {MEASURE_SIZE, "25 MiB", 25 * MIB},
        {MEASURE_SIZE, "25Mi", 25 * MIB},
        {MEASURE_SIZE, "2kb", 2000},
        {MEASURE_SIZE, "1.5GiB", 1536 * MIB},
        {MEASURE_SIZE, "1.500KB", 1500},
        {MEASURE_SIZE, "0.1MiB", 104858},
        {MEASURE_DURATION, "0", 0},
        {MEASURE_DURATION, "250ms", 250},
        {MEASURE_DURATION, ".5 s", 500},
        {MEASURE_DURATION, "10m", 600000},
        {MEASURE_DURATION, "2 minutes", 120000},
        {MEASURE_DURATION, "1.5h", 5400000},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        uint64_t value;
        cr_assert(
            scalar_parse_whole(cases[i].text, cases[i].measure, 0, UINT64_MAX, &value, &error),
            "%s", error.text);
        cr_expect_eq(value, cases[i].value, "%s", cases[i].text);
    }
}

Test(scalars, doubtful_whole_values_are_refused) {
    const struct {
        enum measure measure;
        const char *text, *cause;
    } cases[] = {
        {MEASURE_COUNT, "", "no value"},
        {MEASURE_COUNT, "010", "octal"},
        {MEASURE_COUNT, "1,000", "comma"},
        {MEASURE_COUNT, "1.000", "point"},
        {MEASURE_COUNT, "1 000", "whole number"},
        {MEASURE_COUNT, "1.5", "whole number"},
        {MEASURE_COUNT, "1e-99999999999999999999", "whole number"},
        {MEASURE_COUNT, "10k", "whole number"},
        {MEASURE_COUNT, "1e", "whole number"},
        {MEASURE_COUNT, "0x", "whole number"},
        {MEASURE_COUNT, "1__0", "whole number"},
        {MEASURE_COUNT, "true", "whole number"},
        {MEASURE_COUNT, "-1", "out of range"},
        {MEASURE_COUNT, "18446744073709551616", "out of range"},
        {MEASURE_COUNT, "1e99999999999999999999", "out of range"},
        {MEASURE_COUNT, "340282366920938463463374607431768211457", "digits"},
        {MEASURE_SIZE, "25M", "units"},
        {MEASURE_SIZE, "1.5", "whole number of bytes"},
        {MEASURE_SIZE, "0,5MiB", "comma"},
        {MEASURE_SIZE, "17179869184GiB", "out of range"},
        {MEASURE_SIZE, "0x10000000000000000000000000GiB", "out of range"},
        {MEASURE_DURATION, "2", "unit"},
        {MEASURE_DURATION, "1m30s", "one unit"},
        {MEASURE_DURATION, "0.5ms", "milliseconds"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        uint64_t value;
        cr_assert_not(
            scalar_parse_whole(cases[i].text, cases[i].measure, 0, UINT64_MAX, &value, &error),
            "%s", cases[i].text);
        cr_expect(strstr(error.text, cases[i].cause), "%s: %s", cases[i].text, error.text);
    }
}

Test(scalars, reals) {
    const struct {
        const char *text;
        double value;
    } cases[] = {{"0.001", 0.001}, {"3e-4", 3e-4}, {".5", 0.5}, {"1_000.25", 1000.25}, {"-0", 0}};
    double value;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        cr_assert(scalar_parse_real(cases[i].text, &value, &error), "%s", error.text);
        cr_expect(value == cases[i].value && !signbit(value), "%s", cases[i].text);
    }
    const char *refused[] = {"", ".", "0,5", "nan", ".inf", "1e999", "-0.1", "10%", "0.1.2"};
    for (size_t i = 0; i < COUNT_OF(refused); i++)
        cr_expect_not(scalar_parse_real(refused[i], &value, &error), "%s", refused[i]);
}

Test(scalars, booleans) {
    const char *pairs[] = {"false", "true", "False", "TRUE", "no", "Yes", "off", "on", "0", "1"};
    bool value;
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        cr_assert(scalar_parse_boolean(pairs[i], &value, &error));
        cr_expect_eq(value, i % 2, "%s", pairs[i]);
    }
    const char *refused[] = {"", "flase", "2", "none"};
    for (size_t i = 0; i < COUNT_OF(refused); i++)
        cr_expect_not(scalar_parse_boolean(refused[i], &value, &error), "%s", refused[i]);
}

Test(scalars, spellings_parse_back_exactly) {
    uint64_t state = 1;
    for (int i = 0; i < 10000; i++) {
        enum measure measure = (enum measure)(i % 3);
        uint64_t whole = random_next(&state) >> random_below(&state, 64), parsed;
        whole *= (uint64_t[]){1, 1000, 1024, 60000, MIB}[i % 5];
        struct phrase spelled = scalar_spell_whole(whole, measure);
        if (!scalar_parse_whole(spelled.text, measure, 0, UINT64_MAX, &parsed, &error) ||
            parsed != whole)
            cr_assert_fail("%s", spelled.text);

        double real = ldexp((double)random_next(&state), (int)random_below(&state, 2090) - 1140);
        double parsed_real;
        spelled = scalar_spell_real(real);
        if (!scalar_parse_real(spelled.text, &parsed_real, &error) || parsed_real != real)
            cr_assert_fail("%s", spelled.text);
    }
    struct phrase size = scalar_spell_whole(25 * MIB, MEASURE_SIZE), tenth = scalar_spell_real(0.1);
    cr_expect_str_eq(size.text, "25MiB");
    cr_expect_str_eq(tenth.text, "0.1");
}

Test(scalars, an_excerpt_is_one_line_of_whole_characters) {
    char text[256] = "a\nb";
    for (int i = 0; i < 100; i++)
        text_append(text, sizeof text, "é");
    struct phrase excerpt = scalar_excerpt(text);
    cr_expect_eq(strncmp(excerpt.text, "a?bé", 5), 0);
    cr_expect_str_eq(excerpt.text + strlen(excerpt.text) - 5, "é...");
}
