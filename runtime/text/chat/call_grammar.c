#include "runtime/text/chat/call_grammar.h"

#include <stdlib.h>

#include "io/base/basics.h"
#include "runtime/text/reply/calls.h"

typedef struct {
    SchemaRules *rules;
    Grammar *grammar;
    const ChatRequest *request;
    const Dialect *dialect;
    bool lenient; /* for calls that the model opened by itself: accept every spelling that the parser does */
    Rule *arguments; /* for each callable tool */
} CallRules;

static const json_t *callable(const CallRules *calls, size_t index) {
    return json_object_get(json_array_get(calls->request->callable, index), "function");
}

/* Agents pass on whatever schemas their plug-ins have, and one that is malformed or too large must not fail a
 * request that may never use it. Such a tool takes any arguments, which are checked once they are finished.
 */
static void compile_arguments(CallRules *calls) {
    Grammar *grammar = calls->grammar;
    Rule any = schema_arguments_rule(calls->rules, json_true(), calls->dialect, calls->lenient);
    for (size_t i = 0; i < json_array_size(calls->request->callable) && grammar->status == STATUS_OK; i++) {
        const json_t *tool = callable(calls, i);
        bool must_compile =
            calls->request->choice == CHOICE_REQUIRED || json_is_true(json_object_get(tool, "strict"));
        Grammar before = *grammar;
        calls->arguments[i] = schema_arguments_rule(calls->rules, json_object_get(tool, "parameters"),
                                                    calls->dialect, calls->lenient);
        if (grammar->status == STATUS_INVALID && must_compile) {
            error_prefix("the tool %s", member_text(tool, "name").data);
        } else if (grammar->status == STATUS_INVALID) {
            grammar_go_back(grammar, &before);
            json_object_set_new(calls->rules->unenforced, "parameters", json_true());
            calls->arguments[i] = any;
        }
    }
}

static Rule mark(const CallRules *calls, Mark which, Rule name) {
    return rule_mark(calls->grammar, dialect_mark(calls->dialect, which), name, false);
}

/* Returns a rule for a marker that a lenient grammar may leave out. */
static Rule mark_if_strict(const CallRules *calls, Mark which) {
    Rule rule = mark(calls, which, RULE_EMPTY);
    return calls->lenient ? rule_optional(calls->grammar, rule) : rule;
}

/* gpt-oss puts the channel before or after the recipient, and names the type of the body in several ways. */
static Rule recipient(const CallRules *calls, Rule name) {
    enum { MAX_WORDS = 5 };
    Grammar *grammar = calls->grammar;
    Span words[] = {span_of("commentary"), span_of("analysis"), span_of("json"), span_of("code")};
    Rule lead =
        rule_either(grammar, mark(calls, MARK_CHANNEL, RULE_EMPTY), mark(calls, MARK_CONSTRAIN, RULE_EMPTY));
    Rule space = rule_word(grammar, " ");
    lead = rule_either(grammar, space, SEQUENCE(grammar, rule_optional(grammar, space), lead));
    Rule word = SEQUENCE(grammar, lead, rule_any_text(grammar, words, COUNT_OF(words)));
    return SEQUENCE(grammar, rule_word(grammar, "to=functions."), name,
                    rule_repeat(grammar, word, 0, MAX_WORDS), rule_optional(grammar, space),
                    mark(calls, MARK_MESSAGE_BODY, RULE_EMPTY));
}

/* Returns the rule for the header that names the tool, in dialects where a call is a message to it. */
static Rule address(const CallRules *calls, Rule name) {
    Grammar *grammar = calls->grammar;
    if (!dialect_has(calls->dialect, MARK_CHANNEL))
        return calls->lenient ? RULE_EMPTY : mark(calls, MARK_ADDRESS, name);
    Rule channel = SEQUENCE(grammar, mark(calls, MARK_CHANNEL, RULE_EMPTY), rule_word(grammar, "commentary"));
    Rule lead = SEQUENCE(grammar, rule_optional(grammar, channel), rule_word(grammar, " "));
    return SEQUENCE(grammar, calls->lenient ? RULE_EMPTY : lead, recipient(calls, name));
}

/* The members of a call that is one JSON object may come in either order, and under either name. */
static Rule other_objects(const CallRules *calls, Rule name, Rule arguments) {
    Grammar *grammar = calls->grammar;
    Rule key = rule_either(grammar, rule_word(grammar, "arguments"), rule_word(grammar, "parameters"));
    Rule named = rule_mark(grammar, span_of(" \"name\": \"$\""), name, false);
    Rule given = SEQUENCE(grammar, rule_mark(grammar, span_of(" \"$\": "), key, false), arguments);
    Rule comma = rule_word(grammar, ",");
    Rule members =
        rule_either(grammar, SEQUENCE(grammar, named, comma, given), SEQUENCE(grammar, given, comma, named));
    return SEQUENCE(grammar, rule_word(grammar, "{"), members,
                    rule_mark(grammar, span_of(" }"), name, false));
}

/* Returns the rule for one call. Where a call is one JSON object, MARK_TAIL is its closing brace and is
 * included. In other dialects that marker is left to tail(). */
static Rule one_call(const CallRules *calls, Rule name, Rule arguments) {
    Grammar *grammar = calls->grammar;
    Rule blanks = calls->lenient ? rule_blanks(grammar) : RULE_EMPTY;
    Rule call = SEQUENCE(grammar, mark(calls, MARK_HEAD, name), blanks, arguments);
    if (calls->dialect->arguments != ARGUMENTS_IN_OBJECT)
        return call;
    call = SEQUENCE(grammar, call, mark(calls, MARK_TAIL, RULE_EMPTY));
    return calls->lenient ? rule_either(grammar, other_objects(calls, name, arguments), call) : call;
}

static Rule tail(const CallRules *calls) {
    return calls->dialect->arguments == ARGUMENTS_IN_OBJECT ? RULE_EMPTY : mark_if_strict(calls, MARK_TAIL);
}

static Rule anything(Grammar *grammar) {
    return rule_repeat(grammar, rule_range(grammar, 0, UINT8_MAX), 0, REPEAT_UNBOUNDED);
}

static Rule opening(const CallRules *calls) {
    Grammar *grammar = calls->grammar;
    Rule opener = rule_text(grammar, dialect_mark(calls->dialect, MARK_OPENER));
    if (!calls->lenient)
        return SEQUENCE(grammar, opener, mark(calls, MARK_SECTION_OPEN, RULE_EMPTY));
    opener =
        rule_either(grammar, opener, rule_text(grammar, dialect_mark(calls->dialect, MARK_OTHER_OPENER)));
    return SEQUENCE(grammar, rule_optional(grammar, opener), rule_blanks(grammar),
                    mark_if_strict(calls, MARK_SECTION_OPEN));
}

/* The turn may end in place of the closing marker, once it is certain that no more arguments were to come.
 * After the marker the model is free. */
static Rule closing(const CallRules *calls) {
    Grammar *grammar = calls->grammar;
    Rule closer = mark(calls, MARK_SECTION_CLOSE, RULE_EMPTY);
    if (!calls->lenient)
        return SEQUENCE(grammar, tail(calls), closer);
    if (dialect_has(calls->dialect, MARK_CHANNEL))
        return SEQUENCE(grammar, tail(calls),
                        rule_optional(grammar, mark(calls, MARK_MESSAGE_END, RULE_EMPTY)));
    Rule closed = SEQUENCE(grammar, tail(calls), rule_blanks(grammar), closer, anything(grammar));
    if (!dialect_tags_arguments(calls->dialect))
        return rule_either(grammar, closed, tail(calls));
    if (!dialect_has(calls->dialect, MARK_TAIL))
        return closed;
    return rule_either(grammar, closed, mark(calls, MARK_TAIL, RULE_EMPTY));
}

/* Returns the rule for a reply's calls. In some dialects they share one section, with MARK_BETWEEN between
 * them. In the others, each call has a section of its own. */
static Rule all_calls(const CallRules *calls) {
    Grammar *grammar = calls->grammar;
    const Dialect *dialect = calls->dialect;
    bool shared = dialect->marks[MARK_BETWEEN];
    Rule open = opening(calls);
    Rule close = closing(calls);
    Rule call = RULE_NEVER;
    for (size_t i = 0; i < json_array_size(calls->request->callable); i++) {
        Rule name = rule_text(grammar, member_text(callable(calls, i), "name"));
        Rule one = one_call(calls, name, calls->arguments[i]);
        call = rule_either(grammar, shared ? one : SEQUENCE(grammar, address(calls, name), open, one, close),
                           call);
    }
    bool only_one = calls->request->one_call || dialect->single_call || (calls->lenient && !shared);
    Rule another = shared ? SEQUENCE(grammar, tail(calls), mark(calls, MARK_BETWEEN, RULE_EMPTY), call)
                          : SEQUENCE(grammar, mark(calls, MARK_JOIN, RULE_EMPTY), call);
    Rule more = rule_repeat(grammar, another, 0, only_one ? 0 : REPEAT_UNBOUNDED);
    return shared ? SEQUENCE(grammar, open, call, more, close) : SEQUENCE(grammar, call, more);
}

static bool writes_arguments_alike(const Dialect *a, const Dialect *b) {
    return span_equal(dialect_mark(a, MARK_KEY), dialect_mark(b, MARK_KEY)) &&
           span_equal(dialect_mark(a, MARK_QUOTE), dialect_mark(b, MARK_QUOTE));
}

/* Returns a rule that accepts calls in any of the first `count` dialects. */
static Rule in_dialects(SchemaRules *rules, const ChatRequest *request, const Dialect *dialects, size_t count,
                        bool lenient) {
    CallRules calls = {.rules = rules,
                       .grammar = rules->grammar,
                       .request = request,
                       .lenient = lenient,
                       .arguments = calloc(json_array_size(request->callable), sizeof(Rule))};
    if (!calls.arguments) {
        grammar_fail(rules->grammar, FAIL_NO_MEMORY());
        return RULE_NEVER;
    }
    Rule rule = RULE_NEVER;
    for (size_t i = 0; i < count; i++) {
        calls.dialect = &dialects[i];
        if (i == 0 || !writes_arguments_alike(&dialects[i - 1], &dialects[i]))
            compile_arguments(&calls);
        rule = rule_either(rules->grammar, all_calls(&calls), rule);
    }
    free(calls.arguments);
    return rule;
}

Rule calls_rule(SchemaRules *rules, const ChatRequest *request, const SpelledDialect *dialects) {
    return in_dialects(rules, request, dialects->each, 1, false);
}

Rule opened_calls_rule(SchemaRules *rules, const ChatRequest *request, const SpelledDialect *dialects) {
    return in_dialects(rules, request, dialects->each, dialects->count, true);
}
