#include "formats/conversation/reply_grammar.h"

#include "formats/grammar/schema.h"

static Rule mark(Grammar *grammar, const Dialect *dialect, Mark which, Span name) {
    return rule_mark(grammar, dialect_mark(dialect, which), name, false);
}

static Rule plain_mark(Grammar *grammar, const Dialect *dialect, Mark which) {
    return rule_text(grammar, dialect_mark(dialect, which));
}

static Rule few_blanks(Grammar *grammar) {
    return rule_repeat(grammar, rule_any_of(grammar, " \n"), 0, 2);
}

static Rule thinking(Grammar *grammar, const ReplyShape *shape) {
    const Dialect *dialect = shape->dialect;
    bool opened = shape->opening == OPENING_THINKING;
    if (!dialect || (!opened && !(shape->opening == OPENING_FREE && shape->may_think)))
        return RULE_EMPTY;
    grammar->thought_start = grammar_size(grammar);
    Rule thought = SEQUENCE(grammar, rule_until(grammar, dialect_think_end(dialect)),
                            rule_text(grammar, span_trim(dialect_mark(dialect, MARK_THINK_CLOSE))));
    grammar->thought_end = grammar_size(grammar);
    Rule open = rule_text(grammar, span_trim(dialect_mark(dialect, MARK_THINK_OPEN)));
    return opened ? thought : rule_optional(grammar, SEQUENCE(grammar, few_blanks(grammar), open, thought));
}

static Rule calls(Grammar *grammar, const ReplyShape *shape, json_t *unenforced) {
    const Dialect *dialect = shape->dialect;
    const Request *request = shape->request;
    bool shared = dialect->marks[MARK_BETWEEN];
    Rule open = SEQUENCE(grammar, plain_mark(grammar, dialect, MARK_OPENER),
                         plain_mark(grammar, dialect, MARK_SECTION_OPEN));
    Rule close = plain_mark(grammar, dialect, MARK_SECTION_CLOSE), call = RULE_NEVER;
    for (size_t i = 0; i < json_array_size(request->callable); i++) {
        const json_t *tool = json_object_get(json_array_get(request->callable, i), "function");
        Span name = member_text(tool, "name");
        Rule one = SEQUENCE(grammar, mark(grammar, dialect, MARK_ADDRESS, name), shared ? RULE_EMPTY : open,
                            mark(grammar, dialect, MARK_HEAD, name),
                            schema_rule(grammar, json_object_get(tool, "parameters"), dialect, unenforced),
                            plain_mark(grammar, dialect, MARK_TAIL), shared ? RULE_EMPTY : close);
        call = rule_either(grammar, one, call);
    }
    Rule another = SEQUENCE(grammar, plain_mark(grammar, dialect, shared ? MARK_BETWEEN : MARK_JOIN), call);
    Rule more =
        rule_repeat(grammar, another, 0, request->one_call || dialect->single_call ? 0 : REPEAT_UNBOUNDED);
    return shared ? SEQUENCE(grammar, open, call, more, close) : SEQUENCE(grammar, call, more);
}

static Rule answer(Grammar *grammar, const ReplyShape *shape, json_t *unenforced) {
    const Request *request = shape->request;
    Rule rule =
        shape->dialect && json_array_size(request->callable) ? calls(grammar, shape, unenforced) : RULE_NEVER;
    if (request->choice != CHOICE_REQUIRED) {
        Rule open = shape->dialect
                        ? rule_text(grammar, span_trim(dialect_mark(shape->dialect, MARK_TEXT_OPEN)))
                        : RULE_EMPTY;
        rule = rule_either(
            grammar, SEQUENCE(grammar, open, schema_rule(grammar, request->schema, NULL, unenforced)), rule);
    }
    return SEQUENCE(grammar, few_blanks(grammar), rule);
}

Status reply_grammar_build(const ReplyShape *shape, const Trie *trie, json_t *unenforced, Grammar *grammar) {
    bool restricted = request_restricts_answer(shape->request);
    grammar_start(grammar);
    if (restricted && shape->dialect && shape->opening == OPENING_MIDWAY)
        return FAIL(STATUS_INVALID,
                    "a response format or a required call cannot continue an assistant's message");
    Rule thought = thinking(grammar, shape);
    return grammar_finish(
        grammar, SEQUENCE(grammar, thought, restricted ? answer(grammar, shape, unenforced) : RULE_EMPTY),
        trie);
}
