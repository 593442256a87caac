/* Qwen4's indexer: a few small heads score the mean key of each block of tokens, and so choose the blocks
 * that the layer's attention will see. */
#ifndef RUNTIME_LAYERS_SPARSE_BLOCK_INDEXER_H
#define RUNTIME_LAYERS_SPARSE_BLOCK_INDEXER_H

#include "runtime/layers/attention/attention.h"

/* `block_rope` is the attention's RoPE, lagging by block - 1 tokens. */
const KeySelector *block_indexer_create(NetworkBuilder *builder, const AttentionSpec *attention,
                                        uint32_t block, const Rope *block_rope);

#endif
