/* The core that attention layers share: new keys join the cache, and the queries attend to it. */
#ifndef RUNTIME_LAYERS_ATTENTION_ATTEND_H
#define RUNTIME_LAYERS_ATTENTION_ATTEND_H

#include "runtime/layers/attention/kv_state.h"

/* Chooses the keys that each token of a sparse attention layer sees. */
typedef struct KeySelector KeySelector;
struct KeySelector {
    /* Returns the choice, a row for each token, as KeySet in kernels/sparse.h wants it. Its scratch lasts as
     * long as the layer's. `query_input` is what the queries are projected from. */
    Buffer (*select)(const KeySelector *selector, Pass *pass, const Operand *input,
                     const Operand *query_input);
    void (*measure)(const KeySelector *selector, Scratch *scratch, uint32_t rows);
    uint32_t block;                   /* tokens in each choice */
    uint32_t reach;                   /* tokens in all of them */
    bool keeps_newest_block, by_head; /* as in KeySet */
};

/* The buffers hold consecutive rows of the pass. For a layer with a window, they must hold all its rows. */
typedef struct {
    uint32_t first_row; /* of the pass, which is row 0 of the buffers */
    Buffer queries, keys, values, out;
    KvRoom room; /* from kv_layer_room */
    float scale;
    Buffer sinks;                /* optional; a row for each token only if there is no selector */
    RelativeBias relative;       /* optional, and only if there is no selector */
    const KeySelector *selector; /* or NULL */
    Buffer chosen;               /* its choice for the whole pass */
} AttentionArgs;

/* Notes the kernel that kv_layer_attend will run with `heads` query heads. `selector` may be NULL. */
void kv_layer_use_attention(const KvLayer *kv, NetworkBuilder *builder, uint32_t heads, bool has_sinks,
                            const KeySelector *selector);
/* The same for a layer with no selector. `options` gives only its sinks and its relative-position bias. */
void kv_layer_use_dense_attention(const KvLayer *kv, NetworkBuilder *builder, uint32_t heads,
                                  AttentionCase options);
void kv_layer_attend(const KvLayer *kv, Pass *pass, const AttentionArgs *work);

#endif
