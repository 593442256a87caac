/* DeepSeek-V4's attention. All heads share one vector for each token, which is both key and value. A token
 * sees a window of those, and in most layers also entries that each stand for a run of earlier tokens: all
 * of them where the runs are long, and those that an indexer chooses where they are short. */
#ifndef RUNTIME_LAYERS_SPARSE_COMPRESSED_ATTENTION_H
#define RUNTIME_LAYERS_SPARSE_COMPRESSED_ATTENTION_H

#include "runtime/layers/sparse/indexer.h"

/* Layers with this ratio have an indexer, and entries that overlap. */
enum { INDEXED_RATIO = 4 };

typedef struct {
    uint32_t width, heads, head_size, query_rank, window;
    uint32_t groups, group_rank; /* each group of heads is first projected to so many values */
    float norm_epsilon;
    uint32_t ratio; /* tokens for each entry; 0 for the window alone */
    /* These rotate the last values of each head. `inverse_rope` undoes `rope`, and `lagging_rope` is for the
     * entries. */
    const Rope *rope, *inverse_rope, *lagging_rope;
    IndexerSpec indexer;
} CompressedSpec;

const Layer *compressed_attention_create(NetworkBuilder *builder, const CompressedSpec *spec);

#endif
