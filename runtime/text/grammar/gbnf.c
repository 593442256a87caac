/* A recursive descent parser for GBNF. After a failure the rest of the source is dropped, so every loop
 * ends. */
#include "runtime/text/grammar/gbnf.h"

#include <ctype.h>
#include <stdlib.h>
#include <utf8proc.h>

#include "io/base/basics.h"
#include "runtime/text/grammar/characters.h"
#include "runtime/text/grammar/left_recursion.h"
#include "runtime/text/grammar/terms.h"

enum { MAX_GROUP_DEPTH = 64, MAX_NAME = 255, MAX_CLASS_MEMBERS = 1024, MAX_NUMBER = 1 << 24 };

typedef struct {
    Grammar *grammar;
    const Tokenizer *tokenizer;
    Span source, rest;
    json_t *rules; /* each name's Rule, negated while it is used but not yet defined */
    int depth;     /* inside parentheses, a line break does not end a rule */
} GbnfReader;

static bool is_ok(const GbnfReader *reader) {
    return reader->grammar->status == STATUS_OK;
}

static Rule fail(GbnfReader *reader, const char *problem) {
    size_t line = 1;
    for (const char *at = reader->source.data; at < reader->rest.data; at++)
        if (*at == '\n')
            line++;
    if (is_ok(reader))
        grammar_fail(reader->grammar, FAIL(STATUS_INVALID, "the grammar, line %zu: %s", line, problem));
    reader->rest.length = 0;
    return RULE_NEVER;
}

static unsigned char peek(const GbnfReader *reader) {
    return reader->rest.length > 0 ? (unsigned char)reader->rest.data[0] : '\0';
}

static bool take(GbnfReader *reader, const char *text) {
    if (!span_starts(reader->rest, span_of(text)))
        return false;
    reader->rest = span_from(reader->rest, strlen(text));
    return true;
}

static void skip_space(GbnfReader *reader, bool lines_too) {
    for (;;) {
        if (peek(reader) == '#')
            reader->rest = span_from(reader->rest, span_find(reader->rest, span_of("\n")));
        if (!take(reader, " ") && !take(reader, "\t") && !take(reader, "\r") &&
            !(lines_too && take(reader, "\n")))
            return;
    }
}

static uint32_t take_number(GbnfReader *reader) {
    uint32_t number = 0;
    if (!isdigit(peek(reader)))
        return fail(reader, "expected a number");
    while (isdigit(peek(reader))) {
        number = number * 10 + peek(reader) - '0';
        if (number > MAX_NUMBER)
            return fail(reader, "a number may be at most 16777216");
        reader->rest = span_from(reader->rest, 1);
    }
    return number;
}

static uint32_t take_hex(GbnfReader *reader, size_t digits) {
    char text[9] = "";
    if (reader->rest.length >= digits)
        memcpy(text, reader->rest.data, digits);
    unsigned long character = strtoul(text, NULL, 16);
    if (strspn(text, "0123456789abcdefABCDEF") < digits || character > LAST_CHARACTER)
        return fail(reader, "an escape has too few hexadecimal digits, or is beyond Unicode");
    reader->rest = span_from(reader->rest, digits);
    return (uint32_t)character;
}

static uint32_t take_character(GbnfReader *reader) {
    bool escaped = take(reader, "\\");
    int32_t character = 0;
    size_t length = reader->rest.length > 0 ? utf8_first(reader->rest, &character) : 0;
    if (length == 0)
        return fail(reader, "a quote or a bracket is never closed");
    reader->rest = span_from(reader->rest, length);
    if (!escaped || (character < 0x80 && ispunct(character)))
        return (uint32_t)character;
    switch (character) {
    case 'x': return take_hex(reader, 2);
    case 'u': return take_hex(reader, 4);
    case 'U': return take_hex(reader, 8);
    case 'n': return '\n';
    case 'r': return '\r';
    case 't': return '\t';
    default: return fail(reader, "an escape is not known");
    }
}

static Rule read_literal(GbnfReader *reader) {
    Bytes text = {0};
    while (is_ok(reader) && !take(reader, "\"")) {
        uint8_t bytes[4];
        size_t length = (size_t)utf8proc_encode_char((int32_t)take_character(reader), bytes);
        grammar_fail(reader->grammar, bytes_append(&text, (Span){(const char *)bytes, length}));
    }
    Rule rule = rule_text(reader->grammar, bytes_span(&text));
    free(text.data);
    return rule;
}

static Rule read_class(GbnfReader *reader) {
    Terms terms;
    terms_start(&terms);
    bool negated = take(reader, "^");
    Term set = TERM_NOTHING;
    for (size_t count = 1; is_ok(reader) && !take(reader, "]"); count++) {
        uint32_t low = take_character(reader);
        bool is_range = !span_starts(reader->rest, span_of("-]")) && take(reader, "-");
        set = term_set_union(&terms, term_range(&terms, low, is_range ? take_character(reader) : low), set);
        if (count > MAX_CLASS_MEMBERS || terms.overflowed)
            fail(reader,
                 "a class may list at most 1024 characters and ranges, and fewer if they are scattered");
    }
    if (negated)
        set = term_set_complement(&terms, set);
    Rule rule = RULE_NEVER;
    for (; set != TERM_NOTHING; set = term_node(&terms, set).shape.second) {
        TermShape range = term_node(&terms, set).shape;
        rule = rule_either(reader->grammar, rule_utf8_range(reader->grammar, range.low, range.high), rule);
    }
    terms_release(&terms);
    return rule;
}

static Rule token_rule(GbnfReader *reader, int32_t token) {
    char spelling[TOKEN_MAX_BYTES + 2];
    if (token < 0 || token >= tokenizer_size(reader->tokenizer))
        return fail(reader, "the model's vocabulary has no such token");
    size_t length = trie_spell(reader->tokenizer, token, spelling);
    return length > 0 ? rule_text(reader->grammar, (Span){spelling, length}) : RULE_NEVER;
}

/* Reads a list of token ids such as <[7,20-25]>, after its "<[". */
static Rule read_token_ids(GbnfReader *reader) {
    Rule rule = RULE_NEVER;
    do {
        uint32_t first = take_number(reader);
        uint32_t last = take(reader, "-") ? take_number(reader) : first;
        for (uint32_t token = first; token <= last && is_ok(reader); token++)
            rule = rule_either(reader->grammar, token_rule(reader, (int32_t)token), rule);
    } while (take(reader, ","));
    return take(reader, "]>") ? rule : fail(reader, "expected ]> after the token ids");
}

static Rule read_token(GbnfReader *reader) {
    size_t length;
    Rule rule = token_rule(
        reader, tokenizer_match_added(reader->tokenizer, reader->rest.data, reader->rest.length, &length));
    if (is_ok(reader))
        reader->rest = span_from(reader->rest, length);
    return rule;
}

static bool is_name_byte(unsigned char byte) {
    return isalnum(byte) || byte == '-' || byte == '_';
}

/* Returns the name's entry in `rules`, or NULL after a failure. */
static json_t *read_name(GbnfReader *reader) {
    char name[MAX_NAME + 1];
    size_t length = 0;
    for (; is_name_byte(peek(reader)) && length < MAX_NAME; reader->rest = span_from(reader->rest, 1))
        name[length++] = (char)peek(reader);
    name[length] = '\0';
    if (length == 0 || is_name_byte(peek(reader))) {
        fail(reader, "expected the name of a rule, of at most 255 letters, digits and dashes");
        return NULL;
    }
    if (!json_object_get(reader->rules, name)) {
        json_int_t declared = rule_declare(reader->grammar);
        if (json_object_set_new(reader->rules, name, json_integer(-declared)) != 0)
            grammar_fail(reader->grammar, FAIL_NO_MEMORY());
    }
    return json_object_get(reader->rules, name);
}

static Rule rule_of_entry(const json_t *entry) {
    return (Rule)llabs(json_integer_value(entry));
}

static Rule read_choices(GbnfReader *reader);

static Rule read_atom(GbnfReader *reader) {
    if (take(reader, "\""))
        return read_literal(reader);
    if (take(reader, "["))
        return read_class(reader);
    if (take(reader, "."))
        return rule_utf8_range(reader->grammar, 0, LAST_CHARACTER);
    if (take(reader, "<["))
        return read_token_ids(reader);
    if (peek(reader) == '<')
        return read_token(reader);
    if (peek(reader) == '!')
        return fail(reader, "a negated token, such as !<think>, is not supported");
    if (!take(reader, "("))
        return rule_of_entry(read_name(reader));
    reader->depth++;
    if (reader->depth > MAX_GROUP_DEPTH)
        return fail(reader, "parentheses may nest at most 64 deep");
    Rule inner = read_choices(reader);
    reader->depth--;
    return take(reader, ")") ? inner : fail(reader, "expected )");
}

/* Reads {n}, {n,} or {n,m} after its opening brace, and returns that repetition of the rule. */
static Rule read_counts(GbnfReader *reader, Rule rule) {
    skip_space(reader, false);
    uint32_t least = take_number(reader);
    uint32_t most = least;
    skip_space(reader, false);
    if (take(reader, ",")) {
        skip_space(reader, false);
        most = peek(reader) == '}' ? REPEAT_UNBOUNDED : take_number(reader);
        skip_space(reader, false);
    }
    return take(reader, "}") ? rule_repeat(reader->grammar, rule, least, most) : fail(reader, "expected }");
}

static Rule read_repetition(GbnfReader *reader) {
    Grammar *grammar = reader->grammar;
    for (Rule rule = read_atom(reader);;) {
        skip_space(reader, reader->depth > 0);
        if (take(reader, "*"))
            rule = rule_repeat(grammar, rule, 0, REPEAT_UNBOUNDED);
        else if (take(reader, "+"))
            rule = rule_repeat(grammar, rule, 1, REPEAT_UNBOUNDED);
        else if (take(reader, "?"))
            rule = rule_optional(grammar, rule);
        else if (take(reader, "{"))
            rule = read_counts(reader, rule);
        else
            return rule;
    }
}

static Rule read_sequence(GbnfReader *reader) {
    Bytes parts = {0};
    skip_space(reader, true);
    while (is_ok(reader) && reader->rest.length > 0 && peek(reader) != '|' && peek(reader) != ')' &&
           peek(reader) != '\n') {
        Rule part = read_repetition(reader);
        grammar_fail(reader->grammar, bytes_append(&parts, (Span){(const char *)&part, sizeof part}));
    }
    Rule rule = rule_sequence(reader->grammar, (const Rule *)parts.data, parts.length / sizeof(Rule));
    free(parts.data);
    return rule;
}

/* Consumes the "|" before the next choice, which may be on a later line. */
static bool take_bar(GbnfReader *reader) {
    Span before = reader->rest;
    skip_space(reader, true);
    if (take(reader, "|"))
        return true;
    reader->rest = before;
    return false;
}

static Rule read_choices(GbnfReader *reader) {
    Rule choices = read_sequence(reader);
    while (is_ok(reader) && take_bar(reader))
        choices = rule_either(reader->grammar, read_sequence(reader), choices);
    return choices;
}

static void read_definition(GbnfReader *reader) {
    json_t *entry = read_name(reader);
    skip_space(reader, false);
    if (!take(reader, "::="))
        fail(reader, "expected ::= after the name of a rule");
    rule_define(reader->grammar, rule_of_entry(entry), read_choices(reader));
    json_integer_set(entry, rule_of_entry(entry));
    if (reader->rest.length > 0 && !take(reader, "\n"))
        fail(reader, "expected the end of the line");
}

static Status check_rules(const GbnfReader *reader, Rule first) {
    Rule looping;
    TRY(find_left_recursion(reader->grammar, first, &looping));
    const char *name;
    json_t *entry;
    json_object_foreach(reader->rules, name, entry) {
        if (json_integer_value(entry) < 0)
            return FAIL(STATUS_INVALID, "the grammar uses the rule \"%s\", but does not define it", name);
        if (rule_of_entry(entry) == looping)
            return FAIL(STATUS_INVALID, "the grammar's rule \"%s\" can begin with itself; use * or + instead",
                        name);
    }
    return json_object_get(reader->rules, "root")
               ? STATUS_OK
               : FAIL(STATUS_INVALID, "the grammar has no rule named \"root\"");
}

Rule gbnf_rule(Grammar *grammar, Span source, const Tokenizer *tokenizer) {
    GbnfReader reader = {
        .grammar = grammar, .tokenizer = tokenizer, .source = source, .rest = source, .rules = json_object()};
    Rule first = grammar_size(grammar);
    take(&reader, "\xEF\xBB\xBF"); /* a byte order mark */
    for (skip_space(&reader, true); is_ok(&reader) && reader.rest.length > 0; skip_space(&reader, true))
        read_definition(&reader);
    if (is_ok(&reader))
        grammar_fail(grammar, check_rules(&reader, first));
    Rule root = is_ok(&reader) ? rule_of_entry(json_object_get(reader.rules, "root")) : RULE_NEVER;
    json_decref(reader.rules);
    return root;
}
