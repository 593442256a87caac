#include "runtime/text/grammar/left_recursion.h"

#include <stdlib.h>

/* What is known of a rule. The last two values mean that it is settled. */
typedef enum { UNSEEN, ON_PATH, TAKES_BYTES, MAY_BE_EMPTY } Visit;

/* A depth-first search. It has its own stack, because a grammar may be too deep for the C stack. */
typedef struct {
    const Grammar *grammar;
    uint8_t *visits; /* a Visit for each rule */
    Rule *path;
    size_t depth;
} RecursionSearch;

/* Returns a rule that may come first in this one and is not settled yet. If there is none, it settles this
 * one and returns RULE_NEVER. */
static Rule visit(RecursionSearch *search, Rule rule) {
    const GrammarNode *node = grammar_node(search->grammar, rule);
    Visit first = search->visits[node->first];
    Visit second = search->visits[node->second];
    if (first < TAKES_BYTES)
        return node->first;
    if (second < TAKES_BYTES && (node->kind == NODE_EITHER || first == MAY_BE_EMPTY))
        return node->second;
    bool empty = first == MAY_BE_EMPTY && second == MAY_BE_EMPTY;
    if (node->kind == NODE_EITHER)
        empty = first == MAY_BE_EMPTY || second == MAY_BE_EMPTY;
    if (node->kind == NODE_REPEAT)
        empty = first == MAY_BE_EMPTY || node->low == 0;
    search->visits[rule] = empty ? MAY_BE_EMPTY : TAKES_BYTES;
    return RULE_NEVER;
}

/* Returns the last declared rule on the path. Only a declared rule can refer to a later one, so every loop
 * has one. */
static Rule declared_in_loop(const RecursionSearch *search) {
    const Rule *rule = search->path + search->depth - 1;
    while (grammar_node(search->grammar, *rule)->kind != NODE_EITHER ||
           grammar_node(search->grammar, *rule)->first != RULE_NEVER)
        rule--;
    return *rule;
}

static Rule search_from(RecursionSearch *search, Rule next) {
    do {
        if (next == RULE_NEVER) {
            search->depth--;
        } else if (search->visits[next] == ON_PATH) {
            return declared_in_loop(search);
        } else {
            search->visits[next] = ON_PATH;
            search->path[search->depth++] = next;
        }
        next = search->depth > 0 ? visit(search, search->path[search->depth - 1]) : RULE_NEVER;
    } while (search->depth > 0);
    return RULE_NEVER;
}

Status find_left_recursion(const Grammar *grammar, Rule first, Rule *looping) {
    Rule size = grammar_size(grammar);
    RecursionSearch search = {
        .grammar = grammar, .visits = calloc(size, 1), .path = calloc(size, sizeof(Rule))};
    Status status = search.visits && search.path ? STATUS_OK : FAIL_NO_MEMORY();
    *looping = RULE_NEVER;
    if (search.visits && search.path) {
        search.visits[RULE_NEVER] = TAKES_BYTES;
        search.visits[RULE_EMPTY] = MAY_BE_EMPTY;
        for (Rule rule = first; rule < size && *looping == RULE_NEVER; rule++)
            if (search.visits[rule] == UNSEEN)
                *looping = search_from(&search, rule);
    }
    free(search.visits);
    free(search.path);
    return status;
}
