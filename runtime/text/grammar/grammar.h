/* A context-free grammar over bytes, in which every rule knows how few tokens can spell it. No rule may reach
 * itself without taking a byte. */
#ifndef RUNTIME_TEXT_GRAMMAR_GRAMMAR_H
#define RUNTIME_TEXT_GRAMMAR_GRAMMAR_H

#include "runtime/text/dialect/dialect.h"
#include "runtime/text/grammar/trie.h"

typedef uint32_t Rule;
enum { RULE_NEVER, RULE_EMPTY };
enum { COST_INFINITE = 1 << 30, REPEAT_UNBOUNDED = COST_INFINITE };

enum { MAX_UNORDERED_MEMBERS = 31 };

typedef enum {
    NODE_NEVER,
    NODE_EMPTY,
    NODE_RANGE,
    NODE_TEXT,
    NODE_BOTH,
    NODE_EITHER,
    NODE_REPEAT,
    NODE_STATE,   /* of an automaton. Each link takes one character and leads to another state. */
    NODE_MEMBERS, /* each link at most once and `second` any number of times, in any order, with `first`
                     between */
} NodeKind;

typedef struct {
    NodeKind kind;
    Rule first, second;
    /* Inclusive bytes or counts; or where a text starts and ends in Grammar.text; or likewise, in bytes,
     * links in Grammar.links. A state's lengths lie just before its links. */
    uint32_t low, high;
    uint32_t cost;
} GrammarNode;

typedef struct {
    Rule rule;
    union {
        Rule target;       /* from a state */
        uint32_t required; /* of a member */
    };
} Transition;

/* All in characters. */
typedef struct {
    uint32_t least, most;       /* of the automaton's whole text */
    uint32_t shortest, longest; /* of the ways from this state to an end */
} StateLengths;

/* After a failure every new rule is RULE_NEVER, so `status` is checked once at the end. */
typedef struct {
    Bytes nodes, text, links;
    uint32_t *text_costs; /* of the rest of its text, from each byte */
    Rule root;
    Rule call_root;                  /* for a call that the model opens by itself, from its first marker on */
    Rule thought_start, thought_end; /* the rules that match thinking */
    size_t work;                     /* spent on automata */
    Status status;
} Grammar;

void grammar_start(Grammar *grammar);
/* Keeps the first failure. Returns whether there has been none. */
bool grammar_fail(Grammar *grammar, Status status);
/* Takes back the failure, and the rules that were added since `earlier` was copied from the grammar. */
void grammar_go_back(Grammar *grammar, const Grammar *earlier);
/* Works out the costs. Set the roots first. */
Status grammar_finish(Grammar *grammar, const Trie *trie);
void grammar_release(Grammar *grammar);

static inline const GrammarNode *grammar_node(const Grammar *grammar, Rule rule) {
    return (const GrammarNode *)grammar->nodes.data + rule;
}

static inline Rule grammar_size(const Grammar *grammar) {
    return (Rule)(grammar->nodes.length / sizeof(GrammarNode));
}

static inline const Transition *node_links(const Grammar *grammar, const GrammarNode *node, uint32_t *count) {
    *count = (uint32_t)((node->high - node->low) / sizeof(Transition));
    return (const Transition *)(grammar->links.data + node->low);
}

static inline const StateLengths *node_lengths(const Grammar *grammar, const GrammarNode *node) {
    return (const StateLengths *)(grammar->links.data + node->low) - 1;
}

/* Of the rest of a rule. `done` counts a text's bytes, a repetition's rounds or an automaton's characters, or
 * has a bit for each member that is written. */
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
Rule rule_members(Grammar *grammar, const Transition *members, uint32_t count, Rule between, Rule other);
/* A rule to be defined later, so that it can refer to itself. */
Rule rule_declare(Grammar *grammar);
void rule_define(Grammar *grammar, Rule declared, Rule body);
void rule_define_state(Grammar *grammar, Rule declared, StateLengths lengths, const Transition *links,
                       uint32_t count);
/* Any text that has no control token and does not contain `marker`, whose first byte must not recur in it. */
Rule rule_until(Grammar *grammar, Span marker);
/* At most two spaces or line breaks. */
Rule rule_blanks(Grammar *grammar);
/* A dialect's mark with its placeholders filled in. Models lay their markup out in more ways than their
 * templates do, so wherever the mark has a space or a line break, a little more or less of it will do. */
Rule rule_mark(Grammar *grammar, Span mark, Rule name, bool is_string);

#define SEQUENCE(grammar, ...)                                                                               \
    rule_sequence(grammar, (Rule[]){__VA_ARGS__}, sizeof((Rule[]){__VA_ARGS__}) / sizeof(Rule))

static inline Rule rule_word(Grammar *grammar, const char *text) {
    return rule_text(grammar, span_of(text));
}

static inline Rule rule_optional(Grammar *grammar, Rule rule) {
    return rule_either(grammar, rule, RULE_EMPTY);
}

#endif
