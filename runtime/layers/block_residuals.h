/* Attention over earlier residuals. The model's layers form blocks, and the stream keeps each block's sum
 * apart: a row is the embedding, then what the first block's layers have added, then the second's, and so on.
 * Blocks that have not begun are zeros. A layer's input is a mix of the blocks so far, chosen by a learnt
 * query. */
#ifndef RUNTIME_LAYERS_BLOCK_RESIDUALS_H
#define RUNTIME_LAYERS_BLOCK_RESIDUALS_H

#include "runtime/builder/builder.h"

typedef struct {
    uint32_t width; /* of one block */
    uint32_t layers_per_block;
    float epsilon, scale;   /* as in BlockQuery */
    bool normalises_values; /* likewise */
} BlockSpec;

/* Consecutive blocks of the stream. The embedding is block 0. */
typedef struct {
    uint32_t first, count;
} BlockRange;

/* Returns the embedding, and the blocks of the first `layers` layers. */
BlockRange blocks_of_layers(const BlockSpec *spec, uint32_t layers);
/* Widens the stream to the blocks of all the model's layers, followed by `spare` more. */
void blocks_widen_stream(NetworkBuilder *builder, const BlockSpec *spec, uint32_t spare);

/* A layer that turns rows of the stream into a mix of some blocks. `query` is one row. `key_norm_names` may
 * be NULL. */
const Layer *block_mix_create(NetworkBuilder *builder, const BlockSpec *spec, BlockRange blocks,
                              StoredMatrix query, const char *key_norm_names);
/* A layer that turns rows of the stream into their embeddings. */
const Layer *block_embedding_create(NetworkBuilder *builder);
/* A step: the current layer's block += inner(reader(stream)). Without a reader, `inner` gets the stream. */
const Layer *block_step_create(NetworkBuilder *builder, const BlockSpec *spec, const Layer *reader,
                               const Layer *inner);
/* A step that copies some blocks to those from `to` on, and leaves zeros behind. */
const Layer *block_move_create(NetworkBuilder *builder, const BlockSpec *spec, BlockRange from, uint32_t to);

#endif
