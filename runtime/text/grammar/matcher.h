/* Follows a text through a grammar, and finds the tokens that may come next.
 *
 * A state is the set of ways in which the text can go on, each a stack of rules. States and the steps
 * between them are remembered as they are met, so a walk over the vocabulary costs a table look-up a node.
 * All memory is taken at the start; when it fills, what is not in use is forgotten. */
#ifndef RUNTIME_TEXT_GRAMMAR_MATCHER_H
#define RUNTIME_TEXT_GRAMMAR_MATCHER_H

#include "runtime/text/grammar/grammar.h"

typedef struct Matcher Matcher;

/* The grammar must outlive it. */
Status matcher_create(const Grammar *grammar, Matcher **out);
void matcher_destroy(Matcher *matcher);
/* Begins a new text, which is to match this rule. */
void matcher_restart(Matcher *matcher, Rule root);

/* False if the grammar does not allow the text, after which it allows nothing. */
bool matcher_advance(Matcher *matcher, Span text);
/* A number of tokens that is enough to finish; 0 if the text is whole. */
uint32_t matcher_cost(const Matcher *matcher);
bool matcher_in_thought(const Matcher *matcher);
/* Sets allowed[token], of vocab_size + 1, to whether the cost after the token would be at most `limit`. */
void matcher_mask(Matcher *matcher, const Trie *trie, uint32_t limit, bool *allowed);

#endif
