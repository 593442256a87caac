/* The filters on strings, numbers and single values. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "runtime/text/jinja/value.h"

static Value call_string_method(JinjaRun *run, const char *name, JinjaCall call) {
    call.self = text_value(value_text(run, call.self));
    return builtin_call(run, method_find(VALUE_STRING, text_of(name)), call);
}

static Value trim(JinjaRun *run, const JinjaCall *call) {
    return call_string_method(run, "strip", *call);
}

static Value replace(JinjaRun *run, const JinjaCall *call) {
    Value arguments[] = {text_value(value_text(run, call_argument(run, call, 0, "old", UNDEFINED))),
                         text_value(value_text(run, call_argument(run, call, 1, "new", UNDEFINED))),
                         call_argument(run, call, 2, "count", NONE)};
    return call_string_method(
        run, "replace",
        (JinjaCall){.self = call->self, .positional = {.items = arguments, .count = 3, .capacity = 3}});
}

static Value recase(JinjaRun *run, const JinjaCall *call) {
    return text_value(text_recase(run, value_text(run, call->self), (LetterCase)call->variant));
}

enum { AS_IS, MARK_SAFE, ESCAPE };

static Value to_string(JinjaRun *run, const JinjaCall *call) {
    Text text = value_text(run, call->self);
    text.markup |= call->variant == MARK_SAFE;
    return text_value(call->variant == ESCAPE ? text_escape_html(run, text) : text);
}

static Value or_default(JinjaRun *run, const JinjaCall *call) {
    bool if_false = value_truth(call_argument(run, call, 1, "boolean", NONE));
    bool missing = call->self.kind == VALUE_UNDEFINED || (if_false && !value_truth(call->self));
    return missing ? call_argument(run, call, 0, "default_value", string_value("")) : call->self;
}

static Text indentation(JinjaRun *run, Value width) {
    return width.kind == VALUE_STRING ? width.text
                                      : value_operate(run, OP_MULTIPLY, string_value(" "), width).text;
}

static Value indent(JinjaRun *run, const JinjaCall *call) {
    Text margin = indentation(run, call_argument(run, call, 0, "width", integer_value(4)));
    bool first = value_truth(call_argument(run, call, 1, "first", NONE));
    bool blank = value_truth(call_argument(run, call, 2, "blank", NONE));
    Value ended = value_operate(run, OP_CONCAT, text_value(expect_text(run, call->self)), string_value("\n"));
    const List *lines = call_string_method(run, "splitlines", (JinjaCall){.self = ended}).list;
    StringBuilder out = {.run = run};
    for (size_t i = 0; i < lines->count; i++) {
        builder_add_string(&out, i > 0 ? "\n" : "", false);
        bool indented = i == 0 ? first : blank || lines->items[i].text.length > 0;
        if (indented)
            builder_add(&out, margin);
        builder_add(&out, lines->items[i].text);
    }
    return text_value(builder_text(&out));
}

static Value truncate_text(JinjaRun *run, const JinjaCall *call) {
    Text text = expect_text(run, call->self);
    Text end = expect_text(run, call_argument(run, call, 2, "end", string_value("...")));
    double limit = expect_number(run, call_argument(run, call, 0, "length", integer_value(255)));
    double leeway = expect_number(run, call_argument(run, call, 3, "leeway", integer_value(5)));
    double kept = fmin(limit, text.length) - (double)text_characters(run, end);
    if ((double)text_characters(run, text) <= limit + leeway)
        return call->self;
    text = text_slice(text, 0, text_offset(run, text, (size_t)fmax(kept, 0)));
    const char *space = memrchr(text.data, ' ', text.length);
    if (space && !value_truth(call_argument(run, call, 1, "killwords", NONE)))
        text = text_slice(text, 0, (size_t)(space - text.data));
    return value_operate(run, OP_CONCAT, text_value(text), text_value(end));
}

static Value format(JinjaRun *run, const JinjaCall *call) {
    Value arguments = call->named.count ? list_copy(run, &call->named, VALUE_DICT)
                                        : list_copy(run, &call->positional, VALUE_TUPLE);
    return text_value(format_percent(run, value_text(run, call->self), arguments));
}

/* This is transformers' own tojson, which unlike Jinja's keeps the order of keys and escapes no HTML. */
static Value to_json(JinjaRun *run, const JinjaCall *call) {
    Value width = call_argument(run, call, 1, "indent", NONE);
    Value separators = call_argument(run, call, 2, "separators", NONE);
    JsonStyle style = {.ascii = value_truth(call_argument(run, call, 0, "ensure_ascii", NONE)),
                       .sort_keys = value_truth(call_argument(run, call, 3, "sort_keys", NONE)),
                       .multiline = width.kind != VALUE_NONE,
                       .item_separator = text_of(width.kind == VALUE_NONE ? ", " : ","),
                       .key_separator = text_of(": ")};
    if (style.multiline)
        style.indent = indentation(run, width);
    if (separators.kind != VALUE_NONE) {
        style.item_separator = expect_text(run, value_subscript(run, separators, integer_value(0)));
        style.key_separator = expect_text(run, value_subscript(run, separators, integer_value(1)));
    }
    StringBuilder out = {.run = run};
    print_json(&out, call->self, &style, 0);
    return text_value(builder_text(&out));
}

static Value from_json(JinjaRun *run, const JinjaCall *call) {
    return value_parse_json(run, expect_text(run, call->self));
}

/* Returns a number, or the number that a string spells. Anything else gives NAN. */
static double read_number(JinjaRun *run, Value value) {
    if (is_number(value) || value.kind == VALUE_UNDEFINED)
        return expect_number(run, value);
    if (value.kind != VALUE_STRING)
        return NAN;
    Text text = text_copy(run, text_strip(run, value.text, NULL, STRIP_BOTH));
    char *end;
    double number = strtod(text.data, &end);
    return text.length && end == text.data + text.length && !strpbrk(text.data, "xX") ? number : NAN;
}

static Value to_float(JinjaRun *run, const JinjaCall *call) {
    double number = read_number(run, call->self);
    return isnan(number) ? call_argument(run, call, 0, "default", float_value(0)) : float_value(number);
}

static Value to_integer(JinjaRun *run, const JinjaCall *call) {
    if (is_integral(call->self))
        return integer_value(call->self.integer);
    double number = read_number(run, call->self);
    if (!isfinite(number))
        return call_argument(run, call, 0, "default", integer_value(0));
    if (fabs(number) > 0x1p53)
        run_fail(run, STATUS_UNSUPPORTED, "%g is too large to convert to an integer exactly", number);
    return integer_value((int64_t)number);
}

static Value absolute(JinjaRun *run, const JinjaCall *call) {
    return value_operate(run, OP_MULTIPLY, call->self,
                         integer_value(expect_number(run, call->self) < 0 ? -1 : 1));
}

static Value round_number(JinjaRun *run, const JinjaCall *call) {
    double number = expect_number(run, call->self);
    int64_t digits = expect_integer(run, call_argument(run, call, 0, "precision", integer_value(0)));
    Text method = expect_text(run, call_argument(run, call, 1, "method", string_value("common")));
    if (digits < 0 || digits > 17)
        run_fail(run, STATUS_UNSUPPORTED, "only rounding to between 0 and 17 decimals is supported");
    double scale = pow(10, (double)digits);
    if (!text_is(method, "common"))
        return float_value((text_is(method, "ceil") ? ceil(number * scale) : floor(number * scale)) / scale);
    char text[340]; /* A double has up to 309 digits before the point. */
    snprintf(text, sizeof text, "%.*f", (int)digits, number);
    return is_integral(call->self) ? call->self : float_value(strtod(text, NULL));
}

static Value attribute(JinjaRun *run, const JinjaCall *call) {
    Text name = expect_text(run, call_argument(run, call, 0, "name", NONE));
    bool is_key = call->self.kind == VALUE_DICT && !method_find(VALUE_DICT, name);
    return is_key ? undefined_value(name) : value_attribute(run, call->self, name);
}

static const Builtin FILTERS[] = {
    {"trim", trim, 0},
    {"tojson", to_json, 0},
    {"from_json", from_json, 0}, /* not in transformers, but in the templates of some GGUF files */
    {"default", or_default, 0},
    {"d", or_default, 0},
    {"string", to_string, AS_IS},
    {"safe", to_string, MARK_SAFE},
    {"escape", to_string, ESCAPE},
    {"e", to_string, ESCAPE},
    {"replace", replace, 0},
    {"lower", recase, CASE_LOWER},
    {"upper", recase, CASE_UPPER},
    {"capitalize", recase, CASE_CAPITAL},
    {"title", recase, CASE_TITLE_WORDS},
    {"indent", indent, 0},
    {"truncate", truncate_text, 0},
    {"format", format, 0},
    {"int", to_integer, 0},
    {"float", to_float, 0},
    {"abs", absolute, 0},
    {"round", round_number, 0},
    {"attr", attribute, 0},
    {0},
};

const Builtin *filter_find(Text name) {
    const Builtin *filter = builtin_find(FILTERS, name);
    return filter ? filter : builtin_find(SEQUENCE_FILTERS, name);
}

Value filter_apply(JinjaRun *run, Text name, JinjaCall call) {
    const Builtin *filter = filter_find(name);
    if (!filter)
        run_fail(run, STATUS_UNSUPPORTED, "the filter '%.*s' is not supported", TEXT_ARGS(name));
    return builtin_call(run, filter, call);
}
