/* Causal attention with grouped queries. */
#ifndef RUNTIME_LAYERS_ATTENTION_ATTENTION_H
#define RUNTIME_LAYERS_ATTENTION_ATTENTION_H

#include "runtime/layers/attention/attend.h"
#include "runtime/layers/attention/rope.h"

typedef enum {
    QK_NORM_NONE,
    QK_NORM_PER_HEAD,
    QK_NORM_WHOLE,
    QK_NORM_BARE, /* per head, with no weights */
} QkNorm;

/* A gate multiplies the heads' outputs by a sigmoid. This says where the sigmoid's inputs come from. */
typedef enum {
    GATE_NONE,
    GATE_WITH_QUERIES, /* the query projection gives each head its query and then its gates */
    GATE_PER_VALUE,    /* these have a projection of their own */
    GATE_PER_HEAD,
} AttentionGate;

typedef struct {
    uint32_t width; /* of its input and output */
    uint32_t heads, kv_heads, head_size;
    uint32_t value_size; /* of each head; 0 for head_size */
    float value_scale;   /* multiplies the values, unless 0 */
    const Rope *rope;    /* or NULL */
    QkNorm qk_norm;
    float norm_epsilon, norm_offset;
    float scale;     /* of the scores */
    float clamp;     /* bounds the queries, keys and values, unless 0 */
    uint32_t window; /* tokens that a query sees; 0 for all */
    AttentionGate gate;
    bool fused;          /* one projection gives the queries, the keys and the values */
    bool keys_as_values; /* the values are the keys as they leave their projection */
    bool norms_values;   /* per head, with no weights */
    bool has_sinks;
    uint32_t fp8_shards;         /* that a checkpoint in FP8 may have been quantised in: see qkv_shards.h */
    const KeySelector *selector; /* or NULL */
} AttentionSpec;

const Layer *attention_create(NetworkBuilder *builder, const AttentionSpec *spec);

#endif
