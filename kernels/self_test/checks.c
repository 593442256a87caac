#include "kernels/self_test/checks.h"

#include <math.h>

/* The checks look for broken kernels, and a false alarm would cost the user the GPU. So these bounds lie well
 * above what rounding costs, and well below the effect of a wrong value. */
#define FLOAT_TOLERANCE 2e-4
#define ROUNDED_INPUT_TOLERANCE 5e-2

enum {
    FEW_TOKENS = 3,      /* take the second GEMV kernel */
    MANY_TOKENS = 19,    /* take the GEMM kernel, and leave its tiles ragged */
    SPLIT_CONTEXT = 601, /* is long enough for the GPU to split one token's attention */
    TIMED_ROUNDS = 3,
    MAX_SCENES = 5,
};

typedef struct {
    const char *name;
    Scene *scenes[MAX_SCENES]; /* the first is the one that is timed */
    uint32_t tokens[2];        /* each scene is played with both counts */
} KindTraits;

static const KindTraits KINDS[CHECK_KINDS] = {
    [CHECK_ROWS] = {"the row operations",
                    {norm_scene, values_scene, gate_scene, rope_scene, sum_scene},
                    {FEW_TOKENS}},
    [CHECK_GEMV] = {"GEMV", {product_scene}, {1, FEW_TOKENS}},
    [CHECK_GEMM] = {"GEMM", {product_scene}, {MANY_TOKENS}},
    [CHECK_ROUTING] = {"routing", {routing_scene}, {MANY_TOKENS}},
    [CHECK_ATTENTION] = {"attention", {attention_scene}, {1, MANY_TOKENS}},
    [CHECK_CONVOLUTION] = {"convolution", {convolution_scene}, {1, MANY_TOKENS}},
    [CHECK_DELTA_RULE] = {"the delta rule", {delta_scene}, {1, MANY_TOKENS}},
    [CHECK_GATED_NORM] = {"the gated norm", {gated_norm_scene}, {FEW_TOKENS}},
    [CHECK_POOLING] = {"key pooling", {pool_scene}, {1, MANY_TOKENS}},
    [CHECK_CHOICE] = {"the choice of keys", {choice_scene}, {FEW_TOKENS}},
    [CHECK_SPARSE_ATTENTION] = {"sparse attention", {sparse_scene}, {1, FEW_TOKENS}},
    [CHECK_STREAMS] = {"hyper-connections", {streams_scene}, {FEW_TOKENS}},
};

const char *check_kind_name(CheckKind kind) {
    return KINDS[kind].name;
}

/* A position at which every set that chooses has twice as many blocks as it may take. */
static uint32_t sparse_position(const SparseCase *test) {
    uint32_t position = SPLIT_CONTEXT;
    for (const KeySet *set = test->sets; set < test->sets + MAX_KEY_SETS; set++)
        position = max_u64(position, 2 * set->chosen.columns * set->block * set->ratio + 1);
    return position;
}

/* One token attends to a long context, which is split. Many attend only to each other, which is not. */
static KernelCheck with_tokens(const KernelCheck *shape, uint32_t tokens) {
    KernelCheck check = *shape;
    switch (check.kind) {
    case CHECK_ROWS:
    case CHECK_GATED_NORM: check.rows.tokens = tokens; break;
    case CHECK_GEMV:
    case CHECK_GEMM: check.product.tokens = tokens; break;
    case CHECK_ROUTING: check.routing.tokens = tokens; break;
    case CHECK_ATTENTION:
        check.attention.tokens = tokens;
        check.attention.position = tokens == 1 ? SPLIT_CONTEXT : 0;
        break;
    case CHECK_CONVOLUTION:
        check.convolution.tokens = tokens;
        check.convolution.continues = true;
        break;
    case CHECK_DELTA_RULE:
        check.delta.tokens = tokens;
        check.delta.continues = tokens == 1;
        break;
    case CHECK_POOLING:
        check.pool.tokens = tokens;
        check.pool.position = 2 * check.pool.ratio - 1;
        break;
    case CHECK_CHOICE:
        check.choice.tokens = tokens;
        check.choice.position = 2 * check.choice.count * check.choice.ratio + 1;
        break;
    case CHECK_SPARSE_ATTENTION:
        check.sparse.tokens = tokens;
        check.sparse.position = sparse_position(&check.sparse);
        break;
    case CHECK_STREAMS: check.streams.tokens = tokens; break;
    case CHECK_KINDS: break;
    }
    return check;
}

/* NULL unless the check is of attention. */
static const KvCache *cache_of(const KernelCheck *check) {
    if (check->kind == CHECK_ATTENTION)
        return &check->attention.shape;
    return check->kind == CHECK_SPARSE_ATTENTION ? &check->sparse.shape : NULL;
}

static double tolerance_of(const KernelCheck *check) {
    switch (check->kind) {
    case CHECK_GEMV:
    case CHECK_GEMM: return ROUNDED_INPUT_TOLERANCE;
    case CHECK_ATTENTION:
    case CHECK_SPARSE_ATTENTION:
        return cache_of(check)->type == KV_F32 ? FLOAT_TOLERANCE : ROUNDED_INPUT_TOLERANCE;
    /* Its ids, up to the number of experts, share a buffer with weights below 1. */
    case CHECK_ROUTING: return 0.01 / check->routing.router.experts;
    case CHECK_CHOICE: return 0;
    default: return FLOAT_TOLERANCE;
    }
}

/* Every member of the union starts at the same address. */
static const void *setting_of(const KernelCheck *check) {
    return &check->rows;
}

Status check_run(TwinDevices devices, const KernelCheck *check, Difference *difference) {
    const KindTraits *traits = &KINDS[check->kind];
    Comparison comparison = {.tolerance = tolerance_of(check), .draws = 1};
    if (cache_of(check))
        comparison.draws = twin_cache_draws(cache_of(check)->type);
    for (size_t i = 0; i < COUNT_OF(traits->tokens) && traits->tokens[i] > 0; i++) {
        KernelCheck filled = with_tokens(check, traits->tokens[i]);
        for (size_t scene = 0; scene < MAX_SCENES && traits->scenes[scene]; scene++) {
            TRY(twins_compare(devices, traits->scenes[scene], setting_of(&filled), comparison, difference));
            if (difference->text[0] != '\0')
                return STATUS_OK;
        }
    }
    return STATUS_OK;
}

Status check_time(Gpu *gpu, const KernelCheck *check, uint32_t tokens, double *seconds) {
    KernelCheck filled = with_tokens(check, tokens);
    *seconds = INFINITY;
    for (int round = 0; round < TIMED_ROUNDS; round++) {
        double taken;
        TRY(twin_play_on_gpu(gpu, KINDS[check->kind].scenes[0], setting_of(&filled), &taken));
        *seconds = fmin(*seconds, taken);
    }
    return STATUS_OK;
}
