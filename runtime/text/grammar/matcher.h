/* Follows a text through a grammar, and finds the tokens that may come next. A state is the set of ways in
 * which the text can go on. Each way, called a thread, is a stack of partly matched rules. States and the
 * steps between them are cached, so a walk over the vocabulary costs one table look-up for each node of the
 * trie. All memory is allocated at the start; when it fills, everything but the current state is dropped. */
#ifndef RUNTIME_TEXT_GRAMMAR_MATCHER_H
#define RUNTIME_TEXT_GRAMMAR_MATCHER_H

#include "runtime/text/grammar/grammar.h"

typedef struct Matcher Matcher;

/* The grammar must outlive the matcher. */
Status matcher_create(const Grammar *grammar, Matcher **out);
void matcher_destroy(Matcher *matcher);
/* Begins a new text, which is to match this rule. */
void matcher_restart(Matcher *matcher, Rule root);

/* Consumes the text. Returns false if the grammar does not allow it, after which nothing is allowed. */
bool matcher_advance(Matcher *matcher, Span text);
/* Returns a number of tokens that is enough to finish the text, or 0 if it may end here. */
uint32_t matcher_cost(const Matcher *matcher);
bool matcher_in_thought(const Matcher *matcher);
/* Sets allowed[token] to whether the grammar allows the token, and the cost after it would be at most
 * `limit`. `allowed` must have vocab_size + 1 entries. */
void matcher_mask(Matcher *matcher, const Trie *trie, uint32_t limit, bool *allowed);

typedef struct {
    size_t length;
    bool may_end_word; /* a space or the end of the text may come next */
} ForcedText;

/* Writes the bytes that must come next, up to the first at which the grammar offers a choice. The matcher is
 * left as it was, with nothing more in its tables, so looking ahead cannot change a later mask. */
ForcedText matcher_forced_text(Matcher *matcher, char *text, size_t capacity);

#endif
