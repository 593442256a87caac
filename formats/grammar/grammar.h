/* A context-free grammar over bytes, in which every rule knows how few tokens can spell it. No rule may
 * reach itself without taking a byte, and no repeated rule may be empty. */
#ifndef FORMATS_GRAMMAR_GRAMMAR_H
#define FORMATS_GRAMMAR_GRAMMAR_H

#include "formats/grammar/trie.h"
#include "formats/reply/dialect.h"

typedef uint32_t Rule;
enum { RULE_NEVER, RULE_EMPTY };
enum { COST_INFINITE = 1 << 30, REPEAT_UNBOUNDED = COST_INFINITE };

typedef struct {
    enum { NODE_NEVER, NODE_EMPTY, NODE_RANGE, NODE_TEXT, NODE_BOTH, NODE_EITHER, NODE_REPEAT } kind;
    Rule first, second;
    uint32_t low, high; /* inclusive bytes or counts, or where a text starts and ends in Grammar.text */
    uint32_t cost;
} GrammarNode;

/* After a failure every new rule is RULE_NEVER, so `status` is checked once at the end. */
typedef struct {
    Bytes nodes, text;
    uint32_t *text_costs; /* of the rest of its text, from each byte */
    Rule root;
    Rule thought_start, thought_end; /* the rules that match thinking */
    Status status;
} Grammar;

void grammar_start(Grammar *grammar);
/* Works out the costs. */
Status grammar_finish(Grammar *grammar, Rule root, const Trie *trie);
void grammar_release(Grammar *grammar);

static inline const GrammarNode *grammar_node(const Grammar *grammar, Rule rule) {
    return (const GrammarNode *)grammar->nodes.data + rule;
}

static inline Rule grammar_size(const Grammar *grammar) {
    return (Rule)(grammar->nodes.length / sizeof(GrammarNode));
}

/* Of the rest of a rule, after `done` bytes of a text or rounds of a repetition. */
uint32_t grammar_cost(const Grammar *grammar, Rule rule, uint32_t done);

Rule rule_range(Grammar *grammar, uint8_t low, uint8_t high);
Rule rule_any_of(Grammar *grammar, const char *bytes);
Rule rule_text(Grammar *grammar, Span text);
/* Reorders the texts. */
Rule rule_any_text(Grammar *grammar, Span *texts, size_t count);
Rule rule_sequence(Grammar *grammar, const Rule *rules, size_t count);
/* In a long list of choices, pass those gathered so far as `second`. */
Rule rule_either(Grammar *grammar, Rule first, Rule second);
Rule rule_repeat(Grammar *grammar, Rule rule, uint32_t least, uint32_t most);
/* A rule to be defined later, so that it can refer to itself. */
Rule rule_declare(Grammar *grammar);
void rule_define(Grammar *grammar, Rule declared, Rule body);
/* Any text that has no control token and does not contain `marker`, whose first byte must not recur in it. */
Rule rule_until(Grammar *grammar, Span marker);
/* A dialect's mark with its placeholders filled in. */
Rule rule_mark(Grammar *grammar, Span mark, Span name, bool is_string);

#define SEQUENCE(grammar, ...)                                                                               \
    rule_sequence(grammar, (Rule[]){__VA_ARGS__}, sizeof((Rule[]){__VA_ARGS__}) / sizeof(Rule))

static inline Rule rule_word(Grammar *grammar, const char *text) {
    return rule_text(grammar, span_of(text));
}

static inline Rule rule_optional(Grammar *grammar, Rule rule) {
    return rule_either(grammar, rule, RULE_EMPTY);
}

#endif
