#include "runtime/text/chat/reply_grammar.h"

#include "runtime/text/chat/call_grammar.h"
#include "runtime/text/grammar/automaton.h"
#include "runtime/text/grammar/gbnf.h"
#include "runtime/text/grammar/regex.h"

static bool thinks_first(const ReplyShape *shape) {
    return shape->dialects &&
           (shape->opening == OPENING_THINKING || (shape->opening == OPENING_FREE && shape->may_think));
}

/* Returns the rule for a mark just as the dialect spells it. Plain text has no marks. */
static Rule exact_mark(Grammar *grammar, const ReplyShape *shape, Mark mark) {
    return shape->dialects ? rule_text(grammar, dialect_mark(shape->dialects->each, mark)) : RULE_EMPTY;
}

/* The parser drops these line breaks, so they are no part of the answer. */
static Rule line_breaks(Grammar *grammar) {
    return rule_repeat(grammar, rule_word(grammar, "\n"), 0, 2);
}

/* Returns the rule for the reasoning before the answer, which is optional unless the prompt has opened it. */
static Rule thinking(Grammar *grammar, const ReplyShape *shape) {
    if (!thinks_first(shape))
        return RULE_EMPTY;
    const Dialect *dialect = shape->dialects->each;
    grammar->thought_start = grammar_size(grammar);
    Rule thought = SEQUENCE(grammar, rule_until(grammar, dialect_think_end(dialect)),
                            rule_text(grammar, span_trim(dialect_mark(dialect, MARK_THINK_CLOSE))));
    grammar->thought_end = grammar_size(grammar);
    if (request_restricts_answer(shape->request))
        thought = SEQUENCE(grammar, thought, line_breaks(grammar));
    if (shape->opening == OPENING_THINKING)
        return thought;
    Rule open = rule_text(grammar, span_trim(dialect_mark(dialect, MARK_THINK_OPEN)));
    thought = SEQUENCE(grammar, open, thought);
    if (dialect->always_closes_thinking)
        thought = rule_either(grammar, exact_mark(grammar, shape, MARK_THINK_CLOSE), thought);
    return rule_optional(grammar, SEQUENCE(grammar, rule_blanks(grammar), thought));
}

static Rule regex_rule(Grammar *grammar, Span pattern) {
    Terms terms;
    Term term;
    Rule rule = RULE_NEVER;
    terms_start(&terms);
    if (!regex_term(&terms, pattern, true, &term))
        grammar_fail(grammar, FAIL(STATUS_INVALID,
                                   "the regular expression is malformed or longer than 2 KiB, or has flags, "
                                   "back references, look-behind, word boundaries or Unicode properties"));
    else if (!automaton_rule(grammar, &terms, term, (TextRules){.most = REPEAT_UNBOUNDED}, &rule))
        grammar_fail(grammar,
                     FAIL(STATUS_INVALID, "the regular expression is too large: the limit is %d states",
                          MAX_AUTOMATON_STATES));
    terms_release(&terms);
    return rule;
}

/* Returns the rule for an answer in text, which follows the request's grammar, regular expression or schema.
 */
static Rule text(SchemaRules *rules, const ReplyShape *shape) {
    Grammar *grammar = rules->grammar;
    const ChatRequest *request = shape->request;
    if (request->gbnf)
        return gbnf_rule(grammar, span_of_json(request->gbnf), shape->tokenizer);
    if (request->regex)
        return regex_rule(grammar, span_of_json(request->regex));
    /* Blanks before a JSON value do no harm, and some vocabularies begin every word with one. */
    return SEQUENCE(grammar, rule_blanks(grammar), schema_answer_rule(rules, request->schema));
}

/* Returns the rule for what follows the reasoning: text, or calls if the request allows them. */
static Rule answer(SchemaRules *rules, const ReplyShape *shape) {
    Grammar *grammar = rules->grammar;
    const ChatRequest *request = shape->request;
    Rule open = shape->opening == OPENING_TEXT ? RULE_EMPTY : exact_mark(grammar, shape, MARK_TEXT_OPEN);
    Rule close = exact_mark(grammar, shape, MARK_TEXT_CLOSE);
    Rule rule =
        request->choice == CHOICE_REQUIRED ? RULE_NEVER : SEQUENCE(grammar, open, text(rules, shape), close);
    if (!shape->dialects || json_array_size(request->callable) == 0)
        return rule;
    const Dialect *dialect = shape->dialects->each;
    Rule lead =
        dialect->always_leads ? rule_text(grammar, span_trim(dialect_mark(dialect, MARK_LEAD))) : RULE_EMPTY;
    if (dialect_has(dialect, MARK_TEXT_CLOSE))
        lead = SEQUENCE(grammar, open, close, lead);
    return rule_either(
        grammar, SEQUENCE(grammar, lead, rule_blanks(grammar), calls_rule(rules, request, shape->dialects)),
        rule);
}

static Status fail_unsatisfiable(const ChatRequest *request) {
    if (request->gbnf || request->regex)
        return FAIL(STATUS_INVALID, "no text that this model can write matches the %s",
                    request->gbnf ? "grammar" : "regular expression");
    return FAIL(STATUS_INVALID, "no value can satisfy the schema within 1 GiB of text");
}

Status reply_grammar_build(const ReplyShape *shape, const Trie *trie, json_t *unenforced, Grammar *grammar) {
    const ChatRequest *request = shape->request;
    bool restricted = request_restricts_answer(request);
    grammar_start(grammar);
    if (restricted && shape->dialects && shape->opening == OPENING_MIDWAY)
        return FAIL(STATUS_INVALID,
                    "a response format, a grammar or a required call cannot continue an assistant's message");
    SchemaRules rules;
    schema_rules_start(&rules, grammar, unenforced);
    Rule thought = thinking(grammar, shape);
    grammar->root = thought;
    if (restricted)
        grammar->root =
            SEQUENCE(grammar, thought, answer(&rules, shape), exact_mark(grammar, shape, MARK_REPLY_CLOSE));
    if (!restricted && shape->dialects && json_array_size(request->callable) > 0)
        grammar->call_root = opened_calls_rule(&rules, request, shape->dialects);
    schema_rules_release(&rules);
    TRY(grammar_finish(grammar, trie));
    if (restricted && grammar_node(grammar, grammar->root)->cost >= COST_INFINITE)
        return fail_unsatisfiable(request);
    return STATUS_OK;
}
