/* A context-free grammar over bytes. Each rule has a cost, which is a number of tokens that is enough to
 * write it, so that a reply can be steered to finish within its token limit. No rule may reach itself without
 * consuming a byte. */
#ifndef RUNTIME_TEXT_GRAMMAR_GRAMMAR_H
#define RUNTIME_TEXT_GRAMMAR_GRAMMAR_H

#include "runtime/text/dialect/dialect.h"
#include "runtime/text/grammar/trie.h"

/* A rule is the index of its node in Grammar.nodes. */
typedef uint32_t Rule;
enum { RULE_NEVER, RULE_EMPTY };
enum { COST_INFINITE = 1 << 30, REPEAT_UNBOUNDED = COST_INFINITE };

enum { MAX_UNORDERED_MEMBERS = 31 };

typedef enum {
    NODE_NEVER,  /* matches no text */
    NODE_EMPTY,  /* matches the empty text */
    NODE_RANGE,  /* one byte from `low` to `high` */
    NODE_TEXT,   /* the bytes of Grammar.text from `low` up to `high` */
    NODE_BOTH,   /* `first`, then `second` */
    NODE_EITHER, /* `first` or `second` */
    NODE_REPEAT, /* `first`, from `low` to `high` times */
    NODE_STATE,  /* a state of an automaton: each link takes one character and leads to another state */
    /* Each link at most once and `second` any number of times, in any order, separated by `first`. */
    NODE_MEMBERS,
} NodeKind;

typedef struct {
    NodeKind kind;
    Rule first, second;
    /* For NODE_STATE and NODE_MEMBERS, these are the byte offsets at which the node's links start and end in
     * Grammar.links. A state's StateLengths lie just before its links. */
    uint32_t low, high;
    uint32_t cost;
} GrammarNode;

typedef struct {
    Rule rule;
    union {
        Rule target;       /* for NODE_STATE: the next state */
        uint32_t required; /* for NODE_MEMBERS: whether the member must appear */
    };
} Transition;

/* Lengths in characters, with which the matcher keeps a string within its limits. */
typedef struct {
    uint32_t least, most;       /* the limits on the automaton's whole text */
    uint32_t shortest, longest; /* the paths from this state to an accepting one */
} StateLengths;

/* After a failure every new rule is RULE_NEVER, so `status` is checked once at the end. */
typedef struct {
    Bytes nodes, text, links;
    uint32_t *text_costs; /* for each byte of `text`, the cost from there to the end of its rule */
    Rule root;
    Rule call_root;                  /* for a call that the model opens by itself, from its first marker on */
    Rule thought_start, thought_end; /* the rules that match thinking */
    size_t work;                     /* spent on automata */
    Status status;
} Grammar;

void grammar_start(Grammar *grammar);
/* Records `status` unless a failure is already recorded. Returns true if there has been no failure. */
bool grammar_fail(Grammar *grammar, Status status);
/* Takes back the failure, and the rules that were added since `earlier` was copied from the grammar. */
void grammar_go_back(Grammar *grammar, const Grammar *earlier);
/* Computes the costs of the rules. The roots must be set first. */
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

/* Returns the cost of the rest of a rule. `done` is the progress so far: the bytes of a text, the rounds of a
 * repetition, the characters of an automaton, or a bit for each member that is written. */
uint32_t grammar_cost(const Grammar *grammar, Rule rule, uint32_t done);

Rule rule_range(Grammar *grammar, uint8_t low, uint8_t high);
Rule rule_any_of(Grammar *grammar, const char *bytes);
Rule rule_text(Grammar *grammar, Span text);
/* Matches any one of the texts. It sorts the array. */
Rule rule_any_text(Grammar *grammar, Span *texts, size_t count);
Rule rule_sequence(Grammar *grammar, const Rule *rules, size_t count);
/* Matches either rule. To build a long list of choices, pass those so far as `second`: the matcher recurses
 * into `first`, but loops over `second`. */
Rule rule_either(Grammar *grammar, Rule first, Rule second);
Rule rule_repeat(Grammar *grammar, Rule rule, uint32_t least, uint32_t most);
Rule rule_members(Grammar *grammar, const Transition *members, uint32_t count, Rule between, Rule other);
/* Returns a rule that is defined later, so that its definition can refer to it. */
Rule rule_declare(Grammar *grammar);
void rule_define(Grammar *grammar, Rule declared, Rule body);
void rule_define_state(Grammar *grammar, Rule declared, StateLengths lengths, const Transition *links,
                       uint32_t count);
/* Matches any text that has no control token and does not contain `marker`. The marker's first byte must not
 * occur again in it. */
Rule rule_until(Grammar *grammar, Span marker);
/* Matches at most two spaces or line breaks. */
Rule rule_blanks(Grammar *grammar);
/* Matches a dialect's mark with its placeholders filled in. Models lay their markup out in more ways than
 * their templates do, so wherever the mark has white space, a little more or less of it is allowed. */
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
