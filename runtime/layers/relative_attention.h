/* Inkling's attention. It has no RoPE: a bias that depends on the query and the distance carries the
 * positions. Keys and values pass through short convolutions, the lengths of queries and keys are clipped,
 * each token has sinks of its own, and the output is gated. */
#ifndef RUNTIME_LAYERS_RELATIVE_ATTENTION_H
#define RUNTIME_LAYERS_RELATIVE_ATTENTION_H

#include "runtime/builder/builder.h"

enum { INPUT_OF_QUERIES, INPUT_OF_KEYS, INPUT_OF_VALUES, ATTENTION_INPUTS };

typedef struct {
    uint32_t width;
    uint32_t heads, kv_heads, head_size;
    uint32_t window;       /* tokens that a query sees; 0 for all */
    uint32_t feature_size; /* of each head's features, which choose its bias */
    uint32_t extent;       /* the distances that have a bias */
    uint32_t taps;
    bool dynamic_taps;
    float length_limit, feature_limit; /* of a query or key, and of a head's features */
    float growth;                      /* of queries and features, as in HeadClip */
    uint32_t growth_start;
    float norm_epsilon; /* of the values */
    /* Each turns the layer's input into rows of `width` values. One that equals the first is not run again.
     */
    const Layer *readers[ATTENTION_INPUTS];
} RelativeAttentionSpec;

const Layer *relative_attention_create(NetworkBuilder *builder, const RelativeAttentionSpec *spec);

#endif
