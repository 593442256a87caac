/* A vocabulary as a tree of bytes, laid out so that a walk reads it front to back. Control tokens are spelled
 * between CONTROL_OPEN and CONTROL_CLOSE. */
#ifndef RUNTIME_TEXT_GRAMMAR_TRIE_H
#define RUNTIME_TEXT_GRAMMAR_TRIE_H

#include "runtime/text/tokenizer/tokenizer.h"

enum { TRIE_MAX_DEPTH = 255 }; /* longer tokens are left out */

/* The nodes are in depth-first order, so a node's descendants follow it. Tokens with the same spelling are
 * siblings. */
typedef struct {
    uint32_t byte : 8, token : 24; /* the vocabulary's size if no token ends here */
    uint32_t depth : 8, skip : 24; /* the next node that is no descendant */
} TrieNode;

typedef struct {
    TrieNode *nodes;
    uint32_t count, vocab_size;
} Trie;

Status trie_build(const Tokenizer *tokenizer, Trie *trie);
void trie_release(Trie *trie);
/* Writes the token's bytes as grammars see them, at most TOKEN_MAX_BYTES + 2, and returns how many. Returns 0
 * for a token that itself contains CONTROL_OPEN or CONTROL_CLOSE. */
size_t trie_spell(const Tokenizer *tokenizer, int32_t token, char *spelling);

#endif
