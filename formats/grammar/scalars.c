#include "formats/grammar/scalars.h"

#include <math.h>

/* With so few digits, every number is exact in a double and fits a 64-bit integer. */
enum { MAX_DIGITS = 15, MAX_BOUNDED_DECIMALS = 8, MAX_INDENT = 32 };

/* Numbers with a fixed count of decimals, handled as integers. */
typedef struct {
    Grammar *grammar;
    int decimals;
    Rule any[MAX_DIGITS + 1]; /* so many digits, with the point where it belongs */
} Scale;

static int64_t power_of_ten(int exponent) {
    return exponent ? 10 * power_of_ten(exponent - 1) : 1;
}

/* The digit that has `places` - 1 others after it. */
static Rule digit(const Scale *scale, int places, int64_t low, int64_t high) {
    Grammar *grammar = scale->grammar;
    Rule point = places == scale->decimals ? rule_range(grammar, '.', '.') : RULE_EMPTY;
    return SEQUENCE(grammar, point, rule_range(grammar, (uint8_t)('0' + low), (uint8_t)('0' + high)));
}

static Rule digits_between(const Scale *scale, int places, int64_t low, int64_t high) {
    Grammar *grammar = scale->grammar;
    if (low == 0 && high == power_of_ten(places) - 1)
        return scale->any[places];
    int64_t unit = power_of_ten(places - 1), first = low / unit, last = high / unit;
    if (first == last)
        return SEQUENCE(grammar, digit(scale, places, first, first),
                        digits_between(scale, places - 1, low % unit, high % unit));
    Rule edges = RULE_NEVER;
    if (low % unit != 0)
        edges = digits_between(scale, places, low, ++first * unit - 1);
    if (high % unit != unit - 1)
        edges = rule_either(grammar, digits_between(scale, places, last-- * unit, high), edges);
    return rule_either(grammar, SEQUENCE(grammar, digit(scale, places, first, last), scale->any[places - 1]),
                       edges);
}

/* The least integer that, with the point put in, reads back as at least `bound`. */
static int64_t least_reaching(double bound, int decimals) {
    double unit = (double)power_of_ten(decimals), limit = (double)power_of_ten(MAX_DIGITS);
    if (fabs(bound * unit) >= limit)
        return (int64_t)copysign(limit, bound);
    int64_t least = (int64_t)ceil(bound * unit) - 1;
    while ((double)least / unit < bound)
        least++;
    return least;
}

static Rule magnitudes(const Scale *scale, int64_t low, int64_t high) {
    Rule rule = RULE_NEVER;
    for (int places = scale->decimals + 1; places <= MAX_DIGITS; places++) {
        int64_t from = places == scale->decimals + 1 ? 0 : power_of_ten(places - 1),
                to = power_of_ten(places) - 1;
        from = low > from ? low : from;
        to = high < to ? high : to;
        if (from <= to)
            rule = rule_either(scale->grammar, digits_between(scale, places, from, to), rule);
    }
    return rule;
}

static Rule bounded_number(Grammar *grammar, double low, double high, int decimals) {
    Scale scale = {grammar, decimals, {RULE_EMPTY}};
    for (int places = 1; places <= MAX_DIGITS; places++)
        scale.any[places] = SEQUENCE(grammar, digit(&scale, places, 0, 9), scale.any[places - 1]);
    int64_t least = least_reaching(low, decimals), most = -least_reaching(-high, decimals);
    Rule negative =
        SEQUENCE(grammar, rule_range(grammar, '-', '-'), magnitudes(&scale, most < 0 ? -most : 1, -least));
    return rule_either(grammar, negative, magnitudes(&scale, least, most));
}

static Rule free_number(Grammar *grammar, bool fractions) {
    Rule any = rule_range(grammar, '0', '9');
    Rule whole =
        rule_either(grammar, rule_range(grammar, '0', '0'),
                    SEQUENCE(grammar, rule_range(grammar, '1', '9'), rule_repeat(grammar, any, 0, 17)));
    whole = SEQUENCE(grammar, rule_optional(grammar, rule_range(grammar, '-', '-')), whole);
    if (!fractions)
        return whole;
    Rule decimals = SEQUENCE(grammar, rule_range(grammar, '.', '.'), rule_repeat(grammar, any, 1, 17));
    Rule exponent =
        SEQUENCE(grammar, rule_any_of(grammar, "eE"), rule_optional(grammar, rule_any_of(grammar, "+-")),
                 rule_repeat(grammar, any, 1, 2));
    return SEQUENCE(grammar, whole, rule_optional(grammar, decimals), rule_optional(grammar, exponent));
}

Rule rule_number(Grammar *grammar, double low, double high, bool fractions) {
    if (isinf(low) && isinf(high))
        return free_number(grammar, fractions);
    Rule rule = RULE_NEVER;
    for (int decimals = 0; decimals <= (fractions ? MAX_BOUNDED_DECIMALS : 0); decimals++)
        rule = rule_either(grammar, bounded_number(grammar, low, high, decimals), rule);
    return rule;
}

Rule rule_character(Grammar *grammar, uint8_t lowest, const char *excluded) {
    /* The ranges of the first two bytes, and how many more follow. */
    static const uint8_t forms[][5] = {{0xC2, 0xDF, 0x80, 0xBF, 0}, {0xE0, 0xE0, 0xA0, 0xBF, 1},
                                       {0xE1, 0xEC, 0x80, 0xBF, 1}, {0xED, 0xED, 0x80, 0x9F, 1},
                                       {0xEE, 0xEF, 0x80, 0xBF, 1}, {0xF0, 0xF0, 0x90, 0xBF, 2},
                                       {0xF1, 0xF3, 0x80, 0xBF, 2}, {0xF4, 0xF4, 0x80, 0x8F, 2}};
    Rule next = rule_range(grammar, 0x80, 0xBF), rule = RULE_NEVER;
    Rule more[] = {RULE_EMPTY, next, SEQUENCE(grammar, next, next)};
    for (size_t i = 0; i < sizeof forms / sizeof *forms; i++) {
        const uint8_t *form = forms[i];
        rule = rule_either(grammar,
                           SEQUENCE(grammar, rule_range(grammar, form[0], form[1]),
                                    rule_range(grammar, form[2], form[3]), more[form[4]]),
                           rule);
    }
    for (; *excluded; lowest = (uint8_t)(*excluded++ + 1))
        rule = rule_either(grammar, rule_range(grammar, lowest, (uint8_t)(*excluded - 1)), rule);
    return rule_either(grammar, rule_range(grammar, lowest, 0x7F), rule);
}

/* Half a surrogate pair is no character, and a whole one can be written as it is. */
static Rule numeric_escape(Grammar *grammar) {
    Rule hex = rule_any_of(grammar, "0123456789abcdefABCDEF");
    Rule start = rule_either(grammar, SEQUENCE(grammar, rule_any_of(grammar, "0123456789abcefABCEF"), hex),
                             SEQUENCE(grammar, rule_any_of(grammar, "dD"), rule_range(grammar, '0', '7')));
    return SEQUENCE(grammar, rule_range(grammar, 'u', 'u'), start, hex, hex);
}

Rule rule_json_character(Grammar *grammar, bool numeric_escapes) {
    Rule escaped = rule_either(grammar, numeric_escapes ? numeric_escape(grammar) : RULE_NEVER,
                               rule_any_of(grammar, "\"\\/bfnrt"));
    return rule_either(grammar, SEQUENCE(grammar, rule_range(grammar, '\\', '\\'), escaped),
                       rule_character(grammar, ' ', "\"\\"));
}

Rule rule_json_space(Grammar *grammar) {
    Rule indent = rule_repeat(grammar, rule_any_of(grammar, " \t"), 0, MAX_INDENT);
    return rule_optional(grammar, rule_either(grammar, rule_range(grammar, ' ', ' '),
                                              SEQUENCE(grammar, rule_range(grammar, '\n', '\n'), indent)));
}
