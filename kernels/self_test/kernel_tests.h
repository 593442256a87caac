/* A test for each kind of kernel, and the settings that it takes. The self-test runs them at a model's
 * shapes, and the test suite at ragged ones. A "damaged" input holds a value that is not finite. */
#ifndef KERNELS_SELF_TEST_KERNEL_TESTS_H
#define KERNELS_SELF_TEST_KERNEL_TESTS_H

#include "kernels/recurrent.h"
#include "kernels/self_test/harness.h"
#include "kernels/sparse.h"

/* A row for each token, of `runs` runs of `size` values. For RoPE, `size` is even. */
typedef struct {
    uint32_t tokens, runs, size;
} RowsCase;

KernelTest values_test, gate_test, norm_test, rope_test, sum_test;
/* For these, a run is a block or a head. */
KernelTest blocks_test, clip_test, bypass_test;

typedef struct {
    Matrix weights; /* its type, shape and scaling */
    Matrix gate;    /* likewise; it has no rows if the product has no gate */
    Activation activation;
    bool biased;
    bool listed; /* as for an expert: a list chooses the input's rows, and factors weigh the output's */
    uint32_t tokens;
} ProductCase;

KernelTest product_test;
/* Returns a random input whose products with such weights are near 1. */
Operand harness_product_input(Harness *harness, const ProductCase *test);

typedef struct {
    Router router;   /* without its arrays */
    uint32_t ranked; /* experts in each token's ranking */
    bool has_bias, has_scales, has_table;
    float damage; /* unless 0, the last token's first logit */
    uint32_t tokens;
} RoutingCase;

KernelTest routing_test;

typedef struct {
    KvCache shape;
    uint32_t group; /* query heads for each KV head */
    uint32_t position, tokens, window;
    bool sinks, damaged;
    bool sinks_by_token;
    uint32_t relative_size, relative_extent; /* the shape of a RelativeBias's table, or 0 */
} AttentionCase;

KernelTest attention_test;
/* Returns a cache that holds `tokens` random tokens. */
const KvCache *harness_filled_cache(Harness *harness, KvCache shape, uint32_t tokens, bool damaged);

typedef struct {
    uint32_t tokens, channels, taps, dilation;
    bool continues; /* from an earlier state */
    bool biased;
} ConvolutionCase;

KernelTest convolution_test;

typedef struct {
    DeltaRule rule; /* its heads and sizes */
    uint32_t tokens;
    bool continues, decays_by_row;
} DeltaCase;

KernelTest delta_test;
/* Takes a RowsCase. */
KernelTest gated_norm_test;

typedef struct {
    uint32_t size, ratio;
    bool overlaps, gated;
    bool unbiased; /* of gates */
    uint32_t position, tokens;
} PoolCase;

KernelTest pool_test;

typedef struct {
    KvType type;
    uint32_t heads, size, position, tokens, ratio, count;
    bool weighted, damaged;
    /* These are as in KeyScoring. `count` is the size of one choice. */
    bool by_head;
    uint32_t block, candidates, candidate_block;
} ChoiceCase;

KernelTest choice_test;

typedef struct {
    KvCache shape;
    uint32_t group, position, tokens;
    bool in_place, damaged;
    KeySet sets[MAX_KEY_SETS]; /* of `chosen`, only the columns; an unused set has no ratio */
} SparseCase;

KernelTest sparse_test;

typedef struct {
    uint32_t streams, width, rounds, tokens;
} StreamsCase;

KernelTest streams_test;

#endif
