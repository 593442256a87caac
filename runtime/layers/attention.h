/* Causal attention with grouped queries. */
#ifndef RUNTIME_LAYERS_ATTENTION_H
#define RUNTIME_LAYERS_ATTENTION_H

#include "runtime/layers/rope.h"

typedef enum { QK_NORM_NONE, QK_NORM_PER_HEAD, QK_NORM_WHOLE } QkNorm;

typedef struct {
    uint32_t width; /* of its input and output */
    uint32_t heads, kv_heads, head_size;
    const Rope *rope;
    QkNorm qk_norm;
    float norm_epsilon;
    float scale;     /* of the scores */
    float clamp;     /* bounds the queries, keys and values, unless 0 */
    uint32_t window; /* tokens that a query sees; 0 for all */
} AttentionSpec;

const Layer *attention_create(Builder *builder, const AttentionSpec *spec);

#endif
