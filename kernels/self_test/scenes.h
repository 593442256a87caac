/* A scene for each kind of kernel, and the settings that it takes. The self-test plays them at a model's
 * shapes, and the kernels' own tests at ragged ones. A "damaged" input holds a value that is not finite. */
#ifndef KERNELS_SELF_TEST_SCENES_H
#define KERNELS_SELF_TEST_SCENES_H

#include "kernels/recurrent.h"
#include "kernels/self_test/twins.h"
#include "kernels/sparse.h"

/* A row for each token, of `runs` runs of `size` values. For RoPE, `size` is even. */
typedef struct {
    uint32_t tokens, runs, size;
} RowsCase;

Scene values_scene, gate_scene, norm_scene, rope_scene, sum_scene;

typedef struct {
    Matrix weights; /* its type, shape and scaling */
    Matrix gate;    /* likewise; it has no rows if the product has no gate */
    Activation activation;
    bool biased;
    bool listed; /* as for an expert: a list chooses the input's rows, and factors weigh the output's */
    uint32_t tokens;
} ProductCase;

Scene product_scene;

typedef struct {
    Router router;   /* without its arrays */
    uint32_t ranked; /* experts in each token's ranking */
    bool has_bias, has_scales, has_table;
    float damage; /* unless 0, the last token's first logit */
    uint32_t tokens;
} RoutingCase;

Scene routing_scene;

typedef struct {
    KvCache shape;
    uint32_t group; /* query heads for each KV head */
    uint32_t position, tokens, window;
    bool sinks, damaged;
} AttentionCase;

Scene attention_scene;
/* A cache that holds `tokens` random tokens. */
const KvCache *twin_filled_cache(Twin *twin, KvCache shape, uint32_t tokens, bool damaged);

typedef struct {
    uint32_t tokens, channels, taps, dilation;
    bool continues; /* from an earlier state */
} ConvolutionCase;

Scene convolution_scene;

typedef struct {
    DeltaRule rule; /* its heads and sizes */
    uint32_t tokens;
    bool continues, decays_by_row;
} DeltaCase;

Scene delta_scene;
/* Takes a RowsCase. */
Scene gated_norm_scene;

typedef struct {
    uint32_t size, ratio;
    bool overlaps, gated;
    uint32_t position, tokens;
} PoolCase;

Scene pool_scene;

typedef struct {
    KvType type;
    uint32_t heads, size, position, tokens, ratio, count;
    bool weighted, damaged;
} ChoiceCase;

Scene choice_scene;

typedef struct {
    KvCache shape;
    uint32_t group, position, tokens;
    bool in_place, damaged;
    KeySet sets[MAX_KEY_SETS]; /* of `chosen`, only the columns; an unused set has no ratio */
} SparseCase;

Scene sparse_scene;

typedef struct {
    uint32_t streams, width, rounds, tokens;
} StreamsCase;

Scene streams_scene;

#endif
