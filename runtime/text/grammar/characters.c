#include "runtime/text/grammar/characters.h"

#include <utf8proc.h>

#include "io/base/basics.h"
#include "runtime/text/grammar/terms.h"

enum { MAX_INDENT = 32 };

static Rule split_after(Grammar *grammar, uint32_t low, uint32_t middle, uint32_t high) {
    Rule upper = rule_utf8_range(grammar, middle + 1, high);
    return rule_either(grammar, rule_utf8_range(grammar, low, middle), upper);
}

/* The range is split until each part can be matched with one independent range for each byte of its UTF-8. */
Rule rule_utf8_range(Grammar *grammar, uint32_t low, uint32_t high) {
    static const uint32_t last_of_a_kind[] = {0x7F, 0x7FF, FIRST_SURROGATE - 1, LAST_SURROGATE, 0xFFFF};
    high = min_u64(high, LAST_CHARACTER);
    if (low > high || (low >= FIRST_SURROGATE && high <= LAST_SURROGATE))
        return RULE_NEVER;
    for (size_t i = 0; i < COUNT_OF(last_of_a_kind); i++)
        if (low <= last_of_a_kind[i] && last_of_a_kind[i] < high)
            return split_after(grammar, low, last_of_a_kind[i], high);
    uint8_t first[4];
    uint8_t last[4];
    size_t length = (size_t)utf8proc_encode_char((int32_t)low, first);
    utf8proc_encode_char((int32_t)high, last);
    for (size_t trailing = 1; trailing < length; trailing++) {
        uint32_t bits = (1u << 6 * trailing) - 1;
        if ((low | bits) == (high | bits))
            continue;
        if ((low & bits) != 0)
            return split_after(grammar, low, low | bits, high);
        if ((high & bits) != bits)
            return split_after(grammar, low, (high & ~bits) - 1, high);
    }
    Rule bytes[4];
    for (size_t i = 0; i < length; i++)
        bytes[i] = rule_range(grammar, first[i], last[i]);
    return rule_sequence(grammar, bytes, length);
}

static const char ESCAPED[] = "\"\\\b\f\n\r\t";
static const char ESCAPE_LETTERS[] = "\"\\bfnrt";

static Rule unescaped_range(Grammar *grammar, uint32_t low, uint32_t high) {
    static const uint32_t plain[][2] = {{' ', '"' - 1}, {'"' + 1, '\\' - 1}, {'\\' + 1, LAST_CHARACTER}};
    Rule rule = RULE_NEVER;
    for (size_t i = 0; i < COUNT_OF(plain); i++)
        rule = rule_either(
            grammar, rule_utf8_range(grammar, max_u64(low, plain[i][0]), min_u64(high, plain[i][1])), rule);
    return rule;
}

Rule rule_json_range(Grammar *grammar, uint32_t low, uint32_t high) {
    Rule rule = unescaped_range(grammar, low, high);
    for (size_t i = 0; ESCAPED[i]; i++)
        if (low <= (uint32_t)ESCAPED[i] && (uint32_t)ESCAPED[i] <= high)
            rule =
                rule_either(grammar, rule_text(grammar, (Span){(char[]){'\\', ESCAPE_LETTERS[i]}, 2}), rule);
    if (rule != RULE_NEVER || low >= ' ')
        return rule;
    /* The range has only control characters. Allowing the first is enough to let the string go on. */
    char escape[16];
    snprintf(escape, sizeof escape, "\\u%04x", low);
    return rule_word(grammar, escape);
}

/* Matches a \u escape after its backslash. Surrogates are allowed only in pairs. */
static Rule numeric_escape(Grammar *grammar) {
    Rule hex = rule_any_of(grammar, "0123456789abcdefABCDEF");
    Rule d = rule_any_of(grammar, "dD");
    Rule high_half = SEQUENCE(grammar, d, rule_any_of(grammar, "89abAB"), hex, hex);
    Rule pair_start =
        SEQUENCE(grammar, high_half, rule_word(grammar, "\\u"), d, rule_any_of(grammar, "cdefCDEF"));
    Rule start = rule_either(grammar, SEQUENCE(grammar, rule_any_of(grammar, "0123456789abcefABCEF"), hex),
                             SEQUENCE(grammar, d, rule_range(grammar, '0', '7')));
    return SEQUENCE(grammar, rule_range(grammar, 'u', 'u'), rule_either(grammar, pair_start, start), hex,
                    hex);
}

Rule rule_json_character(Grammar *grammar, bool numeric_escapes) {
    Rule escaped = rule_either(grammar, numeric_escapes ? numeric_escape(grammar) : RULE_NEVER,
                               rule_any_of(grammar, "\"\\/bfnrt"));
    return rule_either(grammar, SEQUENCE(grammar, rule_range(grammar, '\\', '\\'), escaped),
                       unescaped_range(grammar, 0, LAST_CHARACTER));
}

Rule rule_json_space(Grammar *grammar) {
    Rule indent = rule_repeat(grammar, rule_any_of(grammar, " \t"), 0, MAX_INDENT);
    return rule_optional(grammar, rule_either(grammar, rule_range(grammar, ' ', ' '),
                                              SEQUENCE(grammar, rule_range(grammar, '\n', '\n'), indent)));
}
