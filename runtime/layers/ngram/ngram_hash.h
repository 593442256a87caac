/* Which rows of an n-gram table belong to a token. For each n from 2 up there are several heads, each of
 * which hashes the latest n tokens into its own range of rows. */
#ifndef RUNTIME_LAYERS_NGRAM_NGRAM_HASH_H
#define RUNTIME_LAYERS_NGRAM_NGRAM_HASH_H

#include "runtime/builder/builder.h"

#define GGUF_NGRAM_TABLE "per_layer_token_embd"

enum { MAX_NGRAM = 8, MAX_NGRAM_HEADS = 64 };

typedef struct {
    Layer layer; /* never run; its state is the sequence's tokens */
    uint32_t longest, heads_per_length, heads;
    const int32_t *token_map; /* the number that is hashed for each token; NULL for the token's own */
    int32_t padding;          /* the number that is hashed in place of a token that is missing or hidden */
    int32_t end_token;        /* it hides all tokens before it; -1 for none */
    uint32_t rows;            /* of the table */
    /* These are arrays of int64_t, set when the network is loaded. There is a multiplier for each token of
     * the longest n-gram, and an offset and a size for each head. */
    const void *multipliers, *offsets, *sizes;
} NgramHash;

/* Creates Qwen4's hash. Here and below, `number` is the table's index among the model's n-gram tables. */
const NgramHash *ngram_hash_create(NetworkBuilder *builder, uint32_t number);

/* Creates a hash with no end token. The caller gives it its padding, rows and constants. */
NgramHash *ngram_hash_allocate(NetworkBuilder *builder, uint32_t longest, uint32_t heads_per_length);
void ngram_hash_set_rows(NgramHash *hash, NetworkBuilder *builder, uint64_t rows);
/* Sets the rows and the constants from a GGUF, which keeps all tables in one tensor. */
void ngram_hash_read_gguf(NgramHash *hash, NetworkBuilder *builder, uint32_t number);
/* The heads of all the tables, in order, have the primes from `least` on as their sizes. This writes those of
 * one table's heads, and returns their sum. */
uint64_t ngram_prime_sizes(uint64_t least, uint32_t heads, uint32_t number, int64_t *sizes);

/* Returns whether every head's range lies within the table. */
bool ngram_hash_is_sound(const NgramHash *hash);
/* Remembers the pass's tokens, and writes tokens x heads rows. The hash must be sound. */
void ngram_hash_rows(const NgramHash *hash, const Pass *pass, uint32_t *rows);

#endif
