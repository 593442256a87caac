/* Describes the shape of a check, for messages and for telling equal checks. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "kernels/self_test/checks.h"

PRINTF_LIKE(2) static void append(ShapeText *shape, const char *format, ...) {
    size_t length = strlen(shape->text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(shape->text + length, sizeof shape->text - length, format, arguments);
    va_end(arguments);
}

static void append_if(ShapeText *shape, bool condition, const char *words) {
    if (condition)
        append(shape, ", %s", words);
}

static void describe_type(ShapeText *shape, const Matrix *matrix) {
    static const char *const scale_names[] = {[SCALE_F32] = "F32",
                                              [SCALE_F16] = "F16",
                                              [SCALE_BF16] = "BF16",
                                              [SCALE_E8M0] = "E8M0",
                                              [SCALE_F32_INVERSE] = "inverse F32",
                                              [SCALE_F32_AMAX] = "amax"};
    append(shape, "%s", type_traits(matrix->type)->name);
    if (type_traits(matrix->type)->plane_count > 1)
        append(shape, " (%s scales for %u x %u)", scale_names[matrix->scaling.type],
               (uint32_t)min_u64((uint64_t)1 << matrix->scaling.row_shift, matrix->rows),
               (uint32_t)min_u64((uint64_t)1 << matrix->scaling.column_shift, matrix->columns));
}

static void describe_product(ShapeText *shape, const ProductCase *product) {
    static const char *const activations[] = {
        [ACTIVATION_SILU] = "SiLU",       [ACTIVATION_GELU_TANH] = "tanh GELU",
        [ACTIVATION_GELU] = "GELU",       [ACTIVATION_QUICK_GELU] = "quick GELU",
        [ACTIVATION_SIGMOID] = "sigmoid", [ACTIVATION_SITU] = "SiTU",
        [ACTIVATION_RELU] = "ReLU"};
    describe_type(shape, &product->weights);
    append(shape, ", %u x %u", product->weights.rows, product->weights.columns);
    if (product->gate.rows > 0) {
        append(shape, ", with a %s gate of ", activations[product->activation.function]);
        describe_type(shape, &product->gate);
        append_if(shape, product->activation.limit != 0, "clamped");
    }
    append_if(shape, product->gate.rows == 0 && product->activation.function == ACTIVATION_RELU,
              "squared ReLU");
    append_if(shape, product->biased, "biased");
    append_if(shape, product->listed, "as an expert");
}

static void describe_routing(ShapeText *shape, const RoutingCase *routing) {
    static const char *const scorings[] = {
        [SCORE_SOFTMAX] = "softmax", [SCORE_SIGMOID] = "sigmoid", [SCORE_SQRT_SOFTPLUS] = "softplus"};
    const Router *router = &routing->router;
    append(shape, "%u of %u experts by %s", router->top_k, router->experts, scorings[router->scoring]);
    if (router->groups > 1)
        append(shape, ", from %u of %u groups", router->top_groups, router->groups);
    append_if(shape, router->renormalise, "renormalised");
    append_if(shape, routing->has_bias, "biased");
    append_if(shape, routing->has_scales, "scaled");
    append_if(shape, routing->has_table, "from a table");
}

static void describe_cache(ShapeText *shape, const KvCache *cache, uint32_t group) {
    append(shape, "%u heads over %u KV heads of %u and %u values, %s", group * cache->heads, cache->heads,
           cache->key_size, cache->value_size, kv_flag(cache->type));
    append_if(shape, cache->latent, "latent");
    append_if(shape, cache->calibrated, "calibrated");
}

static void describe_attention(ShapeText *shape, const AttentionCase *attention) {
    describe_cache(shape, &attention->shape, attention->group);
    if (attention->window > 0)
        append(shape, ", a window of %u", attention->window);
    append_if(shape, attention->sinks, attention->sinks_by_token ? "sinks for each token" : "sinks");
    if (attention->relative_size > 0)
        append(shape, ", a relative bias of %u x %u", attention->relative_size, attention->relative_extent);
}

static void describe_sparse(ShapeText *shape, const SparseCase *sparse) {
    describe_cache(shape, &sparse->shape, sparse->group);
    for (const KeySet *set = sparse->sets; set < sparse->sets + MAX_KEY_SETS && set->ratio > 0; set++) {
        if (set->window > 0)
            append(shape, ", a window of %u", set->window);
        else if (set->chosen.columns > 0)
            append(shape, ", %u chosen runs of %u", set->chosen.columns, set->block * set->ratio);
        else
            append(shape, ", all runs of %u", set->ratio);
        append_if(shape, set->keeps_newest_block, "the newest run");
        append_if(shape, set->by_head, "by head");
    }
}

ShapeText check_shape_text(const KernelCheck *check) {
    ShapeText shape = {""};
    switch (check->kind) {
    case CHECK_ROWS:
    case CHECK_BLOCK_ATTENTION:
    case CHECK_CLIP_AND_BYPASS:
    case CHECK_GATED_NORM: append(&shape, "%u x %u values", check->rows.runs, check->rows.size); break;
    case CHECK_GEMV:
    case CHECK_GEMM: describe_product(&shape, &check->product); break;
    case CHECK_ROUTING: describe_routing(&shape, &check->routing); break;
    case CHECK_ATTENTION: describe_attention(&shape, &check->attention); break;
    case CHECK_CONVOLUTION:
        append(&shape, "%u channels, %u taps %u apart", check->convolution.channels, check->convolution.taps,
               check->convolution.dilation);
        append_if(&shape, check->convolution.biased, "a bias");
        break;
    case CHECK_DELTA_RULE:
        append(&shape, "%u states of %u x %u, %u key heads", check->delta.rule.value_heads,
               check->delta.rule.key_size, check->delta.rule.value_size, check->delta.rule.key_heads);
        append_if(&shape, check->delta.decays_by_row, "a decay for each row");
        append_if(&shape, check->delta.rule.lower_bound < 0, "a lower bound");
        append_if(&shape, check->delta.rule.state_space, "Mamba-2's rule");
        break;
    case CHECK_POOLING:
        append(&shape, "runs of %u keys of %u values", check->pool.ratio, check->pool.size);
        append_if(&shape, check->pool.overlaps, "overlapping");
        append_if(&shape, check->pool.gated, "gated");
        append_if(&shape, check->pool.unbiased, "no bias");
        break;
    case CHECK_CHOICE:
        append(&shape, "%u runs of %u, by %u heads of %u values, %s", check->choice.count,
               check->choice.ratio, check->choice.heads, check->choice.size, kv_flag(check->choice.type));
        if (check->choice.block > 0)
            append(&shape, ", in blocks of %u", check->choice.block);
        append_if(&shape, check->choice.by_head, "for each head");
        if (check->choice.candidates > 0)
            append(&shape, ", among %u blocks of %u", check->choice.candidates,
                   check->choice.candidate_block);
        break;
    case CHECK_SPARSE_ATTENTION: describe_sparse(&shape, &check->sparse); break;
    case CHECK_STREAMS:
        append(&shape, "%u streams of %u values, %u rounds", check->streams.streams, check->streams.width,
               check->streams.rounds);
        break;
    case CHECK_KINDS: break;
    }
    return shape;
}
