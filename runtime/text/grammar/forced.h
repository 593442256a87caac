/* Turns the text that a grammar forces into tokens, to serve as a draft. */
#ifndef RUNTIME_TEXT_GRAMMAR_FORCED_H
#define RUNTIME_TEXT_GRAMMAR_FORCED_H

#include "runtime/text/grammar/matcher.h"

/* Writes at most `capacity` tokens that spell the text which must come next, or its beginning, and returns
 * their number. The text is certain, but the model may divide it into other tokens. It allocates nothing. */
size_t forced_tokens(Matcher *matcher, const Tokenizer *tokenizer, int32_t *tokens, size_t capacity);

#endif
