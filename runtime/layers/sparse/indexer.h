/* DeepSeek's indexer: a few small heads score the keys of a cache of their own, and so choose what the
 * layer's attention will see. */
#ifndef RUNTIME_LAYERS_SPARSE_INDEXER_H
#define RUNTIME_LAYERS_SPARSE_INDEXER_H

#include "runtime/layers/attention/kv_state.h"
#include "runtime/layers/attention/rope.h"

typedef struct {
    uint32_t width, query_rank; /* of the layer's input, and of what its queries are projected from */
    uint32_t heads, head_size;
    uint32_t count;      /* of entries that a token chooses */
    const Rope *rope;    /* or NULL */
    uint32_t rope_start; /* the first value of a head that it rotates */
    /* An indexer with two levels chooses only among candidates: the entries of so many blocks, and of the
     * newest block. Both numbers are 0 for one level. */
    uint32_t candidates, candidate_block;
    bool picks_candidates; /* it picks them for later layers; otherwise an earlier layer has */
} IndexerSpec;

typedef struct {
    IndexerSpec spec;
    Matrix query, head_weights;
} Indexer;

/* Reads the sizes from the config. It takes the rotated values to be at the start of each head. Each entry
 * takes `cost` of the config's index_topk, which some families count in tokens and others in entries. */
IndexerSpec indexer_read(NetworkBuilder *builder, uint32_t width, uint32_t query_rank, const Rope *rope,
                         uint32_t cost);
/* Refuses heads that are too small for the RoPE, which may be NULL. */
void indexer_check_rotation(NetworkBuilder *builder, const Rope *rope, uint32_t head_size);
/* Returns the shape of the cache for its keys. A choice depends on small differences, so they are never
 * quantised. */
KvCache indexer_cache_shape(const NetworkBuilder *builder, uint32_t head_size);
/* `indexer` lies in memory from builder_allocate. Each of its keys stands for `ratio` tokens. */
void indexer_init(Indexer *indexer, NetworkBuilder *builder, const IndexerSpec *spec, uint32_t ratio);
/* Fills `chosen` for all the pass's tokens, whose keys `keys` already holds. A row has spec.count entries,
 * and then spec.candidates blocks. */
void indexer_choose(const Indexer *indexer, Pass *pass, const Operand *input, const Operand *query_input,
                    const KvLayer *keys, Buffer chosen);
void indexer_measure(const Indexer *indexer, Scratch *scratch, uint32_t rows);

#endif
