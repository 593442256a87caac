/* DeepSeek-V4's attention. All heads share one vector for each token, which is both key and value. A token
 * sees a window of those, and in most layers also entries that each stand for a run of earlier tokens: all
 * of them where the runs are long, and those that an indexer chooses where they are short. */
#ifndef RUNTIME_LAYERS_SPARSE_COMPRESSED_ATTENTION_H
#define RUNTIME_LAYERS_SPARSE_COMPRESSED_ATTENTION_H

#include "runtime/layers/sparse/indexer.h"

/* Layers with this ratio have an indexer, and entries that overlap. */
enum { INDEXED_RATIO = 4 };

/* Provides a layer's entries, and chooses among them. */
typedef struct EntrySource EntrySource;
struct EntrySource {
    /* Takes in the pass's tokens. Returns their choice as KeySet in kernels/sparse.h wants it, which has no
     * memory if they see all entries. Its scratch lasts as long as the layer's. */
    Buffer (*update)(const EntrySource *source, Pass *pass, const Operand *input,
                     const Operand *query_latents);
    void (*measure)(const EntrySource *source, Scratch *scratch, uint32_t rows);
    const KvLayer *entries; /* which may belong to an earlier layer */
    uint32_t chosen;        /* by each token; 0 for all */
};

typedef struct {
    uint32_t width, heads, head_size, query_rank, window;
    uint32_t groups, group_rank; /* each group of heads is first projected to so many values */
    float norm_epsilon;
    bool norms_queries; /* per head, with no weights */
    uint32_t ratio;     /* tokens for each entry; 0 for the window alone */
    /* These rotate the last values of each head. `inverse_rope` undoes `rope`, and `lagging_rope` is for the
     * entries. */
    const Rope *rope, *inverse_rope, *lagging_rope;
    IndexerSpec indexer;
} CompressedSpec;

/* Returns the shape of the caches of the window and of the entries. */
KvCache compressed_cache_shape(const NetworkBuilder *builder, const CompressedSpec *spec);
/* Without a source, a layer that has a ratio makes its entries itself, as in DeepSeek-V4. */
const Layer *compressed_attention_create(NetworkBuilder *builder, const CompressedSpec *spec,
                                         const EntrySource *source);

#endif
