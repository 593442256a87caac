/* Strings in each notation, with their lengths, patterns and formats. */
#include <stdio.h>

#include "io/base/basics.h"
#include "runtime/text/grammar/automaton.h"
#include "runtime/text/grammar/regex.h"
#include "runtime/text/schema/compiler.h"
#include "runtime/text/schema/string_formats.h"

/* This is room for any closing marker in dialect/table.c, with its control tokens marked. */
enum { MAX_MARKER_KEY = 256 };

static bool has_pattern(const Conjunction *all) {
    for (uint32_t i = 0; i < all->count; i++)
        if (json_object_get(all->schemas[i], "pattern") || schema_format_pattern(all->schemas[i]).length > 0)
            return true;
    return false;
}

bool string_is_free(const Conjunction *all) {
    for (uint32_t i = 0; i < all->count; i++)
        if (json_object_get(all->schemas[i], "enum") || json_object_get(all->schemas[i], "const"))
            return false;
    Counts length = conjunction_counts(all, "minLength", "maxLength");
    return length.least == 0 && length.most == REPEAT_UNBOUNDED && !has_pattern(all);
}

Term string_term(const SchemaCompiler *compiler, Terms *terms, const Conjunction *all) {
    Term allowed = TERM_ANYTHING;
    for (uint32_t i = 0; i < all->count; i++) {
        Span patterns[] = {span_of_json(json_object_get(all->schemas[i], "pattern")),
                           schema_format_pattern(all->schemas[i])};
        for (size_t k = 0; k < COUNT_OF(patterns); k++) {
            Term term = TERM_ANYTHING;
            if (patterns[k].length > 0 && !regex_term(terms, patterns[k], false, &term))
                compiler_leave_to_check(compiler, "pattern");
            allowed = term_and(terms, allowed, term);
        }
    }
    return allowed;
}

/* Builds an automaton for a string's patterns and lengths, and returns false if it is too large. Outside
 * JSON, the string must not contain its closing marker `close`, unless that has a control token, which text
 * cannot imitate. */
static bool try_text(SchemaCompiler *compiler, const Conjunction *patterns, TextRules text, Span close,
                     Rule *rule) {
    Terms terms;
    terms_start(&terms);
    Term term = string_term(compiler, &terms, patterns);
    if (!text.in_json && !memchr(close.data, CONTROL_OPEN, close.length)) {
        Term closing =
            term_then(&terms, TERM_ANYTHING, term_then(&terms, term_text(&terms, close), TERM_ANYTHING));
        term = term_and(&terms, term, term_not(&terms, closing));
    }
    bool fits = automaton_rule(compiler->grammar, &terms, term, text, rule);
    terms_release(&terms);
    return fits;
}

/* Returns a rule for any text up to the closing marker. Inside a tag the text may contain that marker, as a
 * file's content can: the parser takes it for text wherever no markup follows it. */
static Rule free_text(Grammar *grammar, Span close, bool in_tag) {
    Rule until = rule_until(grammar, close);
    if (!in_tag || memchr(close.data, CONTROL_OPEN, close.length))
        return until;
    Rule no_markup = rule_either(grammar, rule_range(grammar, '!', '<' - 1),
                                 rule_range(grammar, '<' + 1, (uint8_t)CONTROL_CLOSE - 1));
    Rule more = SEQUENCE(grammar, rule_text(grammar, close), rule_blanks(grammar), no_markup, until);
    return SEQUENCE(grammar, until, rule_repeat(grammar, more, 0, REPEAT_UNBOUNDED));
}

/* Returns the rule of free_text, which is built only once for each closing marker. */
static Rule free_text_once(SchemaCompiler *compiler, Span close, bool in_tag) {
    char key[MAX_MARKER_KEY];
    snprintf(key, sizeof key, "%.*s", (int)close.length, close.data);
    const json_t *known = json_object_get(compiler->rules->shared, key);
    if (known)
        return (Rule)json_integer_value(known);
    Rule rule = free_text(compiler->grammar, close, in_tag);
    /* A marker with a control token in it is not UTF-8, so jansson must not check the key. */
    json_object_set_new_nocheck(compiler->rules->shared, key, json_integer(rule));
    return rule;
}

static Rule compile_text(SchemaCompiler *compiler, const Conjunction *all, Notation notation, Span close) {
    Grammar *grammar = compiler->grammar;
    Counts length = conjunction_counts(all, "minLength", "maxLength");
    TextRules text = {.least = length.least, .most = length.most, .in_json = notation == NOTATION_JSON};
    Rule rule = RULE_NEVER;
    if (has_pattern(all) && try_text(compiler, all, text, close, &rule))
        return rule;
    if (has_pattern(all))
        compiler_leave_to_check(compiler, "pattern");
    if (text.in_json)
        return rule_repeat(grammar, compiler->rules->character, length.least, length.most);
    if (!string_is_free(all) && try_text(compiler, &(Conjunction){0}, text, close, &rule))
        return rule;
    return free_text_once(compiler, close, notation == NOTATION_RAW);
}

Rule compile_string(SchemaCompiler *compiler, const Conjunction *all, Notation notation) {
    if (notation == NOTATION_ELEMENT)
        return compile_text(compiler, all, notation,
                            mark_literal_start(dialect_mark(compiler->dialect, MARK_KEY)));
    Span close = span_of("\"");
    if (notation != NOTATION_JSON)
        close = span_trim(
            dialect_mark(compiler->dialect, notation == NOTATION_RAW ? MARK_VALUE_CLOSE : MARK_QUOTE));
    Rule quote = notation == NOTATION_RAW ? RULE_EMPTY : rule_text(compiler->grammar, close);
    return SEQUENCE(compiler->grammar, quote, compile_text(compiler, all, notation, close), quote);
}
