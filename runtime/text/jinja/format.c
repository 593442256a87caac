/* Python's two ways to fill in a string: "%s" % x and "{}".format(x). */
#include <ctype.h>
#include <math.h>
#include <stdio.h>

#include "runtime/text/jinja/value.h"

enum { MAX_PRECISION = 100 };

typedef struct {
    bool left, zeros;
    int64_t width, precision; /* -1 if there is none */
    char type;
} Field;

static char peek(Text text, size_t at) {
    return at < text.length ? text.data[at] : '\0';
}

static int64_t read_count(Text text, size_t *at) {
    int64_t count = 0;
    for (; isdigit((uint8_t)peek(text, *at)) && count <= JINJA_MAX_TEXT; (*at)++)
        count = count * 10 + (text.data[*at] - '0');
    return count;
}

/* Reads a field's specification, which has the form [0][width][.precision][type]. */
static void read_field(Text format, size_t *at, Field *field) {
    field->zeros = peek(format, *at) == '0';
    field->width = read_count(format, at);
    field->precision = -1;
    if (peek(format, *at) == '.') {
        ++*at;
        field->precision = read_count(format, at);
    }
    if (isalpha((uint8_t)peek(format, *at))) {
        field->type = format.data[*at];
        (*at)++;
    }
}

static Text convert(JinjaRun *run, Field field, Value value) {
    char digits[320 + MAX_PRECISION];
    int precision = field.precision < 0 ? 6 : (int)min_u64((uint64_t)field.precision, MAX_PRECISION);
    StringBuilder out = {.run = run};
    switch (field.type) {
    case 's': builder_add(&out, value_text(run, value)); break;
    case 'r': print_repr(&out, value); break;
    case 'd':
    case 'i':
        if (is_integral(value))
            return value_text(run, integer_value(value.integer));
        /* Adding 0.0 turns a negative zero into zero. */
        snprintf(digits, sizeof digits, "%.0f", trunc(expect_number(run, value)) + 0.0);
        return text_copy(run, text_of(digits));
    case 'f':
    case 'g':
        snprintf(digits, sizeof digits, field.type == 'f' ? "%.*f" : "%.*g", precision,
                 expect_number(run, value));
        return text_copy(run, text_of(digits));
    default: run_fail(run, STATUS_UNSUPPORTED, "only the formats s, r, d, f and g are supported");
    }
    Text text = builder_text(&out);
    return field.precision < 0 ? text : text_slice(text, 0, text_offset(run, text, (size_t)field.precision));
}

static void print_field(StringBuilder *out, Field field, Value value) {
    Text text = convert(out->run, field, value);
    int64_t padding = field.width - (int64_t)text_characters(out->run, text);
    bool zeros = field.zeros && is_number(value) && !field.left;
    size_t sign = zeros && peek(text, 0) == '-' ? 1 : 0; /* Zeros go after the sign. */
    builder_add(out, text_slice(text, 0, sign));
    builder_repeat(out, text_of(zeros ? "0" : " "), field.left ? 0 : padding);
    builder_add(out, text_slice(text, sign, text.length));
    builder_repeat(out, text_of(" "), field.left ? padding : 0);
}

static Value pick(JinjaRun *run, const List *values, size_t index) {
    if (index >= values->count)
        run_fail(run, STATUS_INVALID, "a format string has more fields than arguments");
    return values->items[index];
}

static Value pick_named(JinjaRun *run, const List *values, Text name) {
    const Value *found = dict_find(run, values, text_value(name));
    if (!found)
        fail_type(run, "", undefined_value(name));
    return *found;
}

Text format_percent(JinjaRun *run, Text format, Value arguments) {
    const List *values =
        arguments.kind == VALUE_TUPLE ? arguments.list : &(List){.items = &arguments, .count = 1};
    StringBuilder out = {.run = run};
    size_t at = 0;
    size_t used = 0;
    for (;;) {
        int64_t found = text_find(run, format, text_of("%"), at);
        if (found < 0)
            break;
        builder_add(&out, text_slice(format, at, (size_t)found));
        at = (size_t)found + 1;
        if (peek(format, at) == '%') {
            builder_add(&out, text_slice(format, (size_t)found, at));
            at++;
            continue;
        }
        Value value;
        bool is_named = peek(format, at) == '(' && arguments.kind == VALUE_DICT;
        int64_t close = is_named ? text_find(run, format, text_of(")"), at) : -1;
        if (close >= 0) {
            value = pick_named(run, arguments.list, text_slice(format, at + 1, (size_t)close));
            at = (size_t)close + 1;
        } else {
            value = pick(run, values, used);
            used++;
        }
        Field field = {.left = peek(format, at) == '-'};
        if (field.left)
            at++;
        read_field(format, &at, &field);
        print_field(&out, field, value);
    }
    builder_add(&out, text_slice(format, at, format.length));
    return builder_text(&out);
}

/* Fills in the field that starts after the "{" at `at`, and gives the offset after its "}". */
static size_t fill_braces(StringBuilder *out, const JinjaCall *call, size_t at, size_t *used) {
    Text format = call->self.text;
    at++;
    size_t start = at;
    Value value;
    if (isdigit((uint8_t)peek(format, at))) {
        value = pick(out->run, &call->positional, (size_t)read_count(format, &at));
    } else {
        while (isalnum((uint8_t)peek(format, at)) || peek(format, at) == '_')
            at++;
        if (at > start) {
            value = pick_named(out->run, &call->named, text_slice(format, start, at));
        } else {
            value = pick(out->run, &call->positional, *used);
            (*used)++;
        }
    }
    Field field = {.type = 's', .precision = -1, .left = !is_number(value)};
    if (text_has_at(format, at, text_of("!r"))) {
        field.type = 'r';
        at += 2;
    }
    if (peek(format, at) == ':') {
        at++;
        char align = peek(format, at);
        if (align == '<' || align == '>') {
            field.left = align == '<';
            at++;
        }
        read_field(format, &at, &field);
    }
    if (peek(format, at) != '}')
        run_fail(out->run, STATUS_UNSUPPORTED, "a field of the format \"%.*s\" is not supported",
                 TEXT_ARGS(format));
    print_field(out, field, value);
    return at + 1;
}

Value format_braces(JinjaRun *run, const JinjaCall *call) {
    Text format = call->self.text;
    StringBuilder out = {.run = run};
    size_t used = 0;
    for (size_t at = 0; at < format.length;) {
        char byte = format.data[at];
        bool doubled = (byte == '{' || byte == '}') && peek(format, at + 1) == byte;
        if (byte == '{' && !doubled) {
            at = fill_braces(&out, call, at, &used);
        } else {
            builder_add(&out, text_slice(format, at, at + 1));
            at += doubled ? 2 : 1;
        }
    }
    return text_value(builder_text(&out));
}
