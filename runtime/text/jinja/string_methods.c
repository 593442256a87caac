/* The methods of Python's str. */
#include <utf8proc.h>

#include "runtime/text/jinja/value.h"

enum { AT_START, AT_END };

static Text text_argument(JinjaRun *run, const JinjaCall *call, size_t index, const char *name) {
    return expect_text(run, call_argument(run, call, index, name, NONE));
}

static Value strip(JinjaRun *run, const JinjaCall *call) {
    Value set = call_argument(run, call, 0, "chars", NONE);
    Text characters = set.kind == VALUE_NONE ? text_of("") : expect_text(run, set);
    return text_value(
        text_strip(run, call->self.text, set.kind == VALUE_NONE ? NULL : &characters, call->variant));
}

static Value recase(JinjaRun *run, const JinjaCall *call) {
    return text_value(text_recase(run, call->self.text, (LetterCase)call->variant));
}

static Value replace(JinjaRun *run, const JinjaCall *call) {
    Value count = call_argument(run, call, 2, "count", NONE);
    return text_value(text_replace(run, call->self.text, text_argument(run, call, 0, "old"),
                                   text_argument(run, call, 1, "new"),
                                   count.kind == VALUE_NONE ? -1 : expect_integer(run, count)));
}

/* Returns the part of the string that the optional start and end arguments select. */
static Text window(JinjaRun *run, const JinjaCall *call) {
    if (call->positional.count < 2)
        return call->self.text;
    return value_slice(run, call->self, call->positional.items[1], call_argument(run, call, 2, NULL, NONE),
                       NONE)
        .text;
}

static bool has_affix(JinjaRun *run, Text text, Text affix, int side) {
    run_charge(run, 1 + affix.length / COMPARED_BYTES_PER_STEP);
    return affix.length <= text.length &&
           text_has_at(text, side == AT_END ? text.length - affix.length : 0, affix);
}

static Value test_affix(JinjaRun *run, const JinjaCall *call) {
    Value affixes = call_argument(run, call, 0, NULL, NONE);
    const List *choices = is_list(affixes) ? affixes.list : &(List){.items = &affixes, .count = 1};
    Text text = window(run, call);
    for (size_t i = 0; i < choices->count; i++)
        if (has_affix(run, text, expect_text(run, choices->items[i]), call->variant))
            return boolean_value(true);
    return boolean_value(false);
}

static Value remove_affix(JinjaRun *run, const JinjaCall *call) {
    Text text = call->self.text;
    Text affix = text_argument(run, call, 0, NULL);
    if (!has_affix(run, text, affix, call->variant))
        return call->self;
    return text_value(call->variant == AT_END ? text_slice(text, 0, text.length - affix.length)
                                              : text_slice(text, affix.length, text.length));
}

static int64_t find_from(JinjaRun *run, Text text, Text part, int side) {
    if (side == AT_START)
        return text_find(run, text, part, 0);
    for (int64_t at = (int64_t)text.length - part.length; at >= 0; at--)
        if (has_affix(run, text_slice(text, (size_t)at, text.length), part, AT_START))
            return at;
    return -1;
}

static Value find(JinjaRun *run, const JinjaCall *call) {
    Text whole = call->self.text;
    Text text = window(run, call);
    int64_t found = find_from(run, text, text_argument(run, call, 0, NULL), call->variant);
    if (found < 0)
        return integer_value(-1);
    return integer_value(
        (int64_t)text_characters(run, text_slice(whole, 0, (size_t)(text.data - whole.data + found))));
}

static Value find_or_fail(JinjaRun *run, const JinjaCall *call) {
    Value found = find(run, call);
    if (found.integer < 0)
        run_fail(run, STATUS_INVALID, "the substring is not there");
    return found;
}

static Value count(JinjaRun *run, const JinjaCall *call) {
    Text text = window(run, call);
    Text part = text_argument(run, call, 0, NULL);
    if (!part.length)
        return integer_value((int64_t)text_characters(run, text) + 1);
    int64_t total = 0;
    int64_t at = text_find(run, text, part, 0);
    while (at >= 0) {
        total++;
        at = text_find(run, text, part, (size_t)at + part.length);
    }
    return integer_value(total);
}

/* Splits `text` at the separator nearest to `side`. *piece gets the part on that side, and *text keeps the
 * rest. Returns false if there is no separator. */
static bool cut_at(JinjaRun *run, Text *text, Text separator, int side, Text *piece) {
    if (!separator.length)
        run_fail(run, STATUS_INVALID, "the separator is empty");
    int64_t at = find_from(run, *text, separator, side);
    if (at < 0)
        return false;
    Text before = text_slice(*text, 0, (size_t)at);
    Text after = text_slice(*text, (size_t)at + separator.length, text->length);
    *piece = side == AT_START ? before : after;
    *text = side == AT_START ? after : before;
    return true;
}

static List find_words(JinjaRun *run, Text text) {
    List words = {0};
    size_t start = 0;
    run_charge(run, text.length / STEP_BYTES);
    for (size_t at = 0, next; at <= text.length; at = next) {
        int32_t code;
        next = text_next(text, at, &code);
        if (at < text.length && !is_python_space(code))
            continue;
        if (at > start)
            list_add(run, &words, text_value(text_slice(text, start, at)));
        start = next;
    }
    return words;
}

static Value split_at_spaces(JinjaRun *run, Text text, int64_t limit, int side) {
    List words = find_words(run, text);
    if (limit >= 0 && (size_t)limit < words.count) { /* the words beyond the limit stay in one piece */
        size_t index = side == AT_START ? (size_t)limit : words.count - 1 - (size_t)limit;
        Text *word = &words.items[index].text;
        size_t start = (size_t)(word->data - text.data);
        *word = side == AT_START ? text_slice(text, start, text.length)
                                 : text_slice(text, 0, start + word->length);
        words = (List){.items = words.items + (side == AT_START ? 0 : index), .count = (size_t)limit + 1};
    }
    return list_copy(run, &words, VALUE_LIST);
}

static Value split(JinjaRun *run, const JinjaCall *call) {
    Value separator = call_argument(run, call, 0, "sep", NONE);
    int64_t limit = expect_integer(run, call_argument(run, call, 1, "maxsplit", integer_value(-1)));
    Text text = call->self.text;
    Text piece;
    if (separator.kind == VALUE_NONE)
        return split_at_spaces(run, text, limit, call->variant);
    Value pieces = container_value(run, VALUE_LIST);
    while ((int64_t)pieces.list->count != limit &&
           cut_at(run, &text, expect_text(run, separator), call->variant, &piece))
        list_add(run, pieces.list, text_value(piece));
    list_add(run, pieces.list, text_value(text));
    return call->variant == AT_START ? pieces : value_slice(run, pieces, NONE, NONE, integer_value(-1));
}

static Value partition(JinjaRun *run, const JinjaCall *call) {
    Text rest = call->self.text;
    Text separator = text_argument(run, call, 0, NULL);
    Text piece = rest;
    if (cut_at(run, &rest, separator, call->variant, &piece)) {
        size_t at = call->variant == AT_START ? piece.length : rest.length;
        separator = text_slice(call->self.text, at, at + separator.length);
    } else {
        rest = separator = text_of("");
    }
    Value parts =
        pair_value(run, text_value(call->variant == AT_START ? piece : rest), text_value(separator));
    list_add(run, parts.list, text_value(call->variant == AT_START ? rest : piece));
    return parts;
}

static bool ends_line(int32_t code) {
    return (code >= '\n' && code <= '\r') || (code >= 0x1C && code <= 0x1E) || code == 0x85 ||
           code == 0x2028 || code == 0x2029;
}

static Value split_lines(JinjaRun *run, const JinjaCall *call) {
    bool keep_ends = value_truth(call_argument(run, call, 0, "keepends", NONE));
    Text text = call->self.text;
    Value lines = container_value(run, VALUE_LIST);
    run_charge(run, text.length / STEP_BYTES);
    for (size_t at = 0, start = 0, next; at < text.length; at = next) {
        int32_t code;
        next = text_next(text, at, &code);
        if (text_has_at(text, at, text_of("\r\n")))
            next++;
        if (ends_line(code) || next == text.length) {
            list_add(run, lines.list,
                     text_value(text_slice(text, start, ends_line(code) && !keep_ends ? at : next)));
            start = next;
        }
    }
    return lines;
}

static Value join(JinjaRun *run, const JinjaCall *call) {
    const List *items = value_items(run, call_argument(run, call, 0, NULL, NONE));
    StringBuilder out = {.run = run};
    run_charge(run, items->count);
    for (size_t i = 0; i < items->count; i++) {
        if (i)
            builder_add(&out, call->self.text);
        builder_add(&out, expect_text(run, items->items[i]));
    }
    return text_value(builder_text(&out));
}

enum { PAD_RIGHT, PAD_LEFT, PAD_ZEROS };

static Value pad(JinjaRun *run, const JinjaCall *call) {
    Text text = call->self.text;
    Text fill = expect_text(
        run, call_argument(run, call, 1, NULL, string_value(call->variant == PAD_ZEROS ? "0" : " ")));
    int64_t width = expect_integer(run, call_argument(run, call, 0, NULL, NONE));
    bool has_sign = text.length > 0 && (text.data[0] == '-' || text.data[0] == '+');
    size_t at = 0; /* where the padding goes */
    if (call->variant == PAD_RIGHT)
        at = text.length;
    else if (call->variant == PAD_ZEROS && has_sign)
        at = 1;
    StringBuilder out = {.run = run};
    builder_add(&out, text_slice(text, 0, at));
    builder_repeat(&out, fill, width < 0 ? 0 : width - (int64_t)text_characters(run, text));
    builder_add(&out, text_slice(text, at, text.length));
    return text_value(builder_text(&out));
}

enum {
    IS_LETTER = 1,
    IS_DIGIT = 2,
    IS_SPACE = 4,
    IS_LOWER = 8,
    IS_UPPER = 16,
    IS_CASED = IS_LOWER | IS_UPPER
};

static int classify(int32_t code) {
    switch (utf8proc_category(code)) {
    case UTF8PROC_CATEGORY_LL: return IS_LETTER | IS_LOWER;
    case UTF8PROC_CATEGORY_LU: return IS_LETTER | IS_UPPER;
    case UTF8PROC_CATEGORY_LT:
    case UTF8PROC_CATEGORY_LM:
    case UTF8PROC_CATEGORY_LO: return IS_LETTER;
    case UTF8PROC_CATEGORY_ND: return IS_DIGIT;
    default: return is_python_space(code) ? IS_SPACE : 0;
    }
}

static Value test_class(JinjaRun *run, const JinjaCall *call) {
    Text text = call->self.text;
    bool all = text.length > 0;
    int seen = 0;
    run_charge(run, text.length / STEP_BYTES);
    for (size_t at = 0; at < text.length;) {
        int32_t code;
        at = text_next(text, at, &code);
        seen |= classify(code);
        all &= (classify(code) & call->variant) != 0;
    }
    return boolean_value(call->variant & IS_CASED ? (seen & IS_CASED) == call->variant : all);
}

const Builtin STRING_METHODS[] = {
    {"strip", strip, STRIP_BOTH},
    {"lstrip", strip, STRIP_LEFT},
    {"rstrip", strip, STRIP_RIGHT},
    {"split", split, AT_START},
    {"rsplit", split, AT_END},
    {"splitlines", split_lines, 0},
    {"partition", partition, AT_START},
    {"rpartition", partition, AT_END},
    {"startswith", test_affix, AT_START},
    {"endswith", test_affix, AT_END},
    {"removeprefix", remove_affix, AT_START},
    {"removesuffix", remove_affix, AT_END},
    {"find", find, AT_START},
    {"rfind", find, AT_END},
    {"index", find_or_fail, AT_START},
    {"rindex", find_or_fail, AT_END},
    {"count", count, 0},
    {"replace", replace, 0},
    {"join", join, 0},
    {"format", format_braces, 0},
    {"lower", recase, CASE_LOWER},
    {"upper", recase, CASE_UPPER},
    {"capitalize", recase, CASE_CAPITAL},
    {"title", recase, CASE_TITLE},
    {"ljust", pad, PAD_RIGHT},
    {"rjust", pad, PAD_LEFT},
    {"zfill", pad, PAD_ZEROS},
    {"isalpha", test_class, IS_LETTER},
    {"isdigit", test_class, IS_DIGIT},
    {"isalnum", test_class, IS_LETTER | IS_DIGIT},
    {"isspace", test_class, IS_SPACE},
    {"islower", test_class, IS_LOWER},
    {"isupper", test_class, IS_UPPER},
    {0},
};
