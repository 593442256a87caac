/* Prints values exactly as Python's str, repr and json.dumps do. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

#include "runtime/text/jinja/value.h"

static void print(StringBuilder *out, const char *string) {
    builder_add_string(out, string, false);
}

/* Prints the fewest digits that read back as the same number. As in Python, an exponent is used only below
 * 1e-4 and from 1e16 on. */
static void print_float(StringBuilder *out, double real, bool json) {
    if (!isfinite(real)) {
        print(out, real < 0 ? "-" : "");
        if (isnan(real))
            print(out, json ? "NaN" : "nan");
        else
            print(out, json ? "Infinity" : "inf");
        return;
    }
    char text[48];
    int decimals = 0;
    for (;; decimals++) {
        snprintf(text, sizeof text, "%.*e", decimals, real);
        if (decimals == 16 || strtod(text, NULL) == real)
            break;
    }
    long exponent = strtol(strchr(text, 'e') + 1, NULL, 10);
    if (exponent >= -4 && exponent < 16)
        snprintf(text, sizeof text, "%.*f", decimals > exponent ? decimals - (int)exponent : 1, real);
    print(out, text);
}

static void print_escape(StringBuilder *out, char letter, int digits, int32_t code, bool foreign) {
    char text[16];
    snprintf(text, sizeof text, "\\%c%0*x", letter, digits, (unsigned)code);
    builder_add_string(out, text, foreign);
}

static bool is_printable(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return code == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

/* Prints a string with its quotes and escapes: as JSON, or as repr does if `json` is NULL. */
static void print_quoted(StringBuilder *out, Text text, const JsonStyle *json) {
    bool double_quotes =
        json || (memchr(text.data, '\'', text.length) && !memchr(text.data, '"', text.length));
    const char *quote = double_quotes ? "\"" : "'";
    const char *named = json ? "\n\r\t\b\f" : "\n\r\t";
    print(out, quote);
    for (size_t at = 0, next; at < text.length; at = next) {
        int32_t code;
        next = text_next(text, at, &code);
        bool foreign = text_is_foreign(text, at);
        const char *name = code > 0 && code < ' ' ? strchr(named, code) : NULL;
        if (name || code == '\\' || code == *quote) {
            builder_add_string(out, (char[]){'\\', name ? "nrtbf"[name - named] : (char)code, 0}, foreign);
        } else if (json ? code >= ' ' && (code < 0x7F || !json->ascii) : is_printable(code)) {
            builder_add(out, text_slice(text, at, next));
        } else if (!json && code < 0x100) {
            print_escape(out, 'x', 2, code, foreign);
        } else if (code < 0x10000) {
            print_escape(out, 'u', 4, code, foreign);
        } else if (!json) {
            print_escape(out, 'U', 8, code, foreign);
        } else {
            print_escape(out, 'u', 4, 0xD800 + ((code - 0x10000) >> 10), foreign);
            print_escape(out, 'u', 4, 0xDC00 + (code & 0x3FF), foreign);
        }
    }
    print(out, quote);
}

static void print_members(StringBuilder *out, Value value, const char *open, const char *close) {
    bool keyed = !is_list(value);
    run_enter(out->run);
    print(out, open);
    for (size_t i = 0; i < value.list->count; i++) {
        if (i > 0)
            print(out, keyed && i % 2 ? ": " : ", ");
        print_repr(out, value.list->items[i]);
    }
    print(out, close);
    run_leave(out->run);
}

void print_repr(StringBuilder *out, Value value) {
    char digits[24];
    switch (value.kind) {
    case VALUE_UNDEFINED: print(out, "Undefined"); break;
    case VALUE_NONE: print(out, "None"); break;
    case VALUE_BOOLEAN: print(out, value.integer ? "True" : "False"); break;
    case VALUE_INTEGER:
        snprintf(digits, sizeof digits, "%lld", (long long)value.integer);
        print(out, digits);
        break;
    case VALUE_FLOAT: print_float(out, value.real, false); break;
    case VALUE_STRING: print_quoted(out, value.text, NULL); break;
    case VALUE_LIST:
    case VALUE_GENERATOR: print_members(out, value, "[", "]"); break;
    case VALUE_TUPLE: print_members(out, value, "(", value.list->count == 1 ? ",)" : ")"); break;
    case VALUE_DICT: print_members(out, value, "{", "}"); break;
    case VALUE_NAMESPACE: print_members(out, value, "<Namespace {", "}>"); break;
    default: fail_type(out->run, "something that can be printed", value);
    }
}

Text value_text(JinjaRun *run, Value value) {
    if (value.kind == VALUE_STRING)
        return value.text;
    StringBuilder out = {.run = run};
    if (value.kind != VALUE_UNDEFINED)
        print_repr(&out, value);
    return builder_text(&out);
}

static void print_line_break(StringBuilder *out, const JsonStyle *style, int level) {
    if (style->multiline) {
        print(out, "\n");
        builder_repeat(out, style->indent, level);
    }
}

static void print_json_key(StringBuilder *out, Value key, const JsonStyle *style) {
    if (key.kind > VALUE_STRING)
        fail_type(out->run, "a string or number as a JSON key", key);
    const char *quote = key.kind == VALUE_STRING ? "" : "\"";
    print(out, quote);
    print_json(out, key, style, 0);
    print(out, quote);
    builder_add(out, style->key_separator);
}

static void print_json_members(StringBuilder *out, Value value, const JsonStyle *style, int level) {
    JinjaRun *run = out->run;
    bool keyed = value.kind == VALUE_DICT;
    const List *members = value.list;
    if (keyed) {
        List *pairs = dict_list(run, value.list, DICT_ITEMS).list;
        for (size_t i = 0; style->sort_keys && i < pairs->count; i++)
            pairs->items[i] = pair_value(run, pairs->items[i].list->items[0], pairs->items[i]);
        if (style->sort_keys)
            list_sort_keyed(run, pairs, false);
        members = pairs;
    }
    run_enter(run);
    print(out, keyed ? "{" : "[");
    for (size_t i = 0; i < members->count; i++) {
        Value member = members->items[i];
        if (i)
            builder_add(out, style->item_separator);
        print_line_break(out, style, level + 1);
        if (keyed)
            print_json_key(out, member.list->items[0], style);
        print_json(out, keyed ? member.list->items[1] : member, style, level + 1);
    }
    if (members->count)
        print_line_break(out, style, level);
    print(out, keyed ? "}" : "]");
    run_leave(run);
}

void print_json(StringBuilder *out, Value value, const JsonStyle *style, int level) {
    switch (value.kind) {
    case VALUE_NONE: print(out, "null"); break;
    case VALUE_BOOLEAN: print(out, value.integer ? "true" : "false"); break;
    case VALUE_INTEGER: print_repr(out, value); break;
    case VALUE_FLOAT: print_float(out, value.real, true); break;
    case VALUE_STRING: print_quoted(out, value.text, style); break;
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_DICT: print_json_members(out, value, style, level); break;
    default: fail_type(out->run, "something that JSON can hold", value);
    }
}
