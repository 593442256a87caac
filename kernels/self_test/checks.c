#include "kernels/self_test/checks.h"

#include <math.h>

/* The checks look for broken kernels, and a false alarm would cost the user the GPU. So these bounds lie well
 * above what rounding costs, and well below the effect of a wrong value. */
#define FLOAT_TOLERANCE 2e-4
#define ROUNDED_INPUT_TOLERANCE 5e-2

enum {
    FEW_TOKENS = 3,      /* This many go to the GEMV kernel for several tokens. */
    MANY_TOKENS = 19,    /* This many go to the GEMM kernel, and leave its tiles ragged. */
    SPLIT_CONTEXT = 601, /* This is long enough for the GPU to split one token's attention. */
    TIMED_ROUNDS = 3,
    MAX_TESTS = 5,
};

typedef struct {
    const char *name;
    KernelTest *tests[MAX_TESTS]; /* the first is the one that is timed */
    uint32_t tokens[2];           /* each test is run with both counts */
} KindTraits;

static const KindTraits KINDS[CHECK_KINDS] = {
    [CHECK_ROWS] = {.name = "the row operations",
                    .tests = {norm_test, values_test, gate_test, rope_test, sum_test},
                    .tokens = {FEW_TOKENS}},
    [CHECK_GEMV] = {.name = "GEMV", .tests = {product_test}, .tokens = {1, FEW_TOKENS}},
    [CHECK_GEMM] = {.name = "GEMM", .tests = {product_test}, .tokens = {MANY_TOKENS}},
    [CHECK_ROUTING] = {.name = "routing", .tests = {routing_test}, .tokens = {MANY_TOKENS}},
    [CHECK_ATTENTION] = {.name = "attention", .tests = {attention_test}, .tokens = {1, MANY_TOKENS}},
    [CHECK_CONVOLUTION] = {.name = "convolution", .tests = {convolution_test}, .tokens = {1, MANY_TOKENS}},
    [CHECK_DELTA_RULE] = {.name = "the delta rule", .tests = {delta_test}, .tokens = {1, MANY_TOKENS}},
    [CHECK_GATED_NORM] = {.name = "the gated norm", .tests = {gated_norm_test}, .tokens = {FEW_TOKENS}},
    [CHECK_POOLING] = {.name = "key pooling", .tests = {pool_test}, .tokens = {1, MANY_TOKENS}},
    [CHECK_CHOICE] = {.name = "the choice of keys", .tests = {choice_test}, .tokens = {FEW_TOKENS}},
    [CHECK_SPARSE_ATTENTION] = {.name = "sparse attention",
                                .tests = {sparse_test},
                                .tokens = {1, FEW_TOKENS}},
    [CHECK_STREAMS] = {.name = "hyper-connections", .tests = {streams_test}, .tokens = {FEW_TOKENS}},
    [CHECK_BLOCK_ATTENTION] = {.name = "attention over residuals",
                               .tests = {blocks_test},
                               .tokens = {FEW_TOKENS}},
    [CHECK_CLIP_AND_BYPASS] = {.name = "clipping and residual convolution",
                               .tests = {clip_test, bypass_test},
                               .tokens = {FEW_TOKENS}},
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

/* A position at which a choice has twice as many entries or blocks as it may take, and so have the
 * candidates. */
static uint32_t choice_position(const ChoiceCase *test) {
    uint32_t taken = max_u64(test->count * max_u64(test->block, 1), test->candidates * test->candidate_block);
    return 2 * taken * test->ratio + 1;
}

/* One token attends to a long context, which is split. Many attend only to each other, which is not. */
KernelCheck check_with_tokens(const KernelCheck *shape, uint32_t tokens) {
    KernelCheck check = *shape;
    switch (check.kind) {
    case CHECK_ROWS:
    case CHECK_BLOCK_ATTENTION:
    case CHECK_CLIP_AND_BYPASS:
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
        check.choice.position = choice_position(&check.choice);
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

/* Returns the shape of the check's KV cache, or NULL unless the check is of attention. */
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

Comparison check_comparison(const KernelCheck *check) {
    Comparison comparison = {.tolerance = tolerance_of(check), .draws = 1};
    if (cache_of(check))
        comparison.draws = harness_cache_draws(cache_of(check)->type);
    return comparison;
}

/* Every member of the union starts at the same address. */
static const void *setting_of(const KernelCheck *check) {
    return &check->rows;
}

Status check_run(DevicePair devices, const KernelCheck *check, Difference *difference) {
    const KindTraits *traits = &KINDS[check->kind];
    Comparison comparison = check_comparison(check);
    for (size_t i = 0; i < COUNT_OF(traits->tokens) && traits->tokens[i] > 0; i++) {
        KernelCheck filled = check_with_tokens(check, traits->tokens[i]);
        for (size_t kernel_test = 0; kernel_test < MAX_TESTS && traits->tests[kernel_test]; kernel_test++) {
            TRY(harness_compare(devices, traits->tests[kernel_test], setting_of(&filled), comparison,
                                difference));
            if (difference->text[0] != '\0')
                return STATUS_OK;
        }
    }
    return STATUS_OK;
}

Status check_time(Gpu *gpu, const KernelCheck *check, uint32_t tokens, double *seconds) {
    KernelCheck filled = check_with_tokens(check, tokens);
    *seconds = INFINITY;
    for (int round = 0; round < TIMED_ROUNDS; round++) {
        double taken;
        TRY(harness_run_on_gpu(gpu, KINDS[check->kind].tests[0], setting_of(&filled), &taken));
        *seconds = fmin(*seconds, taken);
    }
    return STATUS_OK;
}
