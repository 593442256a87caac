/* MiniMax-M3's indexer: each KV head has a small query of its own, which scores a key for every token. The
 * head then sees the blocks of tokens that hold the best scores, and the query's own block. */
#ifndef RUNTIME_LAYERS_SPARSE_HEAD_INDEXER_H
#define RUNTIME_LAYERS_SPARSE_HEAD_INDEXER_H

#include "runtime/layers/attention/attention.h"

const KeySelector *head_indexer_create(NetworkBuilder *builder, const AttentionSpec *attention);

#endif
