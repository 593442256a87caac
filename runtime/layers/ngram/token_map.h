/* Engram hashes classes of tokens, not tokens: those that differ only in case, accents, white space or the
 * form of their characters, such as " The" and "the", are one class. A checkpoint does not store the classes,
 * so they are worked out from its tokenizer. */
#ifndef RUNTIME_LAYERS_NGRAM_TOKEN_MAP_H
#define RUNTIME_LAYERS_NGRAM_TOKEN_MAP_H

#include "runtime/text/tokenizer/tokenizer.h"

/* Writes each token's class to `map`, which has tokenizer_size entries. Classes are numbered in the order of
 * their first tokens. The tokenizer must be a byte-level one. */
Status token_map_compute(const Tokenizer *tokenizer, int32_t *map, uint32_t *classes);

#endif
