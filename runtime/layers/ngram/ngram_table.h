/* A table of embeddings for the n-grams that end at each token. It is far too large for memory, so it stays
 * on disk. A token's rows follow from the token and the few before it, so their reads start with the pass,
 * and go on behind the layers that come before the table's own. */
#ifndef RUNTIME_LAYERS_NGRAM_NGRAM_TABLE_H
#define RUNTIME_LAYERS_NGRAM_NGRAM_TABLE_H

#include "runtime/layers/ngram/ngram_hash.h"

typedef struct NgramTable NgramTable;

/* A token has a row of `row_size` values for each head. A checkpoint holds the table whole as `name`, or if
 * that is NULL in Qwen4's shards. */
const NgramTable *ngram_table_create(NetworkBuilder *builder, const NgramHash *hash, uint32_t row_size,
                                     const char *name);
/* Waits for the rows of the pass's tokens, and copies them to `out`. */
Status ngram_table_fetch(const NgramTable *table, Pass *pass, Buffer out);

#endif
