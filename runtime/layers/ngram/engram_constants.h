/* The constants with which DeepSeek's Engram hashes n-grams. A GGUF lists them. A checkpoint does not, so
 * they are derived from its config and its tokenizer in the way that DeepSeek's own code does. */
#ifndef RUNTIME_LAYERS_NGRAM_ENGRAM_CONSTANTS_H
#define RUNTIME_LAYERS_NGRAM_ENGRAM_CONSTANTS_H

#include "runtime/layers/ngram/ngram_hash.h"

#define ENGRAM_LAYER_KEYS "engram_layer_ids|ple.layers"

/* What the tables of a model share. */
typedef struct Engram Engram;

/* Returns NULL if the model has no tables. */
const Engram *engram_read(NetworkBuilder *builder);
/* Creates the hash of the current layer, which must be one of ENGRAM_LAYER_KEYS. */
const NgramHash *engram_hash_create(NetworkBuilder *builder, const Engram *engram);

#endif
