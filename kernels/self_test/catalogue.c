/* The checks that need no model. */
#include "kernels/self_test/checks.h"

/* A product has rows for more than one tile of the GEMM, and several blocks of the widest type. */
enum { PRODUCT_ROWS = 134, PRODUCT_COLUMNS = 768 };

static const KernelCheck OTHER_KERNELS[] = {
    {CHECK_ROWS, .rows = {.runs = 3, .size = 130}},
    {CHECK_ROUTING,
     .routing = {.router = {.experts = 128, .top_k = 8, .renormalise = true, .scale = 1}, .ranked = 16}},
    {CHECK_ROUTING, .routing = {.router = {.experts = 256,
                                           .top_k = 8,
                                           .renormalise = true,
                                           .scale = 2.5f,
                                           .scoring = SCORE_SIGMOID,
                                           .groups = 8,
                                           .top_groups = 4},
                                .ranked = 16,
                                .has_bias = true}},
    {CHECK_ROUTING,
     .routing = {.router = {.experts = 256, .top_k = 6, .scale = 1, .scoring = SCORE_SQRT_SOFTPLUS},
                 .ranked = 6,
                 .has_table = true}},
    {CHECK_ATTENTION, .attention = {.shape = {.type = KV_F16, .heads = 2, .key_size = 64, .value_size = 64},
                                    .group = 4,
                                    .window = 128,
                                    .sinks = true}},
    {CHECK_ATTENTION, .attention = {.shape = {.type = KV_F16, .heads = 1, .key_size = 64, .value_size = 64},
                                    .group = 2,
                                    .sinks = true,
                                    .sinks_by_token = true,
                                    .relative_size = 16,
                                    .relative_extent = 256}},
    {CHECK_ATTENTION,
     .attention =
         {.shape = {.type = KV_BITS_4, .heads = 2, .key_size = 64, .value_size = 64, .calibrated = true},
          .group = 2}},
    {CHECK_ATTENTION,
     .attention = {.shape = {.type = KV_F16, .heads = 1, .key_size = 576, .value_size = 512, .latent = true},
                   .group = 4}},
    {CHECK_ATTENTION,
     .attention = {.shape = {.type = KV_F16, .heads = 1, .key_size = 256, .value_size = 256}, .group = 2}},
    {CHECK_CONVOLUTION, .convolution = {.channels = 300, .taps = 4, .dilation = 1, .biased = true}},
    {CHECK_DELTA_RULE, .delta = {.rule = {.key_heads = 1,
                                          .value_heads = 2,
                                          .key_size = 128,
                                          .value_size = 64,
                                          .state_space = true}}},
    {CHECK_DELTA_RULE,
     .delta = {.rule = {.key_heads = 1, .value_heads = 2, .key_size = 128, .value_size = 128}}},
    {CHECK_DELTA_RULE,
     .delta = {.rule = {.key_heads = 1, .value_heads = 1, .key_size = 256, .value_size = 32},
               .decays_by_row = true}},
    {CHECK_GATED_NORM, .rows = {.runs = 3, .size = 128}},
    {CHECK_BLOCK_ATTENTION, .rows = {.runs = 3, .size = 300}},
    {CHECK_CLIP_AND_BYPASS, .rows = {.runs = 3, .size = 128}},
    {CHECK_POOLING, .pool = {.size = 128, .ratio = 4, .overlaps = true, .gated = true}},
    {CHECK_CHOICE,
     .choice = {.type = KV_F16, .heads = 4, .size = 128, .ratio = 4, .count = 64, .weighted = true}},
    {CHECK_CHOICE, .choice = {.type = KV_F32, .heads = 4, .size = 128, .ratio = 1, .count = 64}},
    {CHECK_CHOICE,
     .choice =
         {.type = KV_F16, .heads = 4, .size = 128, .ratio = 1, .count = 3, .block = 32, .by_head = true}},
    {CHECK_SPARSE_ATTENTION,
     .sparse = {.shape = {.type = KV_F16,
                          .heads = 1,
                          .key_size = 128,
                          .value_size = 128,
                          .latent = true,
                          .scattered = true},
                .group = 4,
                .in_place = true,
                .sets = {{.ratio = 1, .window = 128}, {.ratio = 4, .chosen.columns = 64, .block = 1}}}},
    {CHECK_STREAMS, .streams = {.streams = 4, .width = 300, .rounds = 20}},
};

bool check_of_every_kernel(size_t index, KernelCheck *check) {
    if (index < COUNT_OF(OTHER_KERNELS)) {
        *check = OTHER_KERNELS[index];
        return true;
    }
    index -= COUNT_OF(OTHER_KERNELS);
    if (index < KV_TYPE_COUNT) {
        *check = (KernelCheck){
            CHECK_ATTENTION,
            .attention = {.shape = {.type = (KvType)index, .heads = 2, .key_size = 128, .value_size = 128},
                          .group = 4}};
        return true;
    }
    index -= KV_TYPE_COUNT;
    if (index >= 2 * (size_t)TYPE_COUNT)
        return false;
    Matrix shape = sample_shape((WeightType)(index / 2), PRODUCT_ROWS, PRODUCT_COLUMNS);
    *check = (KernelCheck){index % 2 == 0 ? CHECK_GEMV : CHECK_GEMM,
                           .product = {.weights = shape, .gate = shape, .biased = true, .listed = true}};
    return true;
}

/* The first two are Qwen3-30B-A3B's, the next three Qwen3.5-35B-A3B's, and the rest DeepSeek-V4-Flash's. */
static const KernelCheck PUBLISHED_SHAPES[] = {
    {CHECK_ROWS, .rows = {.runs = 1, .size = 2048}},
    {CHECK_ROUTING,
     .routing = {.router = {.experts = 128, .top_k = 8, .renormalise = true, .scale = 1}, .ranked = 16}},
    {CHECK_CONVOLUTION, .convolution = {.channels = 8192, .taps = 4, .dilation = 1}},
    {CHECK_DELTA_RULE,
     .delta = {.rule = {.key_heads = 16, .value_heads = 32, .key_size = 128, .value_size = 128}}},
    {CHECK_GATED_NORM, .rows = {.runs = 32, .size = 128}},
    {CHECK_STREAMS, .streams = {.streams = 4, .width = 4096, .rounds = 20}},
    {CHECK_POOLING, .pool = {.size = 512, .ratio = 4, .overlaps = true, .gated = true}},
    {CHECK_CHOICE,
     .choice = {.type = KV_F16, .heads = 64, .size = 128, .ratio = 4, .count = 512, .weighted = true}},
    {CHECK_SPARSE_ATTENTION,
     .sparse = {.shape = {.type = KV_F16,
                          .heads = 1,
                          .key_size = 512,
                          .value_size = 512,
                          .latent = true,
                          .scattered = true},
                .group = 64,
                .in_place = true,
                .sets = {{.ratio = 1, .window = 128}, {.ratio = 4, .chosen.columns = 512, .block = 1}}}},
};

bool check_of_published_shape(size_t index, KernelCheck *check) {
    if (index >= COUNT_OF(PUBLISHED_SHAPES))
        return false;
    *check = PUBLISHED_SHAPES[index];
    return true;
}
