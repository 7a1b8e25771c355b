#include "common/settings/scalars.h"

#include <float.h>
#include <inttypes.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/basics.h"

#define DIGITS "0123456789"
#define BLANKS " \t\r\n"

/* A mantissa of this many digits, times any unit, fits in 128 bits. */
enum { MAX_DIGITS = 28, MAX_EXPONENT = 9999 };

struct unit {
    const char *names[7]; /* the first is the one that we write */
    uint64_t factor;
};

/* Largest first, since a value is written in the first unit that divides it. */
static const struct unit COUNT_UNITS[] = {{{""}, 1}};
static const struct unit SIZE_UNITS[] = {
    {{"GiB", "Gi"}, GIB}, {{"GB"}, 1000000000}, {{"MiB", "Mi"}, MIB},    {{"MB"}, 1000000},
    {{"KiB", "Ki"}, KIB}, {{"KB"}, 1000},       {{"B", "bytes", ""}, 1},
};
static const struct unit DURATION_UNITS[] = {
    {{"h", "hr", "hour", "hours"}, 3600000},
    {{"m", "min", "mins", "minute", "minutes"}, 60000},
    {{"s", "sec", "secs", "second", "seconds"}, 1000},
    {{"ms", "msec"}, 1},
};

static const struct {
    const struct unit *units;
    size_t unit_count;
    const char *expected, *whole;
} MEASURES[] = {
    [MEASURE_COUNT] = {COUNT_UNITS, COUNT_OF(COUNT_UNITS), "a whole number", "a whole number"},
    [MEASURE_SIZE] = {SIZE_UNITS, COUNT_OF(SIZE_UNITS),
                      "a size such as 25MiB (units: B, KB, MB, GB, KiB, MiB, GiB)",
                      "a whole number of bytes"},
    [MEASURE_DURATION] = {DURATION_UNITS, COUNT_OF(DURATION_UNITS),
                          "a duration with one unit, such as 90s (units: ms, s, m, h)",
                          "a whole number of milliseconds"},
};

/* mantissa * 10^exponent. It is kept apart from floating point, which cannot hold every seed. */
struct number {
    bool negative;
    unsigned __int128 mantissa;
    int exponent;
    const char *suffix;
};

struct phrase scalar_excerpt(const char *text) {
    struct phrase excerpt = {0};
    size_t length = strnlen(text, sizeof excerpt.text - sizeof "...");
    while (length && (text[length] & 0xc0) == 0x80) /* never half a character */
        length--;
    for (size_t i = 0; i < length; i++)
        excerpt.text[i] = (unsigned char)text[i] < ' ' ? '?' : text[i];
    if (text[length])
        memcpy(excerpt.text + length, "...", sizeof "...");
    return excerpt;
}

static bool unexpected(const char *text, const char *expected, struct error *error) {
    if (!*text)
        return fail(error, "no value; expected %s", expected);
    return fail(error, "expected %s, not \"%s\"", expected, scalar_excerpt(text).text);
}

static const char *skip_blanks(const char *text) {
    return text + strspn(text, BLANKS);
}

/* Ignores case, and blanks at either end. */
static bool is_word(const char *text, const char *word) {
    text = skip_blanks(text);
    return strncasecmp(text, word, strlen(word)) == 0 && !*skip_blanks(text + strlen(word));
}

static int find_word(const char *text, const char *const *words) {
    for (int i = 0; words[i]; i++)
        if (is_word(text, words[i]))
            return i;
    return -1;
}

/* -1 for what is no digit in this base. */
static int digit_value(char letter, int base) {
    char lower = (char)(letter | 0x20);
    if (letter >= '0' && letter <= '9')
        return letter - '0';
    return base == 16 && lower >= 'a' && lower <= 'f' ? lower - 'a' + 10 : -1;
}

/* Adds a run of digits, which underscores may group, to the mantissa. Returns how many. */
static int scan_digits(const char **cursor, int base, struct number *number) {
    int count = 0;
    for (; digit_value(**cursor, base) >= 0; count++) {
        number->mantissa = number->mantissa * base + digit_value(*(*cursor)++, base);
        *cursor += **cursor == '_' && digit_value((*cursor)[1], base) >= 0;
    }
    return count;
}

static int scan_exponent(const char **cursor) {
    const char *text = *cursor;
    if ((*text | 0x20) != 'e' || digit_value(text[1 + (text[1] == '-' || text[1] == '+')], 10) < 0)
        return 0;
    char *end;
    long exponent = strtol(text + 1, &end, 10);
    *cursor = end;
    return (int)MAX(MIN(exponent, MAX_EXPONENT), -MAX_EXPONENT);
}

static bool scan_number(const char *text, const char *expected, struct number *number,
                        struct error *error) {
    const char *cursor = skip_blanks(text);
    *number = (struct number){.negative = *cursor == '-'};
    cursor += *cursor == '-' || *cursor == '+';
    const char *first = cursor;
    int base = strncasecmp(cursor, "0x", 2) == 0 ? 16 : 10;
    cursor += base == 16 ? 2 : 0;
    int whole_digits = scan_digits(&cursor, base, number), decimals = 0;
    if (base == 10) {
        if (*cursor == '.') {
            cursor++;
            decimals = scan_digits(&cursor, base, number);
        }
        number->exponent = scan_exponent(&cursor) - decimals;
    }
    number->suffix = cursor;

    if (whole_digits + decimals == 0)
        return unexpected(text, expected, error);
    if (whole_digits + decimals > MAX_DIGITS)
        return fail(error, "%s has more than %d digits", scalar_excerpt(text).text, MAX_DIGITS);
    if (*cursor == ',' && digit_value(cursor[1], 10) >= 0)
        return fail(error, "the comma in %s is ambiguous; write decimals as 0.5, thousands as 1000",
                    scalar_excerpt(text).text);
    if (base == 10 && *first == '0' && whole_digits > 1)
        return fail(error, "%s could be octal or decimal; leave out the leading zero",
                    scalar_excerpt(text).text);
    return true;
}

/* 0 if there is no such unit. */
static uint64_t unit_factor(const char *suffix, enum measure measure) {
    for (size_t i = 0; i < MEASURES[measure].unit_count; i++)
        if (find_word(suffix, MEASURES[measure].units[i].names) >= 0)
            return MEASURES[measure].units[i].factor;
    return 0;
}

/* Rounds up. A result past 64 bits is only known to be so. */
static unsigned __int128 scale(const struct number *number, uint64_t factor, bool *exact) {
    unsigned __int128 value = number->mantissa;
    if (number->exponent < 0 || value <= UINT64_MAX)
        value *= factor;
    *exact = true;
    for (int i = 0; i > number->exponent; i--) {
        *exact &= value % 10 == 0;
        value /= 10;
    }
    for (int i = 0; i < number->exponent && value <= UINT64_MAX; i++)
        value *= 10;
    return value + !*exact;
}

/* Much of the world writes a thousand as 1.000. */
static bool has_thousands_point(const char *text) {
    const char *point = strchr(text, '.');
    return point && strspn(point + 1, DIGITS) == 3 && !*skip_blanks(point + 4);
}

bool scalar_parse_whole(const char *text, enum measure measure, uint64_t least, uint64_t most,
                        uint64_t *value, struct error *error) {
    struct number number;
    if (!scan_number(text, MEASURES[measure].expected, &number, error))
        return false;
    bool bare_zero = !number.mantissa && is_word(number.suffix, "");
    uint64_t factor = bare_zero ? 1 : unit_factor(number.suffix, measure);
    if (!factor)
        return unexpected(text, MEASURES[measure].expected, error);
    if (!bare_zero && has_thousands_point(text))
        return fail(error, "the point in %s is ambiguous; write a whole number without one",
                    scalar_excerpt(text).text);

    bool exact;
    unsigned __int128 scaled = scale(&number, factor, &exact);
    bool may_round = measure == MEASURE_SIZE && factor > 1; /* 0.1MiB */
    if (!exact && !may_round)
        return unexpected(text, MEASURES[measure].whole, error);
    if ((number.negative && scaled) || scaled < least || scaled > most)
        return fail(error, "%s is out of range; it must be %s to %s", scalar_excerpt(text).text,
                    scalar_spell_whole(least, measure).text,
                    scalar_spell_whole(most, measure).text);
    *value = (uint64_t)scaled;
    return true;
}

bool scalar_parse_real(const char *text, double *value, struct error *error) {
    struct number number;
    if (!scan_number(text, "a number", &number, error))
        return false;
    if (!is_word(number.suffix, ""))
        return unexpected(text, "a number", error);
    if (number.negative && number.mantissa)
        return fail(error, "%s is out of range; it cannot be negative", scalar_excerpt(text).text);

    /* strtod rounds correctly, and a text with no point reads the same in every locale. */
    const uint64_t split = 1000000000000000000U;
    char plain[64];
    snprintf(plain, sizeof plain, "%" PRIu64 "%018" PRIu64 "e%d",
             (uint64_t)(number.mantissa / split), (uint64_t)(number.mantissa % split),
             number.exponent);
    *value = strtod(plain, NULL);
    return isfinite(*value) || fail(error, "%s is too large", scalar_excerpt(text).text);
}

bool scalar_parse_boolean(const char *text, bool *value, struct error *error) {
    static const char *const PAIRS[] = {"false", "true", "no", "yes", "off", "on", "n",
                                        "y",     "f",    "t",  "0",   "1",   NULL};
    int index = find_word(text, PAIRS);
    if (index < 0)
        return unexpected(text, "true or false", error);
    *value = index % 2;
    return true;
}

bool scalar_parse_choice(const char *text, const char *const *choices, int *index,
                         struct error *error) {
    *index = find_word(text, choices);
    return *index >= 0 || unexpected(text, scalar_spell_choices(choices).text, error);
}

struct phrase scalar_spell_whole(uint64_t value, enum measure measure) {
    struct phrase phrase;
    const struct unit *unit = MEASURES[measure].units;
    while (value % unit->factor)
        unit++;
    snprintf(phrase.text, sizeof phrase.text, "%" PRIu64 "%s", value / unit->factor,
             value ? unit->names[0] : "");
    return phrase;
}

struct phrase scalar_spell_real(double value) {
    /* A trainer that links us may have chosen a locale with a decimal comma. */
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0), theirs = uselocale(plain);
    struct phrase phrase;
    for (int digits = DBL_DIG; digits <= DBL_DECIMAL_DIG; digits++) {
        snprintf(phrase.text, sizeof phrase.text, "%.*g", digits, value);
        if (strtod(phrase.text, NULL) == value)
            break;
    }
    uselocale(theirs);
    freelocale(plain);
    return phrase;
}

struct phrase scalar_spell_choices(const char *const *choices) {
    struct phrase phrase = {0};
    for (size_t i = 0; choices[i]; i++) {
        const char *separator = choices[i + 1] ? ", " : " or ";
        text_append(phrase.text, sizeof phrase.text, "%s%s", i ? separator : "", choices[i]);
    }
    return phrase;
}
