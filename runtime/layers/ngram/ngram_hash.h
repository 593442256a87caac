/* Which rows of an n-gram table belong to a token. For each n from 2 up there are several heads, each of
 * which hashes the latest n tokens into its own range of rows. An end-of-text token hides all before it. */
#ifndef RUNTIME_LAYERS_NGRAM_NGRAM_HASH_H
#define RUNTIME_LAYERS_NGRAM_NGRAM_HASH_H

#include "runtime/builder/builder.h"

#define GGUF_NGRAM_TABLE "per_layer_token_embd"

enum { MAX_NGRAM = 8, MAX_NGRAM_HEADS = 64 };

typedef struct {
    Layer layer; /* never run; its state is the sequence's tokens */
    uint32_t longest, heads_per_length, heads;
    int32_t end_token;
    uint32_t rows; /* of the table */
    /* These are arrays of int64_t, set when the network is loaded. There is a multiplier for each token of
     * the longest n-gram, and an offset and a size for each head. */
    const void *multipliers, *offsets, *sizes;
} NgramHash;

/* `number` is this table's index among the model's n-gram tables. */
const NgramHash *ngram_hash_create(NetworkBuilder *builder, uint32_t number);
/* Returns whether every head's range lies within the table. */
bool ngram_hash_is_sound(const NgramHash *hash);
/* Remembers the pass's tokens, and writes tokens x heads rows. The hash must be sound. */
void ngram_hash_rows(const NgramHash *hash, const Pass *pass, uint32_t *rows);

#endif
