/* Builds the rules of a grammar, and computes their costs. */
#include "runtime/text/grammar/grammar.h"

#include <ctype.h>
#include <stdlib.h>

#include "io/base/basics.h"

/* These bound the memory and the time that a request's grammar can take. */
enum { MAX_RULES = 1 << 18, MAX_TEXT = 1 << 18, MAX_LINK_BYTES = 4 << 20, MAX_COSTING_STEPS = 1 << 27 };
/* Up to this many texts are plain alternatives. A larger value makes fewer rules, but gives the matcher more
 * alternatives to follow at once. */
enum { FEW_TEXTS = 32 };

bool grammar_fail(Grammar *grammar, Status status) {
    if (grammar->status == STATUS_OK)
        grammar->status = status;
    return grammar->status == STATUS_OK;
}

static void append(Grammar *grammar, Bytes *to, const void *data, size_t size, size_t limit) {
    if (grammar->status != STATUS_OK || size == 0)
        return;
    if (to->length + size > limit)
        grammar->status =
            FAIL(STATUS_INVALID,
                 "the constraint is too large: the limits are %d rules, %d KiB of fixed text and %d MiB "
                 "of automata",
                 MAX_RULES, MAX_TEXT >> 10, MAX_LINK_BYTES >> 20);
    else
        grammar->status = bytes_append(to, (Span){data, size});
}

static Rule add(Grammar *grammar, GrammarNode node) {
    Rule rule = grammar_size(grammar);
    node.cost = node.kind == NODE_EMPTY ? 0 : COST_INFINITE;
    append(grammar, &grammar->nodes, &node, sizeof node, MAX_RULES * sizeof node);
    return grammar->status == STATUS_OK ? rule : RULE_NEVER;
}

void grammar_start(Grammar *grammar) {
    *grammar = (Grammar){0};
    add(grammar, (GrammarNode){.kind = NODE_NEVER});
    add(grammar, (GrammarNode){.kind = NODE_EMPTY});
    grammar_fail(grammar, bytes_reserve(&grammar->links, 0));
}

void grammar_go_back(Grammar *grammar, const Grammar *earlier) {
    grammar->nodes.length = earlier->nodes.length;
    grammar->text.length = earlier->text.length;
    grammar->links.length = earlier->links.length;
    grammar->status = earlier->status;
}

void grammar_release(Grammar *grammar) {
    free(grammar->nodes.data);
    free(grammar->text.data);
    free(grammar->links.data);
    free(grammar->text_costs);
}

Rule rule_range(Grammar *grammar, uint8_t low, uint8_t high) {
    return low > high ? RULE_NEVER
                      : add(grammar, (GrammarNode){.kind = NODE_RANGE, .low = low, .high = high});
}

Rule rule_any_of(Grammar *grammar, const char *bytes) {
    Rule rule = RULE_NEVER;
    for (; *bytes; bytes++)
        rule = rule_either(grammar, rule_range(grammar, (uint8_t)*bytes, (uint8_t)*bytes), rule);
    return rule;
}

Rule rule_text(Grammar *grammar, Span text) {
    if (!text.length)
        return RULE_EMPTY;
    uint32_t start = (uint32_t)grammar->text.length;
    append(grammar, &grammar->text, text.data, text.length, MAX_TEXT);
    return add(grammar,
               (GrammarNode){.kind = NODE_TEXT, .low = start, .high = (uint32_t)grammar->text.length});
}

static int compare_texts(const void *left, const void *right) {
    const Span *a = left;
    const Span *b = right;
    int order = memcmp(a->data, b->data, min_u64(a->length, b->length));
    if (order != 0 || a->length == b->length)
        return order;
    return a->length < b->length ? -1 : 1;
}

/* Matches any of the sorted texts from byte `done` on. A long list becomes a tree that branches where the
 * texts differ, so that the matcher follows few of them at once. */
static Rule branch_texts(Grammar *grammar, const Span *texts, size_t count, size_t done) {
    Rule rule = RULE_NEVER;
    if (count <= FEW_TEXTS) {
        for (size_t i = 0; i < count; i++)
            rule = rule_either(grammar, rule_text(grammar, span_from(texts[i], done)), rule);
        return rule;
    }
    size_t shared = done;
    while (shared < texts[0].length && texts[0].data[shared] == texts[count - 1].data[shared])
        shared++;
    for (size_t first = 0, end = 0; first < count; first = end) {
        bool over = texts[first].length == shared;
        end++;
        while (!over && end < count && texts[end].data[shared] == texts[first].data[shared])
            end++;
        rule = rule_either(grammar, branch_texts(grammar, texts + first, end - first, shared), rule);
    }
    return SEQUENCE(grammar, rule_text(grammar, span_slice(texts[0], done, shared)), rule);
}

Rule rule_any_text(Grammar *grammar, Span *texts, size_t count) {
    qsort(texts, count, sizeof *texts, compare_texts);
    return branch_texts(grammar, texts, count, 0);
}

Rule rule_sequence(Grammar *grammar, const Rule *rules, size_t count) {
    Rule rest = RULE_EMPTY;
    while (count-- > 0 && rest != RULE_NEVER) {
        Rule rule = rules[count];
        if (rest == RULE_EMPTY || rule == RULE_NEVER)
            rest = rule;
        else if (rule != RULE_EMPTY)
            rest = add(grammar, (GrammarNode){.kind = NODE_BOTH, .first = rule, .second = rest});
    }
    return rest;
}

Rule rule_either(Grammar *grammar, Rule first, Rule second) {
    if (first == RULE_NEVER || second == RULE_NEVER)
        return first == RULE_NEVER ? second : first;
    return add(grammar, (GrammarNode){.kind = NODE_EITHER, .first = first, .second = second});
}

Rule rule_repeat(Grammar *grammar, Rule rule, uint32_t least, uint32_t most) {
    return least > most
               ? RULE_NEVER
               : add(grammar, (GrammarNode){.kind = NODE_REPEAT, .first = rule, .low = least, .high = most});
}

static GrammarNode with_links(Grammar *grammar, GrammarNode node, const Transition *links, uint32_t count) {
    node.low = (uint32_t)grammar->links.length;
    append(grammar, &grammar->links, links, count * sizeof *links, MAX_LINK_BYTES);
    node.high = (uint32_t)grammar->links.length;
    return node;
}

Rule rule_members(Grammar *grammar, const Transition *members, uint32_t count, Rule between, Rule other) {
    GrammarNode node = {.kind = NODE_MEMBERS, .first = between, .second = other};
    return add(grammar, with_links(grammar, node, members, count));
}

void rule_define_state(Grammar *grammar, Rule declared, StateLengths lengths, const Transition *links,
                       uint32_t count) {
    append(grammar, &grammar->links, &lengths, sizeof lengths, MAX_LINK_BYTES);
    GrammarNode node =
        with_links(grammar, (GrammarNode){.kind = NODE_STATE, .cost = COST_INFINITE}, links, count);
    if (grammar->status == STATUS_OK)
        ((GrammarNode *)grammar->nodes.data)[declared] = node;
}

Rule rule_declare(Grammar *grammar) {
    return add(grammar, (GrammarNode){.kind = NODE_EITHER});
}

void rule_define(Grammar *grammar, Rule declared, Rule body) {
    if (grammar->status == STATUS_OK)
        ((GrammarNode *)grammar->nodes.data)[declared].second = body;
}

/* Matches one byte of ordinary text other than `a` and `b`. */
static Rule other_byte(Grammar *grammar, uint8_t a, uint8_t b) {
    uint8_t low = a < b ? a : b;
    uint8_t high = a < b ? b : a;
    Rule between = rule_range(grammar, low + 1, high - 1);
    Rule above = rule_range(grammar, high + 1, (uint8_t)CONTROL_CLOSE - 1);
    return rule_either(grammar, rule_range(grammar, 0, low - 1), rule_either(grammar, between, above));
}

/* There is a rule for each length of the marker's beginning that the text so far ends with: `none`, `one`,
 * and the longer ones chained from it. */
Rule rule_until(Grammar *grammar, Span marker) {
    if (marker.length < 2 || memchr(marker.data, CONTROL_OPEN, marker.length))
        return rule_repeat(grammar, rule_range(grammar, 0, (uint8_t)CONTROL_CLOSE - 1), 0, REPEAT_UNBOUNDED);
    const uint8_t *bytes = (const uint8_t *)marker.data;
    Rule none = rule_declare(grammar);
    Rule one = rule_declare(grammar);
    Rule further = RULE_NEVER;
    Rule restart = rule_optional(grammar, SEQUENCE(grammar, rule_range(grammar, bytes[0], bytes[0]), one));
    for (size_t matched = marker.length - 1; matched > 0; matched--) {
        Rule onward = SEQUENCE(grammar, rule_range(grammar, bytes[matched], bytes[matched]), further);
        Rule back = SEQUENCE(grammar, other_byte(grammar, bytes[0], bytes[matched]), none);
        further = rule_either(grammar, onward, rule_either(grammar, back, restart));
    }
    rule_define(grammar, one, further);
    rule_define(
        grammar, none,
        rule_either(grammar, SEQUENCE(grammar, other_byte(grammar, bytes[0], bytes[0]), none), restart));
    return none;
}

Rule rule_blanks(Grammar *grammar) {
    return rule_repeat(grammar, rule_any_of(grammar, " \n"), 0, 2);
}

static Rule other_type_name(Grammar *grammar) {
    Span names[] = {span_of("array"), span_of("boolean"), span_of("integer"),
                    span_of("null"),  span_of("number"),  span_of("object")};
    return rule_any_text(grammar, names, COUNT_OF(names));
}

static Rule placeholder(Grammar *grammar, char symbol, Rule name, bool is_string) {
    enum { MAX_ID_LENGTH = 32 };
    switch (symbol) {
    case '$': return name;
    case '?': return rule_word(grammar, is_string ? "true" : "false");
    case '%': return is_string ? rule_word(grammar, "string") : other_type_name(grammar);
    case '^':
    case '#': return rule_repeat(grammar, rule_range(grammar, '0', '9'), 1, 5);
    default: break;
    }
    Rule letter = rule_either(grammar, rule_range(grammar, 'a', 'z'), rule_range(grammar, 'A', 'Z'));
    return rule_repeat(grammar, rule_either(grammar, rule_range(grammar, '0', '9'), letter), 1,
                       MAX_ID_LENGTH);
}

/* Matches the white space of a mark between `before` and `after`. It may be empty, except between two
 * words. */
static Rule layout(Grammar *grammar, Span before, Span after) {
    enum { MAX_BLANKS = 8 };
    bool after_word = before.length == 0 || !ispunct((unsigned char)before.data[before.length - 1]);
    bool needed = after_word && after.length > 0 && isalpha((unsigned char)after.data[0]);
    return rule_repeat(grammar, rule_any_of(grammar, " \n"), needed ? 1 : 0, MAX_BLANKS);
}

Rule rule_mark(Grammar *grammar, Span mark, Rule name, bool is_string) {
    size_t plain = 0;
    for (bool in_token = false; plain < mark.length; plain++) {
        char byte = mark.data[plain];
        in_token = byte == CONTROL_OPEN || (in_token && byte != CONTROL_CLOSE);
        if (!in_token && (is_blank(byte) || is_placeholder(byte)))
            break;
    }
    if (plain == mark.length)
        return rule_text(grammar, mark);
    Span before = span_slice(mark, 0, plain);
    bool blank = is_blank(mark.data[plain]);
    Span after = blank ? span_trim_start(span_from(mark, plain)) : span_from(mark, plain + 1);
    Rule middle =
        blank ? layout(grammar, before, after) : placeholder(grammar, mark.data[plain], name, is_string);
    return SEQUENCE(grammar, rule_text(grammar, before), middle, rule_mark(grammar, after, name, is_string));
}

static uint32_t cost_of_members(const Grammar *grammar, const GrammarNode *node, uint32_t written) {
    uint32_t count;
    const Transition *members = node_links(grammar, node, &count);
    uint64_t cost = 0;
    for (uint32_t i = 0; i < count; i++)
        if (members[i].required && !(written >> i & 1))
            cost += grammar_node(grammar, members[i].rule)->cost;
    return (uint32_t)min_u64(cost, COST_INFINITE);
}

uint32_t grammar_cost(const Grammar *grammar, Rule rule, uint32_t done) {
    const GrammarNode *node = grammar_node(grammar, rule);
    switch (node->kind) {
    case NODE_TEXT: return grammar->text_costs[node->low + done];
    case NODE_MEMBERS: return cost_of_members(grammar, node, done);
    case NODE_STATE:
        return max_u64(node_lengths(grammar, node)->shortest,
                       subtract(node_lengths(grammar, node)->least, done));
    case NODE_REPEAT:
        return min_u64(subtract(node->low, done) * grammar_node(grammar, node->first)->cost, COST_INFINITE);
    default: return node->cost;
    }
}

/* Returns the fewest tokens that spell `text`. costs[i] must hold that number for the text from byte i on. */
static uint32_t spelling_cost(const Trie *trie, Span text, const uint32_t *costs) {
    uint32_t best = COST_INFINITE;
    uint32_t end = trie->count;
    for (uint32_t at = 0; at < end;) {
        TrieNode node = trie->nodes[at];
        size_t length = node.depth + 1u;
        if (length > text.length || node.byte != (uint8_t)text.data[node.depth]) {
            at = node.skip;
            continue;
        }
        if (node.token != trie->vocab_size)
            best = (uint32_t)min_u64(best, 1 + (length < text.length ? costs[length] : 0));
        at++;
        if (node.skip > at)
            end = node.skip;
    }
    return best;
}

static uint32_t node_cost(const Grammar *grammar, Rule rule) {
    const GrammarNode *node = grammar_node(grammar, rule);
    uint32_t first = grammar_node(grammar, node->first)->cost;
    uint32_t second = grammar_node(grammar, node->second)->cost;
    switch (node->kind) {
    case NODE_RANGE: return 1;
    case NODE_BOTH: return (uint32_t)min_u64((uint64_t)first + second, COST_INFINITE);
    case NODE_EITHER: return (uint32_t)min_u64(first, second);
    default: return grammar_cost(grammar, rule, 0);
    }
}

Status grammar_finish(Grammar *grammar, const Trie *trie) {
    TRY(grammar->status);
    GrammarNode *nodes = (GrammarNode *)grammar->nodes.data;
    uint32_t *costs = grammar->text_costs = calloc(grammar->text.length + 1, sizeof *costs);
    if (!costs)
        return FAIL_NO_MEMORY();
    for (Rule rule = 0; rule < grammar_size(grammar); rule++) {
        if (nodes[rule].kind != NODE_TEXT)
            continue;
        size_t end = nodes[rule].high;
        for (size_t at = end; at-- > nodes[rule].low;)
            costs[at] = spelling_cost(trie, span_slice(bytes_span(&grammar->text), at, end), costs + at);
    }
    /* A rule may refer to a later one, so the costs are recomputed until none changes. */
    size_t steps = 0;
    for (bool changed = true; changed; steps += grammar_size(grammar)) {
        if (steps > MAX_COSTING_STEPS)
            return FAIL(STATUS_INVALID, "the constraint is too large: its rules times its depth exceed %d",
                        MAX_COSTING_STEPS);
        changed = false;
        for (Rule rule = 0; rule < grammar_size(grammar); rule++) {
            uint32_t cost = node_cost(grammar, rule);
            changed |= cost != nodes[rule].cost;
            nodes[rule].cost = cost;
        }
    }
    return STATUS_OK;
}
